#include <signal.h>
#include <sys/wait.h>

#include "tests/support/box_suite.h"

#define CYCLES 8

static void files_cycle(struct box_rig *rig)
{
    static const char *const survey =
        "cd /root; stat -c '%n %a %h %s' *; md5sum data; ls /etc /dev/shm";
    struct box *box = box_rig_start(rig, NULL);

    box_rig_says(rig, box,
                 "cd /root; touch data secret; ln data hard; ln -s data soft; mkfifo pipe\n"
                 "chmod 0 secret; rm /etc/passwd; truncate -s 1G sparse");
    for (int cycle = 0; cycle < CYCLES; cycle++) {
        g_autofree char *before = NULL;

        box_rig_says(rig, box, "head -c 10000 /dev/urandom >>/root/data");
        before = g_strdup(box_rig_says(rig, box, survey));
        box_rig_says(rig, box, "touch /dev/shm/passing");
        box_rig_stop(rig, box);
        box_rig_stop(rig, box);
        ASSERT_TEXT(box_rig_says(rig, box_rig_start(rig, box), survey), before);
    }
    ASSERT_CONTAINS(rig->output->str, "hard 644 2 80000\n");
    ASSERT_INT(rig->ended, 0);
}

void test_stop_keeps_files_over_many_cycles(void)
{
    BOX_RIG(rig);

    files_cycle(rig);
}

void test_stop_keeps_files_on_a_limited_disk(void)
{
    BOX_RIG(rig);

    rig->config.disk = MIB(16);
    if (box_rig_can(rig))
        files_cycle(rig);
}

void test_stop_asks_and_then_kills(void)
{
    BOX_RIG(rig);
    struct box *box = box_rig_start(rig, NULL);
    struct box_process *process;

    box_rig_says(rig, box,
                 "(trap 'sleep 0.1; echo asked >/root/note; exit' TERM; touch /tmp/set\n"
                 "sleep 1000 & wait) >/dev/null 2>&1 &");
    RIG_UNTIL(rig, box_rig_run(rig, box, "test -e /tmp/set") == 0);
    box_rig_stop(rig, box);
    ASSERT_TEXT(box_rig_says(rig, box_rig_start(rig, box), "cat /root/note"), "asked\n");

    process = box_rig_script(rig, box, "trap '' TERM; echo deaf; sleep 1000");
    RIG_UNTIL(rig, rig->output->len);
    CU_ASSERT(box_rig_wait(rig, box_suite_ops->stop(box, 20)));
    ASSERT_INT(box->pid, 0);
    CU_ASSERT(box_rig_finish(rig, process) == 128 + SIGKILL || rig->err.kind == ERR_GONE);
}

void test_box_that_ends_by_itself_keeps_its_files(void)
{
    BOX_RIG(rig);

    for (int limited = 0; limited <= 1; limited++) {
        struct box *box;

        rig->config.disk = limited ? MIB(16) : 0;
        rig->ended = 0;
        if (!box_rig_can(rig))
            return;
        box = box_rig_start(rig, NULL);
        CU_ASSERT(box_rig_run(rig, box, "echo one >/root/note; kill 1; sleep 1000") != 0);
        RIG_UNTIL(rig, rig->ended == 1);
        ASSERT_INT(box->pid, 0);
        box_rig_says(rig, box_rig_start(rig, box), "echo two >>/root/note");
        if (box->pid > 0)
            kill(box->pid, SIGKILL);
        RIG_UNTIL(rig, rig->ended == 2);
        ASSERT_TEXT(box_rig_says(rig, box_rig_start(rig, box), "cat /root/note"), "one\ntwo\n");
    }
}

void test_in_place_writes_to_the_root(void)
{
    BOX_RIG(rig);
    struct box *box;

    rig->config.in_place = true;
    box = box_rig_start(rig, NULL);
    box_rig_says(rig, box, "echo built >/etc/setup");
    CU_ASSERT(box_rig_wait(rig, box_suite_ops->destroy(box)));
    rig->config.in_place = false;
    ASSERT_TEXT(box_rig_says(rig, box_rig_start(rig, NULL), "cat /etc/setup"), "built\n");
}

/* Whichever of them this node can enforce. */
static void limits_take(struct box_rig *rig, bool disk)
{
    rig->config.memory = MIB(256);
    rig->config.pids = 4096;
    if (!box_suite_ops->check(rig->runtime, &rig->config, &rig->err))
        rig->config.memory = rig->config.pids = 0;
    rig->config.disk = disk ? MIB(64) : 0;
    if (!box_suite_ops->check(rig->runtime, &rig->config, &rig->err))
        rig->config.disk = 0;
}

/*
 * Another agent starts the box, runs one command detached and one not, and is killed: after that
 * many turns of its loop, or else when it has done all that, which gives true.
 */
static bool opener_dies(struct box_rig *rig, const char *uid, const char *mark, int turns)
{
    pid_t child = fork();
    int status = 0;

    if (child == 0) {
        struct box *box;
        struct future *started;

        rig->site.loop = loop_new();
        rig->runtime = box_suite_ops->new (box_suite_ops, &rig->site);
        box = box_rig_open(rig, uid);
        started = box_suite_ops->start(box, &rig->config);
        for (; turns != 0 && !future_settled(started); turns--)
            loop_turn(rig->site.loop);
        if (turns == 0)
            raise(SIGKILL);
        box_rig_script(rig, box, "exec sleep 1001");
        box_rig_finish(
            rig,
            box_rig_exec(rig, box, (struct box_command){ WORDS("sleep", mark), .detached = true }));
        box_rig_run(rig, box, "until ps -o args | grep -qx 'sleep 1001'; do :; done");
        raise(SIGUSR1);
    }
    waitpid(child, &status, 0);
    return WTERMSIG(status) == SIGUSR1;
}

static void assert_nothing_remains(struct box_rig *rig, struct box *box, const char *mark)
{
    g_autofree char *remains = NULL;

    box_rig_wait(rig, box_suite_ops->destroy(box));
    ASSERT_TEXT(rig->err.text, "");
    ASSERT_INT(box->pid, 0);
    remains = box_rig_remains(rig, box->uid);
    ASSERT_TEXT(remains, "");
    ASSERT_INT(processes_with(mark), 0);
}

void test_box_outlives_its_opener(void)
{
    BOX_RIG(rig);
    g_autofree char *uid = loop_random_hex(rig->site.loop, BOX_UID_DIGITS);
    g_autofree char *mark = sleep_mark();
    struct box *box;

    limits_take(rig, true);
    CU_ASSERT(opener_dies(rig, uid, mark, -1));
    box = box_rig_open(rig, uid);
    CU_ASSERT(box->pid > 0);
    RIG_UNTIL(rig, !strstr(box_rig_says(rig, box, "ps"), "sleep 1001\n"));
    RIG_UNTIL(rig, strstr(box_rig_says(rig, box, "ps"), mark));
    box_rig_close(rig, box);
    box = box_rig_open(rig, uid);
    box_rig_run(rig, box, "kill 1");
    RIG_UNTIL(rig, rig->ended == 1);
    assert_nothing_remains(rig, box, mark);
}

void test_opener_killed_at_any_point_leaves_nothing(void)
{
    BOX_RIG(rig);
    g_autofree char *mark = sleep_mark();

    for (int way = 0; way < 4; way++) {
        bool finished = false, restart = way & 1;

        limits_take(rig, way & 2);
        for (int turns = 0; !finished && turns < 100; turns++) {
            g_autofree char *uid = loop_random_hex(rig->site.loop, BOX_UID_DIGITS);
            struct box *box;

            finished = opener_dies(rig, uid, mark, turns);
            box = box_rig_open(rig, uid);
            if (restart) {
                box_rig_stop(rig, box);
                ASSERT_TEXT(box_rig_says(rig, box_rig_start(rig, box), "echo up"), "up\n");
            }
            assert_nothing_remains(rig, box, mark);
        }
        CU_ASSERT(finished);
    }
}

void test_destroy_leaves_nothing(void)
{
    BOX_RIG(rig);
    g_autofree char *mark = sleep_mark();
    g_autofree char *script = g_strdup_printf(
        "setsid sleep %s >/dev/null 2>&1 & mkdir -p /top/d; cd /top; ln -s %s d/link\n"
        "deep=$(printf 'n/%%.0s' $(seq 400)); for i in 1 2 3 4 5 6; do\n"
        "mkdir -p $deep; mv d $deep; mv n d; done; mkdir -p shut/in; chmod 0 shut/in shut /",
        mark, rig->work);

    assert_nothing_remains(rig, box_rig_open(rig, NULL), mark);
    for (int limited = 0; limited <= 1; limited++) {
        struct box *box;

        limits_take(rig, limited);
        box = box_rig_start(rig, NULL);
        box_rig_says(rig, box, script);
        assert_nothing_remains(rig, box, mark);
        assert_nothing_remains(rig, box, mark);
    }
    CU_ASSERT(g_file_test(rig->work, G_FILE_TEST_IS_DIR));
    ASSERT_INT(rig->ended, 0);
}
