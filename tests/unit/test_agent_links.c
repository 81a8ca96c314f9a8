/*
 * One agent holds every end: the link named "a" is the end called a, and so on.
 */
#include <sys/socket.h>
#include <unistd.h>

#include "tests/support/agent_rig.h"
#include "transports/transfer/gpuprov_transfer.h"

#define SYNC(more) "[{'source': 'src', 'dest': 'dst', 'from': 'a', 'to': ['b']" more "}]"
#define WORKERS "$(pgrep -f \"^/proc/self/exe link $PWD/node/work\")"

static int64_t ports[3];

G_GNUC_PRINTF(2, 3) static const char *call(const char *method, const char *format, ...)
{
    g_autofree char *params = NULL;
    va_list args;

    va_start(args, format);
    params = g_strdup_vprintf(format, args);
    va_end(args);
    return rig_call(method, params);
}

static const char *end_set(char end, const char *engine, const char *rest)
{
    const char *answer = call("link_set",
                              "{'name': '%c', 'engine': {'self': '%c', 'listen': '127.0.0.1',"
                              " 'transports': 'tcp' %s} %s}",
                              end, end, engine, rest);

    if (rig.result)
        ports[end - 'a'] = json_get_int(rig.result, "port");
    return answer;
}

/* Each letter names a peer. A capital is one that it does not dial. */
static void end_tell(char end, const char *key, const char *peers, const char *syncs)
{
    g_autoptr(GString) rest = g_string_new(NULL);

    g_string_printf(rest, ", 'digest': 'one', 'key': '%s', 'syncs': %s, 'peers': [", key, syncs);
    for (const char *peer = peers; *peer; peer++) {
        char name = g_ascii_tolower(*peer);

        g_string_append_printf(rest, "%s{'name': '%c', 'address': '127.0.0.1', 'port': %d}",
                               peer == peers ? "" : ",", name,
                               name == *peer ? (int)ports[name - 'a'] : 0);
    }
    ASSERT_CONTAINS(end_set(end, "", g_string_append(rest, "]")->str), "\"port\"");
}

/* The status of a's first peer. */
static const json_object *peer_awaited(int wait_ms)
{
    call("link_status", "{'name': 'a', 'wait_for': ['b'], 'wait_ms': %d}", wait_ms);
    return json_at(json_get(rig.result, "peers"), 0);
}

static void ends_open(const char *ends)
{
    rig_start();
    ASSERT_SHELL("mkdir node/work/src; echo one >node/work/src/f");
    for (; *ends; ends++)
        end_set(*ends, "", "");
}

static void link_up(const char *syncs)
{
    ends_open("ab");
    end_tell('b', "secret", "a", syncs);
    end_tell('a', "secret", "b", syncs);
    CU_ASSERT(json_get_bool(peer_awaited(30000), "connected"));
}

static const char *sync_now(const char *more)
{
    return call("link_sync", "{'name': 'a' %s}", more);
}

static int64_t counted(const char *what)
{
    return json_get_int(json_get(rig.result, "stats"), what);
}

static bool port_is_free(int64_t port)
{
    struct gpt_engine *engine =
        gpt_open(&(struct gpt_settings){ "trial", "127.0.0.1", "tcp", .port = port });

    gpt_close(engine);
    return engine != NULL;
}

static void test_a_link_moves_bytes_and_leaves_only_the_files(void)
{
    link_up(SYNC(""));
    ASSERT_CONTAINS(rig_call("hello", NULL), "\"digest\":\"one\"");
    ASSERT_CONTAINS(call("link_probe", "{'name': 'a', 'peer': 'b', 'duration_ms': 20}"),
                    "\"encrypted\":true,\"transport\":\"tcp\"");
    CU_ASSERT(json_get_int(rig.result, "bytes_per_second") > 0);
    CU_ASSERT(json_get_int(rig.result, "round_trip_ns") > 0);
    sync_now(", 'dry_run': true");
    ASSERT_INT(counted("bytes_changed"), 4);
    ASSERT_SHELL("[ ! -e node/work/dst ]");
    sync_now("");
    ASSERT_INT(counted("files_changed"), 1);
    ASSERT_CONTAINS(call("link_status", "{'name': 'a'}"), "\"running\":false,\"last\":{");
    ASSERT_SHELL("[ -z \"$(find node/links/a.link node/links/a.json -perm /077)\" ]");
    CU_ASSERT(!port_is_free(ports[0]));

    ASSERT_TEXT(call("link_remove", "{'name': 'a'}"), "{\"links\":1}");
    CU_ASSERT(port_is_free(ports[0]));
    ASSERT_TEXT(call("link_remove", "{'name': 'a'}"), "{\"links\":1}");
    ASSERT_REFUSED(sync_now(""), ERR_GONE, "no link named a");
    ASSERT_TEXT(call("link_remove", "{'name': 'b'}"), "{\"links\":0}");
    CU_ASSERT(rig_eventually("[ -z \"" WORKERS "\" ]"));
    ASSERT_SHELL("rmdir node/links; diff -r node/work/src node/work/dst");
    rig_close();
}

static void test_users_engines_meet_by_the_links_name(void)
{
    struct gpt_engine *a, *b;

    link_up("[]");
    ASSERT_INT(rig_exec("printf %s \"$GPUPROV_LINKS\""), 0);
    g_setenv("GPUPROV_LINKS", rig.out->str, true);
    a = gpt_open_link("a");
    b = gpt_open_link("b");
    CU_ASSERT_FATAL(a && b);
    ASSERT_INT(gpt_port(a), ports[0] + 1);
    ASSERT_INT(gpt_peer_wait(gpt_peer_find(a, "b"), RIG_BOUND_MS), GPT_OK);
    gpt_close(a);
    gpt_close(b);
    rig_close();
}

static void test_a_sync_repeats_after_its_workers_and_the_agent_are_killed(void)
{
    link_up(SYNC(", 'every_ms': 20"));
    CU_ASSERT(rig_eventually("grep one node/work/dst/f"));
    ASSERT_SHELL("set -- " WORKERS "; kill -9 $@; until ended $1 && ended $2; do :; done\n"
                 "echo two >node/work/src/f");
    CU_ASSERT(rig_eventually("grep two node/work/dst/f"));
    ASSERT_SHELL("set -- " WORKERS "; kill -9 $(ps -o ppid= $1)\n"
                 "until ended $1 && ended $2; do :; done; echo three >node/work/src/f");
    CU_ASSERT(rig_eventually("grep three node/work/dst/f"));
    rig_connect();
    ASSERT_CONTAINS(call("link_status", "{'name': 'a'}"), "\"digest\":\"one\"");
    ASSERT_INT(json_get_int(rig.result, "port"), ports[0]);
    rig_close();
    CU_ASSERT(port_is_free(ports[0]) && port_is_free(ports[1]));
}

static void test_a_missing_source_deletes_nothing_and_is_restored(void)
{
    link_up(SYNC(", 'delete': true"));
    ASSERT_SHELL("mv node/work/src away");
    ASSERT_CONTAINS(sync_now(""), "src does not exist\",\"existed\":false");
    ASSERT_CONTAINS(sync_now(", 'restore': true"), "\"missing\"");
    ASSERT_SHELL("cp -r away node/work/src");
    sync_now("");
    ASSERT_SHELL("rm -r node/work/src");
    ASSERT_CONTAINS(sync_now(""), "src does not exist\",\"existed\":true");
    ASSERT_SHELL("mkdir node/work/src; echo new | tee node/work/src/f >node/work/src/g");
    sync_now(", 'restore': true");
    ASSERT_INT(counted("overwritten"), 1);
    ASSERT_TEXT(rig_file("node/work/src/f"), "one\n");
    ASSERT_TEXT(rig_file("node/work/src/g"), "new\n");
    rig_close();
}

static void test_a_peer_writes_only_what_this_ends_syncs_allow(void)
{
    static const char *const bolder[] = {
        SYNC(""),
        SYNC(", 'add_only': true, 'delete': true"),
        "[{'source': 'src', 'dest': 'other', 'from': 'a', 'to': ['b'], 'add_only': true}]",
    };

    link_up(SYNC(", 'add_only': true"));
    ASSERT_SHELL("mkdir node/work/dst; echo mine >node/work/dst/f");
    sync_now("");
    ASSERT_INT(counted("held_back"), 1);
    for (size_t i = 0; i < G_N_ELEMENTS(bolder); i++) {
        end_tell('a', "secret", "b", bolder[i]);
        ASSERT_CONTAINS(sync_now(""), "no sync of the link on b lets a write");
    }
    ASSERT_REFUSED(call("link_sync", "{'name': 'b'}"), ERR_INVALID, "run by its source, a");
    ASSERT_SHELL("[ ! -e node/work/other ] && grep mine node/work/dst/f");
    rig_close();
}

static void test_a_peer_whose_key_is_revoked_is_cut_off(void)
{
    link_up(SYNC(""));
    end_tell('a', "another", "b", SYNC(""));
    CU_ASSERT(!json_get_bool(peer_awaited(200), "connected"));
    ASSERT_CONTAINS(call("link_probe", "{'name': 'a', 'peer': 'b'}"), "key");
    CU_ASSERT(rig.result == NULL);
    end_tell('b', "another", "a", SYNC(""));
    CU_ASSERT(json_get_bool(peer_awaited(30000), "connected"));
    rig_close();
}

static struct future *tunnel_open(const char *params, int socket)
{
    g_autoptr(json_object) parsed = json_tokener_parse(params);
    struct future *tunnel = rpc_client_call(
        rig.client, &(struct agent_call){ "link_tunnel", parsed, .socket = socket });

    close(socket);
    return tunnel;
}

static void test_ends_that_cannot_dial_meet_through_a_tunnel(void)
{
    struct future *near, *far;
    int ends[2];

    ends_open("ab");
    end_tell('a', "secret", "B", SYNC(""));
    end_tell('b', "secret", "A", SYNC(""));
    ASSERT_INT(socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends), 0);
    near = tunnel_open("{'name': 'a', 'peer': 'b', 'dials': true}", ends[0]);
    far = tunnel_open("{'name': 'b', 'peer': 'a'}", ends[1]);
    CU_ASSERT(json_get_bool(peer_awaited(30000), "relayed"));
    ASSERT_SHELL("head -c 12000000 /dev/urandom >node/work/src/big");
    sync_now("");
    ASSERT_SHELL("diff -r node/work/src node/work/dst");
    call("link_remove", "{'name': 'b'}");
    rig_await(far);
    ASSERT_TEXT(rig_await(near), "{}");
    CU_ASSERT(!json_get_bool(peer_awaited(0), "connected"));
    rig_close();
}

static void test_the_source_serves_what_a_relay_cannot(void)
{
    static const char syncs[] = "[{'source': 'src', 'dest': 'dst', 'from': 'a', 'to': ['b', 'c']}]";

    ends_open("abc");
    end_tell('b', "secret", "a", syncs);
    end_tell('c', "secret", "a", syncs);
    end_tell('a', "secret", "bc", syncs);
    call("link_status", "{'name': 'a', 'wait_for': ['b', 'c'], 'wait_ms': 30000}");
    ASSERT_CONTAINS(sync_now(""), "{\"name\":\"c\",\"by\":\"a\"");
    EACH_JSON(destination, json_get(rig.result, "destinations"))
        CU_ASSERT(json_get(destination, "error") == NULL);
    rig_close();
}

static void test_a_taken_port_gives_way_unless_it_is_fixed(void)
{
    g_autofree char *wanted = NULL;
    g_autofree char *fixed = NULL;
    int64_t chosen;

    ends_open("a");
    wanted = g_strdup_printf(", 'port': %d", (int)ports[0]);
    fixed = g_strconcat(wanted, ", 'fixed': true", NULL);
    ASSERT_REFUSED(end_set('b', fixed, ""), ERR_FAILED, "Address already in use");
    ASSERT_SHELL("[ ! -e node/links/b.link ]");
    ASSERT_CONTAINS(end_set('b', wanted, ""), "\"port\"");
    chosen = ports[1];
    CU_ASSERT(chosen != ports[0]);
    call("link_remove", "{'name': 'a'}");
    end_set('b', ", 'max_bandwidth': 1000", "");
    ASSERT_INT(ports[1], chosen);
    ASSERT_CONTAINS(call("link_set", "{'name': 'c', 'engine': {'self': 'c'}}"), "{\"port\":0}");
    rig_close();
}

static void test_an_ephemeral_link_ends_with_its_caller(void)
{
    ends_open("");
    ASSERT_CONTAINS(end_set('a', "", ", 'ephemeral': true"), "\"port\"");
    ASSERT_CONTAINS(rig_call("hello", NULL), "\"links\":{}");
    ASSERT_SHELL("[ ! -e node/links ] && [ -n \"" WORKERS "\" ]");
    rig_connect();
    CU_ASSERT(rig_eventually("[ -z \"" WORKERS "\" ]"));
    CU_ASSERT(port_is_free(ports[0]));
    rig_close();
}

static void test_bad_calls_leave_the_link_as_it_was(void)
{
    static const char *const refusals[][3] = {
        { "link_set", "{'name': '../a'}", "a link's name is" },
        { "link_remove", "{}", "a link's name is" },
        { "link_set", "{'name': 'z'}", "needs an engine" },
        { "link_set", "{'name': 'z', 'engine': {'self': 'z', 'port': 65535}}", "at most 65534" },
        { "link_set", "{'name': 'z', 'engine': {'self': 'z'}, 'peers': [{}]}", "needs a key" },
        { "link_sync", "{'name': 'a', 'index': -1}", "no sync number -1" },
        { "link_probe", "{'name': 'a', 'peer': 'z'}", "no peer named z" },
        { "link_probe", "{'name': 'a', 'peer': 'b', 'block_bytes': 3}", "multiple of 8" },
        { "link_tunnel", "{'name': 'a'}", "no peer named" },
        { "link_set", "{'name': 'a', 'syncs': [{}]}", "a sync needs" },
        { "link_set", "{'name': 'a', 'engine': {'self': 'a', 'transports': 'x'}}", "unknown" },
    };

    link_up(SYNC(", 'every_ms': 20"));
    ASSERT_SHELL("cp node/links/a.link before");
    for (size_t i = 0; i < G_N_ELEMENTS(refusals); i++)
        ASSERT_REFUSED(rig_call(refusals[i][0], refusals[i][1]), ERR_INVALID, refusals[i][2]);
    ASSERT_SHELL("echo two >node/work/src/f");
    CU_ASSERT(rig_eventually("grep two node/work/dst/f"));
    ASSERT_SHELL("cmp before node/links/a.link && [ ! -e node/links/z.link ]");
    rig_close();
}

const struct test tests[] = {
    { TEST(test_a_link_moves_bytes_and_leaves_only_the_files) },
    { TEST(test_users_engines_meet_by_the_links_name) },
    { TEST(test_a_sync_repeats_after_its_workers_and_the_agent_are_killed) },
    { TEST(test_a_missing_source_deletes_nothing_and_is_restored) },
    { TEST(test_a_peer_writes_only_what_this_ends_syncs_allow) },
    { TEST(test_a_peer_whose_key_is_revoked_is_cut_off) },
    { TEST(test_ends_that_cannot_dial_meet_through_a_tunnel) },
    { TEST(test_the_source_serves_what_a_relay_cannot) },
    { TEST(test_a_taken_port_gives_way_unless_it_is_fixed) },
    { TEST(test_an_ephemeral_link_ends_with_its_caller) },
    { TEST(test_bad_calls_leave_the_link_as_it_was) },
    { 0 },
};
