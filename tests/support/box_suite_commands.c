#include <fcntl.h>
#include <signal.h>

#include "tests/support/box_suite.h"

static int command_run(struct box_rig *rig, struct box *box, struct box_command command)
{
    return box_rig_finish(rig, box_rig_exec(rig, box, command));
}

void test_command_gives_its_status_and_output(void)
{
    BOX_RIG(rig);
    struct box *box = box_rig_start(rig, NULL);

    ASSERT_INT(box_rig_run(rig, box, "echo out; echo err >&2; exit 7"), 7);
    ASSERT_TEXT(rig->output->str, "out\nerr\n");
    ASSERT_INT(box_rig_run(rig, box, "kill -9 $$"), 128 + SIGKILL);
    ASSERT_TEXT(box_rig_says(rig, box, "echo again >/dev/stdout"), "again\n");
    ASSERT_TEXT(box_rig_says(rig, box, "yes | head -n 1"), "y\n");
}

void test_command_gets_exactly_what_it_was_given(void)
{
    BOX_RIG(rig);
    AUTO_FD inheritable = open("/", O_RDONLY);
    struct box *box = box_rig_start(rig, NULL);
    g_autofree char *large = g_strnfill(100000, 'x');
    int input[2];

    command_run(rig, box,
                (struct box_command){ WORDS("env"), WORDS("PATH=/bin", "HOME=/", "A=\xff\n\"") });
    ASSERT_TEXT(rig->output->str, "PATH=/bin\nHOME=/\nA=\xff\n\"\n");
    command_run(rig, box, (struct box_command){ WORDS("pwd"), .workdir = "/tmp" });
    ASSERT_TEXT(rig->output->str, "/tmp\n");
    command_run(
        rig, box,
        (struct box_command){ WORDS("sh", "-c", "echo $# ${#3}", "sh", "", large, large, large) });
    ASSERT_TEXT(rig->output->str, "4 100000\n");
    CU_ASSERT(inheritable >= 0);
    /* The fourth is the listing's own. */
    command_run(rig, box, (struct box_command){ WORDS("ls", "/proc/self/fd") });
    ASSERT_TEXT(rig->output->str, "0\n1\n2\n3\n");

    ASSERT_INT(pipe2(input, O_CLOEXEC), 0);
    ASSERT_INT(write(input[1], "typed", 5), 5);
    close(input[1]);
    command_run(rig, box, (struct box_command){ WORDS("cat"), .fds = { input[0] } });
    close(input[0]);
    ASSERT_TEXT(rig->output->str, "typed");
}

void test_command_that_cannot_start_says_why(void)
{
    BOX_RIG(rig);
    struct box *box = box_rig_open(rig, NULL);

    ASSERT_INT(box_rig_run(rig, box, "true"), -1);
    ASSERT_INT(rig->err.kind, ERR_GONE);
    box_rig_start(rig, box);
    ASSERT_INT(command_run(rig, box, (struct box_command){ WORDS("absent") }), 127);
    ASSERT_CONTAINS(rig->output->str, "absent");
    ASSERT_INT(command_run(rig, box, (struct box_command){ WORDS("/etc/passwd") }), 126);
    ASSERT_CONTAINS(rig->output->str, "/etc/passwd");
    ASSERT_INT(command_run(rig, box, (struct box_command){ WORDS("true"), .workdir = "/nowhere" }),
               126);
    ASSERT_CONTAINS(rig->output->str, "/nowhere");
}

void test_signal_reaches_the_process_group(void)
{
    BOX_RIG(rig);
    struct box *box = box_rig_start(rig, NULL);
    g_autofree char *mark = sleep_mark();
    g_autofree char *script = g_strdup_printf("sleep %s & wait", mark);
    struct box_process *process = box_rig_script(rig, box, script);

    RIG_UNTIL(rig, strstr(box_rig_says(rig, box, "ps -o args | cut -c 1-5"), "sleep"));
    box_suite_ops->signal(process, SIGTERM);
    ASSERT_INT(box_rig_finish(rig, process), 128 + SIGTERM);
    RIG_UNTIL(rig, !strstr(box_rig_says(rig, box, "ps"), mark));
}

void test_release_kills_unless_detached(void)
{
    BOX_RIG(rig);
    struct box *box = box_rig_start(rig, NULL);
    struct box_process *process = box_rig_script(rig, box, "sleep 1001 & sleep 1002");

    ASSERT_INT(
        command_run(rig, box, (struct box_command){ WORDS("sleep", "2000"), .detached = true }), 0);
    box_rig_says(rig, box, "sleep 3000 >/dev/null 2>&1 &");
    RIG_UNTIL(rig,
              strstr(box_rig_says(rig, box, "ps -o args | grep -x 'sleep 1001' || :"), "1001"));
    box_suite_ops->release(process);
    RIG_UNTIL(rig, !strstr(box_rig_says(rig, box, "ps"), "sleep 100"));
    ASSERT_CONTAINS(box_rig_says(rig, box, "ps"), "sleep 2000");
    ASSERT_CONTAINS(box_rig_says(rig, box, "ps"), "sleep 3000");
}

static void master_keep(void *arg, int master)
{
    *(int *)arg = master;
}

static bool screen_shows(int master, GString *screen, const char *text)
{
    char block[256];
    ssize_t count;

    while ((count = read(master, block, sizeof block)) > 0)
        g_string_append_len(screen, block, count);
    return strstr(screen->str, text);
}

void test_terminal_is_the_commands_own(void)
{
    BOX_RIG(rig);
    struct box *box = box_rig_start(rig, NULL);
    g_autoptr(GString) screen = g_string_new(NULL);
    AUTO_FD master = -1;
    struct box_process *process =
        box_rig_exec(rig, box,
                     (struct box_command){ WORDS("sh", "-c", "stty size </dev/tty; exec cat"),
                                           .rows = 31, .columns = 97, master_keep, &master });

    RIG_UNTIL(rig, master >= 0);
    fcntl(master, F_SETFL, O_NONBLOCK);
    RIG_UNTIL(rig, screen_shows(master, screen, "31 97\r\n"));
    ASSERT_INT(write(master, "hi\n", 3), 3);
    RIG_UNTIL(rig, screen_shows(master, screen, "hi\r\nhi\r\n"));
    ASSERT_INT(write(master, "\003", 1), 1);
    ASSERT_INT(box_rig_finish(rig, process), 128 + SIGINT);
}

void test_builtin_needs_nothing_of_the_image(void)
{
    BOX_RIG(rig);
    struct box *box = box_rig_start(rig, NULL);

    box_rig_says(rig, box, "echo kept >/tmp/file; rm -r /bin");
    ASSERT_INT(
        command_run(rig, box, (struct box_command){ WORDS("read", "/tmp/file"), .builtin = true }),
        0);
    ASSERT_TEXT(rig->output->str, "kept\n");
    ASSERT_INT(
        command_run(rig, box,
                    (struct box_command){ WORDS("read", rig->site.program), .builtin = true }),
        2);
}
