/*
 * Pushes that go wrong half way. A slow link keeps them going until the fault is in place.
 */
#include "tests/support/sync_rig.h"

#include <sched.h>
#include <signal.h>
#include <sys/mount.h>
#include <sys/resource.h>

#include "transports/sync/disk.h"

#define LARGE "40M" /* more than the sender reads ahead */
#define LARGE_BYTES MIB(40)

static const struct pair_options slow = { .max_bandwidth = MIB(50) };

/* Happens once, when more than the frames in flight has been sent. */
struct fault {
    struct pair *pair;
    void (*happen)(struct fault *fault);
    const char *script;
    atomic_bool cancel;
    bool happened;
};

static void fault_progress(void *data, const struct sync_stats *stats)
{
    struct fault *fault = data;

    if (fault->happened || stats->bytes_done < MIB(20))
        return;
    fault->happened = true;
    fault->happen(fault);
}

#define WITH(fault) .cancel = &(fault).cancel, .progress = fault_progress, .data = &(fault)

static void cancel(struct fault *fault)
{
    fault->cancel = true;
}

static void run_script(struct fault *fault)
{
    script(fault->script);
}

static void test_an_interrupted_copy_resumes(void)
{
    AUTO(pair) pair = pair_new(&slow);
    struct fault fault = { pair, cancel };

    script("mkdir src dst; head -c " LARGE " /dev/urandom >src/f; echo old >dst/f");
    ASSERT_PUSH_FAILS(pair, ERR_CANCELLED, "cancelled", WITH(fault));
    ASSERT_CONTAINS(pair_heard(pair), "sender: cancelled");
    ASSERT_TEXT(script("cat dst/f"), "old");
    int64_t arrived = g_ascii_strtoll(script("stat -c %s dst/.gpuprov-*.part"), NULL, 10);

    CU_ASSERT(arrived >= MIB(2));
    /* What arrived is checked, not trusted. */
    script("echo rot | dd of=$(echo dst/.gpuprov-*.part) conv=notrunc status=none");
    ASSERT_PUSHED(pair, .delete_extra = true);
    ASSERT_INT(pair->stats.bytes_changed, LARGE_BYTES - arrived + (64 << 10));
    ASSERT_SAME_TREES("src", "dst");
}

static void test_an_interrupted_cp_resumes_in_the_same_place(void)
{
    AUTO(pair) pair = pair_new(&slow);
    struct fault fault = { pair, cancel };

    script("mkdir src; head -c " LARGE " /dev/urandom | split -b 512K - src/");
    ASSERT_PUSH_FAILS(pair, ERR_CANCELLED, "cancelled", .like_cp = true, WITH(fault));
    pair_heard(pair);
    int64_t arrived = g_ascii_strtoll(
        script("cd dst; for f in *; do cmp $f ../src/$f; done; cat * | wc -c"), NULL, 10);

    CU_ASSERT(arrived >= MIB(2));
    ASSERT_PUSHED(pair, .like_cp = true);
    ASSERT_INT(pair->stats.bytes_changed, LARGE_BYTES - arrived);
    ASSERT_SAME_TREES("src", "dst");
}

static void test_what_a_killed_receiver_left_is_used_or_removed(void)
{
    AUTO(pair) pair = pair_new(NULL);
    g_autofree char *text = g_strdup_printf(
        "mkdir src dst; for f in holed soft hard; do head -c 2M /dev/urandom >src/$f; done;"
        "cp src/holed dst/%s; truncate -s 1M src/holed; truncate -s 3M src/holed;"
        "echo safe >outside; ln -s ../outside dst/%s; ln outside dst/%s; touch dst/%s",
        temp_name_part("holed").text, temp_name_part("soft").text, temp_name_part("hard").text,
        temp_name_small(1, 2).text);

    script(text);
    ASSERT_PUSHED(pair, 0);
    ASSERT_INT(pair->stats.bytes_changed, MIB(4));
    ASSERT_SAME_TREES("src", "dst");
    ASSERT_TEXT(script("cat outside"), "safe");
}

static void test_a_source_that_changes_leaves_the_old_file(void)
{
    static const char *const changes[] = {
        "echo edit | dd of=src/f conv=notrunc status=none",
        "truncate -s 1M src/f",
    };
    AUTO(pair) pair = pair_new(&slow);

    script("mkdir src dst; head -c " LARGE
           " /dev/urandom >src/f; echo old >dst/f; touch dst/extra");
    for (size_t i = 0; i < G_N_ELEMENTS(changes); i++) {
        struct fault fault = { pair, run_script, changes[i] };

        ASSERT_PUSH_FAILS(pair, ERR_TRANSIENT, "src/f: it changed while it was being copied",
                          .delete_extra = true, WITH(fault));
        ASSERT_TEXT(script("cat dst/f; ls -A dst"), "old\nextra\nf");
    }
}

static void test_an_old_file_that_changes_is_not_built_on(void)
{
    AUTO(pair) pair = pair_new(&slow);
    struct fault fault = { pair, run_script, "echo edit >>dst/f" };

    script("mkdir src dst; head -c " LARGE " /dev/urandom >src/f; head -c 1M src/f >dst/f");
    ASSERT_PUSH_FAILS(pair, ERR_TRANSIENT, "dst/f: it changed while", WITH(fault));
    ASSERT_TEXT(script("tail -c 5 dst/f; ls -A dst"), "edit\nf");
}

/* Who may not mount a small file system gets a limit on the size of files instead. */
static void test_a_full_disk_leaves_the_old_file(void)
{
    struct rlimit before, limit;

    mkdir("disk", 0777);
    bool mounted = unshare(CLONE_NEWNS) == 0 &&
                   mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL) == 0 &&
                   mount("none", "disk", "tmpfs", 0, "size=2m") == 0;
    struct pair *pair = pair_new(NULL);

    script("mkdir src disk/dst; head -c 24M /dev/urandom >src/f; echo old >disk/dst/f");
    getrlimit(RLIMIT_FSIZE, &before);
    limit = (struct rlimit){ MIB(20), before.rlim_max };
    signal(SIGXFSZ, SIG_IGN);
    setrlimit(RLIMIT_FSIZE, &limit);
    ASSERT_PUSH_FAILS(pair, ERR_FAILED, mounted ? "dst/f: No space left" : "dst/f: File too large",
                      .dest = "disk/dst");
    setrlimit(RLIMIT_FSIZE, &before);
    ASSERT_TEXT(script("cat disk/dst/f; ls -A disk/dst"), "old\nf");
    pair_free(pair);
    if (mounted)
        umount2("disk", MNT_DETACH);
}

static void close_receiver(struct fault *fault)
{
    sync_service_free(g_steal_pointer(&fault->pair->receiver.service));
    gpt_close(g_steal_pointer(&fault->pair->receiver.engine));
}

static void test_a_receiver_that_goes_away_ends_the_push(void)
{
    AUTO(pair) pair = pair_new(&slow);
    struct fault fault = { pair, close_receiver };

    script("mkdir src; head -c " LARGE " /dev/urandom >src/f");
    ASSERT_PUSH_FAILS(pair, ERR_TRANSIENT, "receiver", WITH(fault));
    script("test ! -e dst/f; test -s dst/.gpuprov-*.part");
}

static void test_a_silent_or_absent_peer_ends_the_push(void)
{
    static const uint8_t key[GPT_KEY_BYTES] = { 1 };
    AUTO(pair) pair = pair_new(&(struct pair_options){ .timeout_ms = 200, .bare_receiver = true });

    script("mkdir src");
    ASSERT_PUSH_FAILS(pair, ERR_TRANSIENT, "receiver has been silent for 200ms", 0);
    pair->sender.peer = gpt_peer_add(pair->sender.engine, "absent", key, NULL, 0);
    ASSERT_PUSH_FAILS(pair, ERR_UNREACHABLE, "absent", 0);
}

/* The first push stands still for longer than the timeout, and only its pings keep it alive. */
static void push_rivals(struct fault *fault)
{
    struct pair rival = { fault->pair->sender };

    ASSERT_PUSH_FAILS(&rival, ERR_BUSY, "another copy is writing there", "other", "top/dst/in");
    ASSERT_PUSH_FAILS(&rival, ERR_BUSY, "another copy is writing there", "other", "top");
    ASSERT_PUSHED(&rival, "other", "top/beside");
}

static void test_a_dest_is_held_against_pushes_around_and_within_it(void)
{
    AUTO(pair) pair = pair_new(&(struct pair_options){ MIB(50), .timeout_ms = SECONDS(1) });
    struct fault fault = { pair, push_rivals };

    script("mkdir src other; touch other/o; head -c " LARGE " /dev/urandom >src/f");
    ASSERT_PUSHED(pair, .dest = "top/dst", WITH(fault));
    CU_ASSERT(fault.happened);
    ASSERT_TEXT(tree_names("top"), "beside beside/o dst dst/f ");
}

struct racer {
    struct pair pair;
    const char *source;
};

static void *race(void *data)
{
    struct racer *racer = data;

    pair_push(&racer->pair, (struct sync_options){ racer->source, .delete_extra = true });
    return NULL;
}

static void test_pushes_to_one_dest_take_turns(void)
{
    AUTO(pair) pair = pair_new(NULL);
    struct racer racers[] = {
        { { pair->sender }, "a" },
        { { pair->sender }, "b" },
        { { pair->sender }, "c" },
    };
    GThread *threads[G_N_ELEMENTS(racers)];

    script("for d in a b c; do mkdir $d; head -c 3M /dev/urandom >$d/f; printf $d | tee $d/$d "
           ">$d/who; done");
    for (size_t i = 0; i < G_N_ELEMENTS(racers); i++)
        threads[i] = g_thread_new("racer", race, &racers[i]);
    for (size_t i = 0; i < G_N_ELEMENTS(racers); i++) {
        g_thread_join(threads[i]);
        ASSERT_TEXT(racers[i].pair.err.text, "");
    }
    ASSERT_SAME_TREES("$(cat dst/who)", "dst");
}

const struct test tests[] = {
    { TEST(test_an_interrupted_copy_resumes) },
    { TEST(test_an_interrupted_cp_resumes_in_the_same_place) },
    { TEST(test_what_a_killed_receiver_left_is_used_or_removed) },
    { TEST(test_a_source_that_changes_leaves_the_old_file) },
    { TEST(test_an_old_file_that_changes_is_not_built_on) },
    { TEST(test_a_full_disk_leaves_the_old_file) },
    { TEST(test_a_receiver_that_goes_away_ends_the_push) },
    { TEST(test_a_silent_or_absent_peer_ends_the_push) },
    { TEST(test_a_dest_is_held_against_pushes_around_and_within_it) },
    { TEST(test_pushes_to_one_dest_take_turns) },
    { 0 },
};
