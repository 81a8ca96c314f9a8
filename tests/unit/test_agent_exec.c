#include <fcntl.h>
#include <string.h>
#include <sys/utsname.h>
#include <unistd.h>

#include "tests/support/agent_rig.h"

static void test_hello_names_the_build_and_the_work_directory(void)
{
    g_autofree char *work = g_build_filename(unit_directory(), "node/work", NULL);
    struct utsname system;

    rig_start();
    uname(&system);
    rig_call("hello", NULL);
    ASSERT_SHELL("printf %.64s \"$(sha256sum <\"$AGENT\")\"");
    ASSERT_TEXT(json_get_string(rig.result, "digest"), rig.out->str);
    ASSERT_TEXT(json_get_string(rig.result, "version"), GPUPROV_VERSION);
    ASSERT_TEXT(json_get_string(rig.result, "machine"), system.machine);
    ASSERT_TEXT(json_get_string(rig.result, "work"), work);
    CU_ASSERT(!json_get(rig.result, "config") && !json_get(rig.result, "setup"));
    ASSERT_REFUSED(rig_call("teleport", NULL), ERR_INVALID, "no call named \"teleport\"");
    rig_close();
}

static void test_exec_gives_both_streams_and_the_status(void)
{
    rig_start();
    ASSERT_INT(rig_exec("echo out; echo err >&2; exit 7"), 7);
    ASSERT_TEXT(rig.out->str, "out\n");
    ASSERT_TEXT(rig.err->str, "err\n");
    ASSERT_INT(rig_exec("kill -KILL $$"), 137);
    ASSERT_TEXT(rig_call("exec", "{'argv': ['printf', '%s|', '$HOME; *', '']}"), "{\"status\":0}");
    ASSERT_TEXT(rig.out->str, "$HOME; *||");
    ASSERT_EXEC("cat; [ \"$PWD\" = ~/node/work ] && [ \"$(pwd -P)\" = \"$PWD\" ]", "");
    ASSERT_EXEC("rmdir \"$PWD\"", "");
    ASSERT_EXEC("touch again", "");
    rig_close();
}

static void test_a_command_inherits_nothing_of_the_agent(void)
{
    rig_open();
    ASSERT_SHELL("umask 027; ulimit -Sn 500; trap '' QUIT PIPE CHLD\n"
                 "AWS_SECRET_ACCESS_KEY=hunter2 LC_TIME=C \"$AGENT\" start node 9>held");
    rig_connect();
    ASSERT_EXEC("umask; ulimit -Sn; echo $LC_TIME", "0027\n500\nC\n");
    ASSERT_EXEC("ls /proc/self/fd", "0\n1\n2\n3\n");
    rig_call("exec", "{'argv': ['grep', '^Sig[BI]', '/proc/self/status']}");
    ASSERT_TEXT(rig.out->str, "SigBlk:\t0000000000000000\nSigIgn:\t0000000000000000\n");
    ASSERT_INT(rig_exec("grep -rq hunter2 .. /proc/self/environ /proc/$PPID/environ"), 1);
    ASSERT_INT(rig_exec("ls -l /proc/$PPID/fd | grep held"), 1);
    rig_close();
}

static void test_what_cannot_start_says_why(void)
{
    rig_start();
    ASSERT_TEXT(rig_call("exec", "{'argv': ['no-such-program']}"), "{\"status\":127}");
    ASSERT_TEXT(rig.err->str, "gpuprov-agent: no-such-program: not found\n");
    ASSERT_EXEC("touch plain", "");
    ASSERT_TEXT(rig_call("exec", "{'argv': ['./plain']}"), "{\"status\":126}");
    ASSERT_CONTAINS(rig.err->str, "./plain");
    ASSERT_CONTAINS(rig.err->str, "Permission denied");
    ASSERT_REFUSED(rig_call("exec", NULL), ERR_INVALID, "either argv");
    ASSERT_REFUSED(rig_call("exec", "{'argv': []}"), ERR_INVALID, "either argv");
    ASSERT_REFUSED(rig_call("exec", "{'argv': ['touch', 1]}"), ERR_INVALID, "list of strings");
    ASSERT_REFUSED(rig_call("exec", "{'argv': ['touch', 'a'], 'script': 'touch b'}"), ERR_INVALID,
                   "either argv");
    ASSERT_EXEC("ls", "plain\n");
    rig_close();
}

static const char *exec_fed(const char *file, const char *params)
{
    int before = dup(STDIN_FILENO), input = open(file, O_RDONLY | O_CLOEXEC);
    const char *answer;

    dup2(input, STDIN_FILENO);
    answer = rig_call("exec", params);
    dup2(before, STDIN_FILENO);
    close(input);
    close(before);
    return answer;
}

static void test_input_arrives_whole_and_may_go_unread(void)
{
    rig_start();
    ASSERT_SHELL("seq 600000 >input");
    ASSERT_TEXT(exec_fed("input", "{'argv': ['cat'], 'forward': true}"), "{\"status\":0}");
    CU_ASSERT(rig.out->len > MIB(3) && str_equal(rig.out->str, rig_file("input")));
    ASSERT_TEXT(exec_fed("/dev/zero", "{'script': 'head -c 2; exec <&-; sleep 0.05; exit 3',"
                                      " 'forward': true}"),
                "{\"status\":3}");
    ASSERT_INT(rig.out->len, 2);
    rig_close();
}

static void test_output_waits_for_a_slow_reader(void)
{
    struct rig slow;
    struct future *flood;

    rig_start();
    flood = rig_send("exec", "{'script': 'touch began; head -c 4000000 /dev/zero; touch done'}");
    CU_ASSERT(rig_eventually("test -e node/work/began"));
    /* Each of these turns the agent's loop, while nobody turns the flood's. */
    slow = rig;
    rig.loop = loop_new();
    rig.client = NULL;
    rig_connect();
    for (int i = 0; i < 1000; i++)
        rig_call("hello", NULL);
    ASSERT_EXEC("ls", "began\n");
    g_string_truncate(rig.out, 0);
    ASSERT_TEXT(rig_await(flood), "{\"status\":0}");
    ASSERT_INT(rig.out->len, 4000000);
    rpc_client_free(slow.client);
    loop_free(slow.loop);
    rig_close();
}

static void test_a_caller_that_leaves_hangs_up_the_whole_group(void)
{
    rig_start();
    future_free(rig_send("exec", "{'script': 'sleep 600 & echo $! >p; mv p pid; wait'}"));
    CU_ASSERT(rig_eventually("test -e node/work/pid"));
    rig_connect();
    CU_ASSERT(rig_eventually("ended $(cat node/work/pid)"));
    rig_close();
}

static void test_a_daemon_neither_holds_the_call_nor_meets_sigpipe(void)
{
    rig_start();
    ASSERT_EXEC("mkfifo go; (cat go; seq 100000 && touch lived) & echo started", "started\n");
    rig_connect();
    ASSERT_SHELL("echo >node/work/go");
    CU_ASSERT(rig_eventually("test -e node/work/lived"));
    rig_close();
}

static void test_commands_run_side_by_side_and_leak_no_descriptor(void)
{
    g_autofree char *before = NULL;
    struct future *futures[20];

    rig_start();
    rig_exec("ls /proc/$PPID/fd | wc -l");
    before = g_strdup(rig.out->str);
    for (size_t i = 0; i < G_N_ELEMENTS(futures); i++)
        futures[i] = rig_send(
            "exec", "{'script': 'touch $$; until set -- *; [ $# = 20 ]; do sleep 0.02; done'}");
    for (size_t i = 0; i < G_N_ELEMENTS(futures); i++)
        ASSERT_TEXT(rig_await(futures[i]), "{\"status\":0}");
    rig_call("exec", "{'argv': ['no-such-program']}");
    rig_exec("ls /proc/$PPID/fd | wc -l");
    /* The agent may or may not have closed its ends of this command's own pipes yet. */
    CU_ASSERT(g_ascii_strtoll(rig.out->str, NULL, 10) <= g_ascii_strtoll(before, NULL, 10) + 4);
    rig_close();
}

static const char *gpus_of(const char *params)
{
    rig_call("facts", params);
    return json_text(json_get(rig.result, "gpus"));
}

static void test_facts_describe_the_machine(void)
{
    rig_start();
    ASSERT_TEXT(rig_configure("{'env': {'PATH': '/nowhere'}}"), "{}");
    ASSERT_TEXT(gpus_of(NULL), "[]");
    CU_ASSERT(!json_get(rig.result, "gpu_error"));
    ASSERT_TEXT(json_get_string(rig.result, "hostname"), g_get_host_name());
    ASSERT_INT(json_get_int(rig.result, "cpus"), g_get_num_processors());
    ASSERT_INT(json_get_int(rig.result, "memory_bytes"),
               sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE));
    CU_ASSERT(json_get_int(rig.result, "disk_free_bytes") > 0);
    CU_ASSERT(json_object_is_type(json_get(rig.result, "addresses"), json_type_array));
    CU_ASSERT(!strstr(json_text(json_get(rig.result, "addresses")), "127.0.0.1"));
    rig_close();
}

static void test_gpus_are_what_nvidia_smi_lists(void)
{
    rig_start();
    rig_stand_in("nvidia-smi",
                 "[ \"$*\" = '--query-gpu=name,memory.total --format=csv,noheader,nounits' ] &&\n"
                 "printf 'NVIDIA H100 80GB HBM3, 81559\\nNVIDIA GB10, [N/A]\\n'");
    ASSERT_TEXT(gpus_of(NULL), "[{\"name\":\"NVIDIA H100 80GB HBM3\",\"memory_mib\":81559},"
                               "{\"name\":\"NVIDIA GB10\",\"memory_mib\":0}]");
    CU_ASSERT(!json_get(rig.result, "gpu_error"));
    ASSERT_TEXT(rig_configure("{'gpus_per_node': null}"), "{}");
    ASSERT_EXEC("echo $GPUPROV_GPUS_PER_NODE", "2\n");

    rig_stand_in("nvidia-smi", "echo 'NVIDIA-SMI has failed because it could not, alas'; exit 9");
    ASSERT_TEXT(gpus_of(NULL), "[]");
    ASSERT_TEXT(json_get_string(rig.result, "gpu_error"),
                "nvidia-smi exited with 9: NVIDIA-SMI has failed because it could not, alas");
    rig_close();
}

static void test_an_nvidia_smi_that_hangs_holds_up_nothing(void)
{
    struct future *facts;

    rig_start();
    rig_stand_in("nvidia-smi", "echo $$ >p; mv p pid; exec sleep 600");
    facts = rig_send("facts", NULL);
    CU_ASSERT(rig_eventually("test -e pid"));
    ASSERT_EXEC("echo free", "free\n");
    CU_ASSERT(!future_settled(facts));
    future_free(facts);
    rig_connect();
    CU_ASSERT(rig_eventually("ended $(cat pid)"));
    ASSERT_TEXT(gpus_of("{'gpu_timeout_ms': 20}"), "[]");
    ASSERT_TEXT(json_get_string(rig.result, "gpu_error"), "nvidia-smi did not answer within 20ms");
    rig_close();
}

const struct test tests[] = {
    { TEST(test_hello_names_the_build_and_the_work_directory) },
    { TEST(test_exec_gives_both_streams_and_the_status) },
    { TEST(test_a_command_inherits_nothing_of_the_agent) },
    { TEST(test_what_cannot_start_says_why) },
    { TEST(test_input_arrives_whole_and_may_go_unread) },
    { TEST(test_output_waits_for_a_slow_reader) },
    { TEST(test_a_caller_that_leaves_hangs_up_the_whole_group) },
    { TEST(test_a_daemon_neither_holds_the_call_nor_meets_sigpipe) },
    { TEST(test_commands_run_side_by_side_and_leak_no_descriptor) },
    { TEST(test_facts_describe_the_machine) },
    { TEST(test_gpus_are_what_nvidia_smi_lists) },
    { TEST(test_an_nvidia_smi_that_hangs_holds_up_nothing) },
    { 0 },
};
