#include <string.h>

#include "reconcile/agent/mask.h"
#include "tests/support/agent_rig.h"

#define SUCCEEDED(tail) "{\"state\":\"succeeded\",\"status\":0,\"tail\":\"" tail "\"}"
#define RUNNING "{\"state\":\"running\""
/* Counts its runs, and then waits for the test. */
#define GATED "echo $$ >>runs; mkfifo gate; echo before; cat gate; echo after"
#define GATE_OPEN                                                                                  \
    "timeout 60 sh -c 'until [ -p node/work/gate ]; do sleep 0.01; done; : >node/work/gate'"

static struct future *setup_send(const char *digest, const char *script, bool retry, int wait_ms)
{
    g_autoptr(json_object) params = json_object_new_object();

    json_set_string(params, "digest", digest);
    json_set_string(params, "script", script);
    json_set_bool(params, "retry", retry);
    json_set_int(params, "wait_ms", wait_ms);
    return rig_send("setup", json_text(params));
}

static const char *setup(const char *digest, const char *script)
{
    return rig_await(setup_send(digest, script, false, RIG_BOUND_MS));
}

static void setup_leave_running(const char *digest, const char *script)
{
    ASSERT_CONTAINS(rig_await(setup_send(digest, script, false, 0)), RUNNING);
    CU_ASSERT(rig_eventually("grep -q before node/setup.log"));
}

static const char *setup_state(void)
{
    rig_call("hello", NULL);
    return json_text(json_get(rig.result, "setup"));
}

static void test_a_script_runs_once_until_its_digest_changes(void)
{
    rig_start();
    rig_configure("{'env': {'WHO': 'me'}}");
    ASSERT_TEXT(setup("a", "echo a >>runs; cat; [[ $WHO == me ]]; echo one; echo two >&2"),
                SUCCEEDED("one\\ntwo\\n"));
    ASSERT_TEXT(rig_await(setup_send("a", "echo a >>runs", true, 0)), SUCCEEDED("one\\ntwo\\n"));
    ASSERT_TEXT(setup_state(), "{\"digest\":\"a\",\"state\":\"succeeded\",\"status\":0}");
    ASSERT_TEXT(setup("b", "echo b >>runs"), SUCCEEDED(""));
    ASSERT_TEXT(rig_file("node/work/runs"), "a\nb\n");
    ASSERT_REFUSED(rig_call("setup", "{'digest': 'c'}"), ERR_INVALID, "needs a script");
    ASSERT_CONTAINS(setup_state(), "\"digest\":\"b\"");
    rig_close();
}

static void test_a_failure_stops_the_script_and_is_repeated_only_when_asked(void)
{
    const char *script = "echo a >>runs; seq 30\n(exit 4)\necho b >>runs";

    rig_start();
    ASSERT_CONTAINS(setup("a", script), "{\"state\":\"failed\",\"status\":4,\"tail\":\"11\\n12\\n");
    ASSERT_CONTAINS(setup("a", script), "29\\n30\\n\"}");
    ASSERT_TEXT(rig_file("node/work/runs"), "a\n");
    ASSERT_CONTAINS(rig_await(setup_send("a", script, true, RIG_BOUND_MS)), "failed");
    ASSERT_TEXT(rig_file("node/work/runs"), "a\na\n");
    ASSERT_CONTAINS(setup("b", "printf 'a\\0\\377b'; kill -KILL $$"),
                    "\"status\":137,\"tail\":\"a\uFFFD\uFFFDb\"");
    rig_close();
}

static void test_without_bash_there_is_sh(void)
{
    rig_open();
    ASSERT_SHELL("PATH=/nowhere \"$AGENT\" start node");
    rig_connect();
    ASSERT_TEXT(setup("a", "read -r name </proc/$$/comm; echo $name"), SUCCEEDED("sh\\n"));
    rig_close();
}

static void test_setup_outlives_a_crash_and_an_upgrade(void)
{
    rig_start();
    setup_leave_running("a", GATED);
    ASSERT_INT(rig_exec("kill -KILL $PPID; sleep 600"), -1);
    ASSERT_SHELL("cp \"$AGENT\" other; echo >>other; ./other start node");
    rig_connect();
    ASSERT_TEXT(setup_state(), "{\"digest\":\"a\",\"state\":\"running\"}");
    ASSERT_CONTAINS(rig_await(setup_send("a", GATED, true, 10)), RUNNING ",\"tail\":\"before\\n\"");
    ASSERT_SHELL(GATE_OPEN);
    ASSERT_TEXT(setup("a", GATED), SUCCEEDED("before\\nafter\\n"));
    ASSERT_EXEC("wc -l <runs", "1\n");
    rig_close();
}

static void test_one_that_is_cut_short_has_never_run(void)
{
    struct future *waiting;

    rig_start();
    setup_leave_running("a", "echo $$ >script; echo $PPID >keeper; echo before; sleep 600");
    waiting = setup_send("a", "", false, RIG_BOUND_MS);
    ASSERT_EXEC("kill -KILL $(cat keeper)", "");
    ASSERT_REFUSED(rig_await(waiting), ERR_TRANSIENT, "cut short");
    CU_ASSERT(rig_eventually("ended $(cat node/work/script)"));
    ASSERT_TEXT(setup_state(), "null");
    /* As in a shutdown, where the script may get its signal first. */
    ASSERT_REFUSED(setup("a", "(sleep 0.01; kill $PPID) & kill $$"), ERR_TRANSIENT, "cut short");
    ASSERT_TEXT(setup("a", "echo again"), SUCCEEDED("again\\n"));
    rig_close();
}

static void test_another_digest_ends_the_running_script_first(void)
{
    struct future *waiting;

    rig_start();
    setup_leave_running("a", "setsid sleep 600 & echo $$ $! >pids; echo before; wait");
    waiting = setup_send("a", "", false, RIG_BOUND_MS);
    ASSERT_TEXT(setup("b", "for pid in $(cat pids); do [ ! -e /proc/$pid ]; done; echo alone"),
                SUCCEEDED("alone\\n"));
    rig_await(waiting);
    CU_ASSERT(rig.failure.kind == ERR_BUSY || rig.failure.kind == ERR_TRANSIENT);
    rig_close();
}

static void test_a_daemon_neither_holds_setup_nor_ends_with_it(void)
{
    rig_start();
    ASSERT_TEXT(setup("a", "mkfifo gate; (cat gate; echo late; touch lived) & echo done"),
                SUCCEEDED("done\\n"));
    ASSERT_TEXT(setup("b", "echo next"), SUCCEEDED("next\\n"));
    ASSERT_SHELL(GATE_OPEN);
    CU_ASSERT(rig_eventually("test -e node/work/lived"));
    ASSERT_TEXT(rig_file("node/setup.log"), "next\n");
    rig_close();
}

static void test_logs_follow_a_running_setup(void)
{
    struct future *following;

    rig_start();
    ASSERT_TEXT(rig_call("logs", "{'follow': true}"), "{}");
    ASSERT_TEXT(rig.out->str, "");
    setup_leave_running("a", GATED);
    ASSERT_TEXT(rig_call("logs", NULL), "{}");
    ASSERT_TEXT(rig.out->str, "before\n");
    following = rig_send("logs", "{'follow': true}");
    while (!rig.out->len && !future_settled(following))
        loop_turn(rig.loop);
    ASSERT_SHELL(GATE_OPEN);
    ASSERT_TEXT(rig_await(following), "{}");
    ASSERT_TEXT(rig.out->str, "after\n");
    rig_close();
}

static void test_the_log_keeps_its_end_within_a_bound(void)
{
    gint64 first;

    rig_start();
    ASSERT_CONTAINS(setup("a", "seq 1000001 2300000"), "\"tail\":\"2299981\\n");
    ASSERT_TEXT(rig_call("logs", NULL), "{}");
    CU_ASSERT(rig.out->len > MIB(4) && rig.out->len < MIB(9));
    CU_ASSERT_FATAL(g_str_has_suffix(rig.out->str, "\n2300000\n"));
    first = g_ascii_strtoll(strchr(rig.out->str, '\n'), NULL, 10);
    ASSERT_INT(strlen(strchr(rig.out->str, '\n') + 1), (2300001 - first) * 8);
    rig_close();
}

static void test_secrets_reach_neither_the_log_nor_the_process_list(void)
{
    rig_start();
    rig_configure("{'secrets': {'TOKEN': 'hunter2'}}");
    ASSERT_TEXT(setup("a",
                      "echo a $TOKEN b; printf hun; sleep 0.05; echo ter2\n"
                      "! grep -q 'hunter[2]' /proc/$$/cmdline /proc/$PPID/cmdline && printf hunt"),
                SUCCEEDED("a *** b\\n***\\nhunt"));
    rig_close();
}

static void test_masking_does_not_depend_on_the_cuts(void)
{
    g_autoptr(json_object) secrets = json_tokener_parse(
        "{'A': 'abcd', 'B': 'cdef', 'C': 'abcdxyz', 'D': '', 'E': '{\\n  long line\\n}\\n'}");
    const char *text = "1 abcdef 2 ababcd 3 abcdxy 4 abcdxyz 5 {\n  long line\n} { long line } abc";

    for (size_t size = 1; size <= strlen(text); size++) {
        AUTO(mask) mask = mask_new(secrets);
        g_autoptr(GString) out = g_string_new(NULL);

        for (size_t at = 0; at < strlen(text); at += size)
            mask_feed(mask, text + at, MIN(size, strlen(text) - at), out);
        ASSERT_TEXT(out->str, "1 *** 2 ab*** 3 ***xy 4 *** 5 *** { *** } ");
        mask_flush(mask, out);
        CU_ASSERT(g_str_has_suffix(out->str, "} abc"));
    }
}

const struct test tests[] = {
    { TEST(test_a_script_runs_once_until_its_digest_changes) },
    { TEST(test_a_failure_stops_the_script_and_is_repeated_only_when_asked) },
    { TEST(test_without_bash_there_is_sh) },
    { TEST(test_setup_outlives_a_crash_and_an_upgrade) },
    { TEST(test_one_that_is_cut_short_has_never_run) },
    { TEST(test_another_digest_ends_the_running_script_first) },
    { TEST(test_a_daemon_neither_holds_setup_nor_ends_with_it) },
    { TEST(test_logs_follow_a_running_setup) },
    { TEST(test_the_log_keeps_its_end_within_a_bound) },
    { TEST(test_secrets_reach_neither_the_log_nor_the_process_list) },
    { TEST(test_masking_does_not_depend_on_the_cuts) },
    { 0 },
};
