/*
 * Which keys are offered to a real sshd, and which of its keys are trusted.
 */
#include "tests/support/sshd.h"
#include "tests/support/unit.h"

#include <signal.h>
#include <sys/wait.h>

#include "transports/control/keys.h"
#include "transports/control/ssh_key.h"

static GPid agent;

/* libssh2 1.10 leaks a number each time it reads an ECDSA key in OpenSSH's format. */
const char *__lsan_default_suppressions(void);
const char *__lsan_default_suppressions(void)
{
    return "leak:CRYPTO_zalloc";
}

static void agent_begin(void)
{
    g_autofree char *path = g_build_filename(unit_directory(), "agent", NULL);
    const char *argv[] = { "ssh-agent", "-D", "-a", path, NULL };

    CU_ASSERT_FATAL(
        g_spawn_async(NULL, (char **)argv, NULL,
                      G_SPAWN_SEARCH_PATH | G_SPAWN_DO_NOT_REAP_CHILD | G_SPAWN_STDOUT_TO_DEV_NULL,
                      NULL, NULL, &agent, NULL));
    g_setenv("SSH_AUTH_SOCK", path, true);
    sshd_await("ssh-add -D 2>/dev/null");
}

static void agent_end(void)
{
    kill(agent, SIGKILL);
    waitpid(agent, NULL, 0);
}

/* On a new connection. */
static struct future *log_in(void)
{
    sshd_new_world();
    return sshd.world->ops->shell(sshd.world, &sshd.target, "echo in", NULL, MINUTES(1));
}

static void expect_in(void)
{
    AUTO(future) future = log_in();

    ASSERT_TEXT(((const struct shell_result *)sshd_value(future))->out->str, "in\n");
}

static const char *pinned(void)
{
    return g_hash_table_lookup(sshd.pins, sshd.target.alias);
}

static void test_a_generated_key_logs_in(void)
{
    g_autofree char *private_key = NULL, *public_key = NULL, *fingerprint = NULL;

    sshd_begin(1, "");
    key_generate((unsigned char[KEY_SEED_BYTES]){ 9 }, &private_key, &public_key);
    fingerprint = ssh_key_fingerprint(public_key);
    sshd.target.key = private_key;
    ASSERT_FAILS(log_in(), ERR_CREDENTIALS, "the login was refused");
    ASSERT_FAILS(log_in(), ERR_CREDENTIALS, fingerprint);
    sshd_sh("echo '%s' >$SSHD/authorized_keys", public_key);
    sshd.target.host = "localhost";
    expect_in();
    sshd_end();
}

static void test_each_key_format_logs_in(void)
{
    static const char *const options[] = { "", "-m PEM", "-b 384 -m PKCS8", "-b 521" };

    sshd_begin(1, "");
    sshd.target.key_file = "key";
    for (size_t i = 0; i < G_N_ELEMENTS(options); i++) {
        sshd_sh(
            "rm -f key; ssh-keygen -q -t ecdsa -N '' -f key %s; mv key.pub $SSHD/authorized_keys",
            options[i]);
        expect_in();
    }
    sshd_sh("sed -i 's/$/\\r/' key");
    expect_in();
    sshd_sh("openssl genpkey -algorithm ed25519 -out key");
    {
        g_autofree char *public_key = key_file_public("key", &(struct error){ 0 });

        sshd_sh("echo '%s' >$SSHD/authorized_keys", public_key);
    }
    expect_in();
    sshd_end();
}

static void test_with_no_key_named_the_agent_and_then_the_usual_files_are_tried(void)
{
    sshd_begin(1, "");
    sshd.target.key_file = NULL;
    g_setenv("SSH_AUTH_SOCK", "nowhere", true);
    ASSERT_FAILS(log_in(), ERR_CREDENTIALS, "no key to log in with");
    agent_begin();
    sshd_sh("mkdir .ssh; ssh-keygen -q -t ed25519 -N '' -f .ssh/id_ed25519;"
            "ssh-keygen -q -t ecdsa -N '' -f .ssh/id_ecdsa; ssh-add -q .ssh/id_ed25519");
    ASSERT_FAILS(log_in(), ERR_CREDENTIALS, "the login was refused");
    sshd_sh("ssh-add -q $SSHD/key");
    expect_in();
    sshd_sh("cp .ssh/id_ecdsa.pub $SSHD/authorized_keys");
    expect_in();
    sshd_call("restart", "\"MaxAuthTries 2\"");
    ASSERT_FAILS(log_in(), ERR_CREDENTIALS, "name the right one in key_file");
    agent_end();
    sshd_end();
}

static void test_a_key_with_a_passphrase_is_used_through_the_agent(void)
{
    g_autofree char *public_key = NULL;
    struct error err = { 0 };

    sshd_begin(1, "MaxAuthTries 1");
    agent_begin();
    sshd_sh("ssh-keygen -q -t ed25519 -N '' -f other; ssh-add -q other;"
            "cp $SSHD/key locked; ssh-keygen -q -p -a 1 -N passphrase -f locked");
    sshd.target.key_file = "locked";
    ASSERT_FAILS(log_in(), ERR_CREDENTIALS, "run `ssh-add locked`");
    CU_ASSERT_PTR_NULL(key_file_public("locked", &err));
    ASSERT_CONTAINS(err.text, "run `ssh-add locked`");
    sshd_sh("ssh-add -q $SSHD/key");
    expect_in();
    public_key = key_file_public("locked", &err);
    ASSERT_TEXT(public_key, sshd_sh("cut -d ' ' -f 1,2 $SSHD/key.pub"));
    agent_end();
    sshd_end();
}

static void test_an_agent_that_hangs_holds_up_nothing_else(void)
{
    struct future *stuck, *other;
    struct ssh_target by_agent;

    sshd_begin(1, "");
    agent_begin();
    kill(agent, SIGSTOP);
    by_agent = sshd.target;
    by_agent.key_file = NULL;
    stuck = sshd.world->ops->shell(sshd.world, &by_agent, "true", NULL, MINUTES(1));
    other = sshd.world->ops->shell(sshd.world, &sshd.target, "true", NULL, MINUTES(1));
    sshd_value(other);
    future_free(other);
    sshd.world->ops->close(sshd.world);
    ASSERT_FAILS(stuck, ERR_CANCELLED, "closing");
    agent_end();
    sshd_end();
}

static void test_an_rsa_key_is_refused_with_the_fix_unless_it_works(void)
{
    sshd_begin(1, "");
    agent_begin();
    sshd_sh("ssh-keygen -q -t rsa -b 1024 -N '' -f rsa; ssh-add -q rsa;"
            "cp rsa.pub $SSHD/authorized_keys");
    for (int named = 0; named < 2; named++) {
        sshd.target.key_file = named ? "rsa" : NULL;
        if (ssh_key_rsa_works())
            expect_in();
        else
            ASSERT_FAILS(log_in(), ERR_CREDENTIALS, "ssh-keygen -t ed25519");
    }
    agent_end();
    sshd_end();
}

static void test_a_server_with_nothing_in_common_is_told_what_to_allow(void)
{
    sshd_begin(1, "KexAlgorithms sntrup761x25519-sha512@openssh.com");
    ASSERT_FAILS(log_in(), ERR_FAILED, "curve25519-sha256 in KexAlgorithms");
    sshd_call("restart", "\"Ciphers aes128-ctr\\nMACs umac-128@openssh.com\"");
    ASSERT_FAILS(log_in(), ERR_FAILED, "hmac-sha2-256 in MACs");
    ASSERT_TEXT(pinned(), NULL);
    sshd_end();
}

static void test_a_changed_host_key_is_refused(void)
{
    static const char *const kinds[] = { "\"ed25519\"", "\"ecdsa\"" };
    g_autofree char *first = NULL, *before = NULL;

    sshd_begin(1, "");
    sshd.target.alias = "[gpu1]:2222";
    expect_in();
    first = g_strdup(sshd_get("host_key"));
    before = ssh_key_fingerprint(first);
    ASSERT_TEXT(pinned(), first);
    for (size_t i = 0; i < G_N_ELEMENTS(kinds); i++) {
        g_autofree char *now = NULL, *change = NULL;

        sshd_call("change_host_key", kinds[i]);
        now = ssh_key_fingerprint(sshd_get("host_key"));
        change = g_strdup_printf("from the pinned %s to %s", before, now);
        ASSERT_FAILS(log_in(), ERR_CREDENTIALS, change);
    }
    ASSERT_FAILS(log_in(), ERR_CREDENTIALS, "`gpuprov apply --forget-host-key '[gpu1]:2222'`");
    ASSERT_TEXT(pinned(), first);
    ASSERT_INT(sshd_count_log("Accepted publickey"), 1);
    g_hash_table_remove_all(sshd.pins);
    expect_in();
    ASSERT_TEXT(pinned(), sshd_get("host_key"));
    sshd_end();
}

/* Returns the new key, which the caller frees. */
static char *add_ecdsa_host_key(void)
{
    g_autofree char *config = g_strdup_printf("\"HostKey %s/ecdsa\"", unit_directory());

    sshd_sh("ssh-keygen -q -t ecdsa -N '' -f ecdsa");
    sshd_call("restart", config);
    return g_strdup(sshd_sh("cut -d ' ' -f 1,2 ecdsa.pub"));
}

static void test_the_pinned_type_of_key_is_asked_for(void)
{
    g_autofree char *ecdsa = NULL;

    sshd_begin(1, "");
    ecdsa = add_ecdsa_host_key();
    expect_in();
    ASSERT_TEXT(pinned(), sshd_get("host_key"));
    g_hash_table_insert(sshd.pins, g_strdup(sshd.target.alias), g_strdup(ecdsa));
    expect_in();
    ASSERT_TEXT(pinned(), ecdsa);
    sshd_end();
}

static void test_a_first_key_must_agree_with_known_hosts(void)
{
    g_autofree char *ecdsa = NULL;
    int port;

    sshd_begin(1, "");
    port = (int)sshd.target.port;
    ecdsa = add_ecdsa_host_key();
    sshd.target.check_user_hosts = true;
    sshd_sh("mkdir .ssh; echo \"[127.0.0.1]:%d $(cat $SSHD/key.pub)\" >.ssh/known_hosts;"
            "ssh-keygen -H -f .ssh/known_hosts 2>&1; sed -i '1i nonsense' .ssh/known_hosts",
            port);
    ASSERT_FAILS(log_in(), ERR_CREDENTIALS, "run `ssh-keygen -R '[127.0.0.1]:");
    sshd_sh("echo '@revoked * %s' >.ssh/known_hosts", sshd_get("host_key"));
    ASSERT_FAILS(log_in(), ERR_CREDENTIALS, "is revoked in");
    ASSERT_TEXT(pinned(), NULL);
    ASSERT_INT(sshd_count_log("Accepted publickey"), 0);

    /* The entry for port 22 is another server's. */
    sshd_sh("echo \"127.0.0.1 $(cat $SSHD/key.pub)\n[127.0.0.1]:%d %s\" >.ssh/known_hosts", port,
            ecdsa);
    expect_in();
    ASSERT_TEXT(pinned(), ecdsa);

    sshd_sh("echo \"[127.0.0.1]:%d $(cat $SSHD/key.pub)\" >.ssh/known_hosts", port);
    g_hash_table_remove_all(sshd.pins);
    sshd.target.check_user_hosts = false;
    expect_in();
    sshd_end();
}

const struct test tests[] = {
    { TEST(test_a_generated_key_logs_in) },
    { TEST(test_each_key_format_logs_in) },
    { TEST(test_with_no_key_named_the_agent_and_then_the_usual_files_are_tried) },
    { TEST(test_a_key_with_a_passphrase_is_used_through_the_agent) },
    { TEST(test_an_agent_that_hangs_holds_up_nothing_else) },
    { TEST(test_an_rsa_key_is_refused_with_the_fix_unless_it_works) },
    { TEST(test_a_server_with_nothing_in_common_is_told_what_to_allow) },
    { TEST(test_a_changed_host_key_is_refused) },
    { TEST(test_the_pinned_type_of_key_is_asked_for) },
    { TEST(test_a_first_key_must_agree_with_known_hosts) },
    { 0 },
};
