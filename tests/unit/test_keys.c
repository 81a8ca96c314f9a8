/*
 * ssh-keygen is the judge of what a key file holds.
 */
#include "tests/support/unit.h"

#include <string.h>

#include "base/file.h"
#include "transports/control/keys.h"
#include "transports/control/ssh_key.h"

/* The first line that a command prints. */
static char *run(const char *command)
{
    const char *argv[] = { "/bin/sh", "-ec", command, NULL };
    char *out = NULL;
    int status = -1;

    g_spawn_sync(NULL, (char **)argv, NULL, 0, NULL, NULL, &out, NULL, &status, NULL);
    ASSERT_INT(status, 0);
    return g_strchomp(out);
}

static void expect_refusal(const char *make, const char *reason)
{
    struct error err = { 0 };

    g_free(run(make));
    CU_ASSERT_PTR_NULL(key_file_public("key", &err));
    ASSERT_INT(err.kind, ERR_CREDENTIALS);
    ASSERT_CONTAINS(err.text, "key: ");
    ASSERT_CONTAINS(err.text, reason);
    g_free(run("rm -f key key.pub"));
}

static void test_openssh_reads_a_generated_key(void)
{
    const unsigned char seed[KEY_SEED_BYTES] = { 1, 2, 3 }, other[KEY_SEED_BYTES] = { 4 };
    g_autofree char *private_key = NULL, *public_key = NULL, *derived = NULL, *read_back = NULL;
    g_autofree char *other_private = NULL, *other_public = NULL, *verdict = NULL;
    struct error err = { 0 };

    key_generate(seed, &private_key, &public_key);
    key_generate(other, &other_private, &other_public);
    CU_ASSERT_STRING_NOT_EQUAL(public_key, other_public);
    file_write("key", private_key, -1, 0600, &err);
    derived = run("ssh-keygen -y -f key | cut -d ' ' -f 1,2");
    ASSERT_TEXT(public_key, derived);
    read_back = key_file_public("key", &err);
    ASSERT_TEXT(read_back, derived);
    verdict = run("echo hello | ssh-keygen -q -Y sign -f key -n test >signature;"
                  "echo hello | ssh-keygen -Y check-novalidate -n test -s signature");
    ASSERT_CONTAINS(verdict, "Good \"test\" signature");
}

static void test_the_public_half_of_each_format(void)
{
    static const char *const options[] = {
        "-t ed25519 -N ''",
        "-t ed25519 -N passphrase -a 1",
        "-t ecdsa -N ''",
        "-t ecdsa -N '' -m PEM",
        "-t ecdsa -b 521 -N '' -m PKCS8",
        "-t ecdsa -b 384 -N passphrase -m PEM",
    };

    for (size_t i = 0; i < G_N_ELEMENTS(options); i++) {
        bool needs_public_file = strstr(options[i], "passphrase -m PEM");
        g_autofree char *make = g_strdup_printf(
            "rm -f key key.pub; ssh-keygen -q -f key %s; cut -d ' ' -f 1,2 key.pub; %s", options[i],
            needs_public_file ? "" : "rm key.pub; sed -i 's/$/\\r/' key");
        g_autofree char *expected = run(make);
        struct error err = { 0 };
        AUTO(ssh_key) key = ssh_key_load("key", &err);

        ASSERT_TEXT(err.text, "");
        ASSERT_TEXT(key ? key->public_key : NULL, expected);
        ASSERT_INT(key && !key->text, strstr(options[i], "passphrase") != NULL);
    }
}

static void test_a_fingerprint_is_that_of_openssh(void)
{
    g_autofree char *line = run("ssh-keygen -q -f key -t ed25519 -N ''; cat key.pub");
    g_autofree char *expected = run("ssh-keygen -l -f key | cut -d ' ' -f 2");
    g_autofree char *fingerprint = ssh_key_fingerprint(line);

    ASSERT_TEXT(fingerprint, expected);
}

static void test_an_rsa_key_is_refused_unless_it_works(void)
{
    static const char *const makes[] = {
        "ssh-keygen -q -f key -t rsa -b 1024 -N ''; cut -d ' ' -f 1,2 key.pub",
        "ssh-keygen -q -f key -t rsa -b 1024 -N '' -m PEM; cut -d ' ' -f 1,2 key.pub",
    };

    for (size_t i = 0; i < G_N_ELEMENTS(makes); i++) {
        if (ssh_key_rsa_works()) {
            g_autofree char *expected = run(makes[i]);
            g_autofree char *public_key = key_file_public("key", &(struct error){ 0 });

            ASSERT_TEXT(public_key, expected);
            g_free(run("rm key key.pub"));
        } else {
            expect_refusal(makes[i], "RSA key only by SHA-1, which OpenSSH refuses; use an "
                                     "Ed25519 key (make one with `ssh-keygen -t ed25519`)");
        }
    }
}

static void test_what_is_no_usable_key_is_refused(void)
{
    expect_refusal("true", "No such file");
    expect_refusal("touch key", "not a private key");
    expect_refusal("echo some words >key", "not a private key");
    expect_refusal("ssh-keygen -q -f key -t ed25519 -N ''; sed -i 4,6d key", "not a private key");
    expect_refusal("ssh-keygen -q -f key -t ed25519 -N ''; mv key.pub key", "a public key");
    expect_refusal("ssh-keygen -q -f key -t ecdsa -N passphrase -m PEM; rm key.pub",
                   "no .pub file");
    expect_refusal("openssl genpkey -algorithm ed448 -out key", "of type ED448");
}

const struct test tests[] = {
    { TEST(test_openssh_reads_a_generated_key) },
    { TEST(test_the_public_half_of_each_format) },
    { TEST(test_a_fingerprint_is_that_of_openssh) },
    { TEST(test_an_rsa_key_is_refused_unless_it_works) },
    { TEST(test_what_is_no_usable_key_is_refused) },
    { 0 },
};
