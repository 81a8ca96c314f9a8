#include <string.h>

#include "tests/support/agent_rig.h"

#define HOST_KEY "ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIAEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEBAQEB"
#define PEER_KEY "'peer_key': {'private': 'PRIVATE', 'public': 'ssh-ed25519 AAAApeer me@there\\n'}"
#define PEERS                                                                                      \
    "'peers': [{'rank': 1, 'address': '10.0.0.1', 'user': 'ubuntu', 'host_key': '" HOST_KEY "'},"  \
    " {'rank': 4, 'address': 'GPU4', 'port': 2222, 'host_key': '" HOST_KEY "'},"                   \
    " {'rank': 5, 'address': 'fd00::5'}]"
#define SNAPSHOT "find .ssh dotfiles -printf '%p %y %m\\n' | sort; cat .ssh/* | cksum; ls -A"

static const char *config_digest(void)
{
    rig_call("hello", NULL);
    return json_get_string(rig.result, "config");
}

static void agent_restart(void)
{
    ASSERT_SHELL("cp \"$AGENT\" other; echo $$ >>other; ./other start \"$NODE\"; rm other");
    rig_connect();
}

static void test_the_environment_follows_the_config_and_outlives_the_agent(void)
{
    rig_start();
    ASSERT_TEXT(rig_configure("{'rank': 4, 'gpus_per_node': 8, " PEERS ","
                              " 'env': {'A': '$(id) \\n\\\"', 'GPUPROV_NODE_RANK': 'mine'},"
                              " 'secrets': {'TOKEN': 'a=b'}}"),
                "{}");
    agent_restart();
    ASSERT_TEXT(config_digest(), "one");
    ASSERT_EXEC("printenv A TOKEN GPUPROV_NODE_RANK GPUPROV_NUM_NODES GPUPROV_NODE_IPS"
                " GPUPROV_MASTER_ADDR GPUPROV_GPUS_PER_NODE",
                "$(id) \n\"\na=b\n4\n3\n10.0.0.1\nGPU4\nfd00::5\n10.0.0.1\n8\n");
    ASSERT_EXEC("cat \"$GPUPROV_MPI_HOSTFILE\"; stat -c %a ../config.json",
                "10.0.0.1 slots=8\nGPU4 slots=8\nfd00::5 slots=8\n600\n");

    ASSERT_TEXT(rig_configure("{'digest': 'two'}"), "{}");
    ASSERT_TEXT(config_digest(), "two");
    ASSERT_EXEC("echo ${TOKEN-gone}; cat \"$GPUPROV_MPI_HOSTFILE\"", "gone\n127.0.0.1 slots=1\n");
    ASSERT_SHELL("test ! -e .ssh");
    rig_close();
}

static void test_the_shell_is_in_the_node(void)
{
    rig_start();
    rig_configure("{'secrets': {'TOKEN': 'abc'}}");
    ASSERT_INT(
        rig_shell("echo 'echo ${PWD#$HOME} $TOKEN $GPUPROV_NUM_NODES $TERM $CLOUD_KEY; exit 5'"
                  " | TERM=vt100 CLOUD_KEY=hunter2 \"$AGENT\" shell node"),
        5);
    ASSERT_TEXT(rig.out->str, "/node/work abc 1 vt100\n");
    ASSERT_INT(rig_shell("\"$AGENT\" shell nowhere"), 1);
    ASSERT_CONTAINS(rig.err->str, "no agent has run in nowhere");
    rig_close();
}

static void test_a_bad_config_changes_nothing(void)
{
    static const char *const cases[][2] = {
        { "{'digest': null}", "needs a digest" },
        { "{'env': ['A']}", "env must be a map" },
        { "{'env': {'A=B': 'c'}}", "\"A=B\" cannot name a variable" },
        { "{'secrets': {'A': 'a\\u0000b'}}", "secrets: A must be a string without NUL" },
        { "{'peers': []}", "peers must list" },
        { "{'peers': [{'rank': 1, 'address': 'a'}, {'rank': 0, 'address': 'b'}]}", "sorted" },
        { "{'peers': [{'address': '*'}]}", "peer 0: \"*\" is not an address" },
        { "{'peers': [{'address': 'a\\nUser b'}]}", "is not an address" },
        { "{'peers': [{'address': 'a', 'user': 'b c'}]}", "is not a user name" },
        { "{'peers': [{'address': 'a', 'port': 65536}]}", "65536 is not a port" },
        { "{'peers': [{'address': 'a', 'host_key': 'ssh-rsa'}]}", "not a public key" },
        { "{'peer_key': {'private': 'a', 'public': 'no-pty ssh-rsa AAAA'}}", "peer_key needs" },
    };
    g_autofree char *value = g_strnfill(131072, 'x');
    g_autofree char *huge = g_strdup_printf("{'env': {'BIG': '%s'}}", value);
    g_autofree char *before = NULL;

    rig_start();
    rig_configure("{'digest': 'good'}");
    before = g_strdup(rig_file("node/config.json"));
    for (size_t i = 0; i < G_N_ELEMENTS(cases); i++)
        ASSERT_REFUSED(rig_configure(cases[i][0]), ERR_INVALID, cases[i][1]);
    ASSERT_REFUSED(rig_configure(huge), ERR_INVALID, "BIG is longer than the 128 KiB");
    ASSERT_TEXT(config_digest(), "good");
    ASSERT_TEXT(rig_file("node/config.json"), before);
    ASSERT_TEXT(rig_file("node/hostfile"), "127.0.0.1 slots=1\n");
    ASSERT_SHELL("test ! -e .ssh");
    rig_close();
}

static void test_a_newer_config_is_left_alone_and_a_damaged_one_is_replaced(void)
{
    rig_start();
    ASSERT_SHELL("echo '{\"format\":2,\"digest\":\"new\"}' >node/config.json");
    agent_restart();
    ASSERT_TEXT(config_digest(), NULL);
    ASSERT_REFUSED(rig_configure("{}"), ERR_FAILED, "written by a newer gpuprov");
    ASSERT_REFUSED(rig_call("exec", "{'script': 'true'}"), ERR_FAILED, "newer gpuprov");
    ASSERT_TEXT(rig_file("node/config.json"), "{\"format\":2,\"digest\":\"new\"}\n");
    ASSERT_TEXT(rig_file("node/hostfile"), NULL);

    ASSERT_SHELL("echo '{\"format\":1,\"dig' >node/config.json");
    agent_restart();
    ASSERT_TEXT(config_digest(), NULL);
    ASSERT_REFUSED(rig_call("exec", "{'script': 'true'}"), ERR_INVALID, "is damaged");
    ASSERT_TEXT(rig_configure("{}"), "{}");
    ASSERT_EXEC("echo $GPUPROV_NODE_RANK", "0\n");
    rig_close();
}

/* `ssh -G` prints what it would use, and connects to nothing. */
#define SSH_SETTINGS(host)                                                                         \
    "ssh -G -F .ssh/config " host " | sed \"s|$HOME||\" | grep -E "                                \
    "'^(user|port|identityfile|userknownhostsfile|stricthostkeychecking) '"

static void test_ssh_reads_the_peers_settings(void)
{
    rig_open();
    g_setenv("NODE", "a node's #1", true);
    ASSERT_SHELL("mkdir .ssh; printf 'User me\\nHost *\\n  Port 7\\n' >.ssh/config\n"
                 "\"$AGENT\" start \"$NODE\"");
    rig_connect();
    ASSERT_TEXT(rig_configure("{" PEERS ", " PEER_KEY "}"), "{}");
    ASSERT_SHELL(SSH_SETTINGS("10.0.0.1"));
    ASSERT_TEXT(rig.out->str, "user ubuntu\nport 22\nstricthostkeychecking true\n"
                              "identityfile /a node's #1/ssh/key\n"
                              "userknownhostsfile /a node's #1/ssh/known_hosts\n");
    ASSERT_SHELL(SSH_SETTINGS("GPU4"));
    ASSERT_CONTAINS(rig.out->str, "user me\nport 2222\nstricthostkeychecking true\n");
    ASSERT_SHELL(SSH_SETTINGS("fd00::5"));
    ASSERT_CONTAINS(rig.out->str, "stricthostkeychecking accept-new\n");
    ASSERT_SHELL(SSH_SETTINGS("elsewhere"));
    ASSERT_CONTAINS(rig.out->str, "user me\nport 7\nstricthostkeychecking ask\n");
    ASSERT_SHELL("cd \"$NODE/ssh\"; ssh-keygen -f known_hosts -F 10.0.0.1\n"
                 "ssh-keygen -f known_hosts -F '[gpu4]:2222'\n"
                 "[ \"$(stat -c %a key) $(cat key)\" = '600 PRIVATE' ]\n"
                 "! grep PRIVATE ../config.json");
    ASSERT_CONTAINS(rig_file(".ssh/authorized_keys"), "ssh-ed25519 AAAApeer # gpuprov-");
    rig_close();
}

static void test_the_users_ssh_files_come_back_as_they_were(void)
{
    g_autofree char *before = NULL;

    rig_start();
    ASSERT_SHELL("mkdir .ssh dotfiles; printf 'Host a\\r\\n\\0User b' >dotfiles/config\n"
                 "ln -s ../dotfiles/config .ssh; printf 'ssh-rsa AAAAmine' >.ssh/authorized_keys\n"
                 "chmod 644 dotfiles/config; chmod 400 .ssh/authorized_keys\n" SNAPSHOT);
    before = g_strdup(rig.out->str);
    ASSERT_TEXT(rig_configure("{" PEER_KEY "}"), "{}");
    ASSERT_TEXT(rig_configure("{" PEER_KEY "}"), "{}");
    ASSERT_SHELL("grep -c gpuprov- .ssh/authorized_keys dotfiles/config; test -L .ssh/config\n"
                 "stat -c %a .ssh/authorized_keys dotfiles/config");
    ASSERT_TEXT(rig.out->str, ".ssh/authorized_keys:1\ndotfiles/config:1\n400\n644\n");
    ASSERT_TEXT(rig_configure("{}"), "{}");
    ASSERT_SHELL("test ! -e node/ssh; " SNAPSHOT);
    ASSERT_TEXT(rig.out->str, before);
    ASSERT_TEXT(rig_configure("{" PEER_KEY "}"), "{}");
    ASSERT_SHELL("\"$AGENT\" stop node; mkdir node; " SNAPSHOT);
    ASSERT_TEXT(rig.out->str, before);
    rig_close();
}

static void test_ssh_files_that_cannot_be_edited_are_refused(void)
{
    rig_start();
    ASSERT_SHELL("mkdir .ssh; ln -s nowhere .ssh/authorized_keys");
    ASSERT_REFUSED(rig_configure("{" PEER_KEY "}"), ERR_FAILED, "is a link to nothing");
    ASSERT_SHELL("test -L .ssh/authorized_keys; ls -A .ssh");
    ASSERT_TEXT(rig.out->str, "authorized_keys\n");
    ASSERT_TEXT(config_digest(), NULL);

    ASSERT_SHELL("\"$AGENT\" stop node; rm -r .ssh; \"$AGENT\" start 100%d");
    g_setenv("NODE", "100%d", true);
    rig_connect();
    ASSERT_REFUSED(rig_configure("{" PEER_KEY "}"), ERR_INVALID, "ssh cannot use keys in");
    ASSERT_SHELL("test ! -e .ssh");
    rig_close();
}

static void test_agents_share_a_home(void)
{
    struct rpc_client *clients[8];
    struct future *futures[G_N_ELEMENTS(clients)];

    rig_open();
    ASSERT_SHELL("for n in 0 1 2 3 4 5 6 7; do \"$AGENT\" start $n; done");
    for (size_t i = 0; i < G_N_ELEMENTS(clients); i++) {
        g_setenv("NODE", (char[]){ (char)('0' + i), 0 }, true);
        rig_connect();
        futures[i] =
            rig_send("configure", "{'digest': 'a', 'gpus_per_node': 1, " PEERS ", " PEER_KEY "}");
        clients[i] = g_steal_pointer(&rig.client);
    }
    for (size_t i = 0; i < G_N_ELEMENTS(clients); i++) {
        ASSERT_TEXT(rig_await(futures[i]), "{}");
        rpc_client_free(clients[i]);
    }
    ASSERT_SHELL("count() { grep -hc gpuprov- .ssh/*; }; count\n"
                 "for n in 0 1 2 3 4 5 6; do \"$AGENT\" stop $n & done; wait; count\n"
                 "\"$AGENT\" stop 7; ls -A");
    ASSERT_TEXT(rig.out->str, "8\n8\n1\n1\nbin\n");
    rig_close();
}

const struct test tests[] = {
    { TEST(test_the_environment_follows_the_config_and_outlives_the_agent) },
    { TEST(test_the_shell_is_in_the_node) },
    { TEST(test_a_bad_config_changes_nothing) },
    { TEST(test_a_newer_config_is_left_alone_and_a_damaged_one_is_replaced) },
    { TEST(test_ssh_reads_the_peers_settings) },
    { TEST(test_the_users_ssh_files_come_back_as_they_were) },
    { TEST(test_ssh_files_that_cannot_be_edited_are_refused) },
    { TEST(test_agents_share_a_home) },
    { 0 },
};
