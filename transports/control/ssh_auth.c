/*
 * ssh_auth.c - a named key is the only one offered. No key is offered twice, and none that libssh2
 * cannot sign with, since a server allows only a few tries.
 */
#include "transports/control/ssh_auth.h"

#include <string.h>

#include "transports/control/ssh_key.h"
#include "transports/control/ssh_target.h"

struct attempt {
    LIBSSH2_SESSION *session;
    const char *user;
    LIBSSH2_AGENT *agent;
    GString *offered;    /* fingerprints */
    struct error passed; /* why the last key that was passed over could not be used */
};

static void attempt_done(struct attempt *attempt)
{
    if (attempt->agent)
        libssh2_agent_free(attempt->agent);
    if (attempt->offered)
        g_string_free(attempt->offered, true);
}

/* The key after `previous` in ssh-agent, or NULL. An agent that cannot be asked holds none. */
static struct libssh2_agent_publickey *agent_next(struct attempt *attempt,
                                                  struct libssh2_agent_publickey *previous)
{
    struct libssh2_agent_publickey *next;

    if (!attempt->agent) {
        attempt->agent = libssh2_agent_init(attempt->session);
        if (libssh2_agent_connect(attempt->agent) != 0) {
            /* libssh2_agent_free() would close the failed socket's number a second time. */
            libssh2_free(attempt->session, g_steal_pointer(&attempt->agent));
            return NULL;
        }
        libssh2_agent_list_identities(attempt->agent);
    }
    return libssh2_agent_get_identity(attempt->agent, &next, previous) == 0 ? next : NULL;
}

static struct libssh2_agent_publickey *agent_find(struct attempt *attempt, const char *path,
                                                  const char *public_key, struct error *err)
{
    for (struct libssh2_agent_publickey *held = NULL; (held = agent_next(attempt, held));) {
        g_autofree char *text = ssh_key_from_blob(held->blob, held->blob_len);

        if (str_equal(text, public_key))
            return held;
    }
    error_set(err, ERR_CREDENTIALS,
              "%s: it has a passphrase, and ssh-agent does not hold it; run `ssh-add %s`", path,
              path);
    return NULL;
}

/* Notes the key as offered, and returns false if it was already. */
static bool attempt_note(struct attempt *attempt, const char *public_key)
{
    g_autofree char *fingerprint = ssh_key_fingerprint(public_key);

    if (strstr(attempt->offered->str, fingerprint))
        return false;
    g_string_append_printf(attempt->offered, "%s%s", attempt->offered->len ? ", " : "",
                           fingerprint);
    return true;
}

static bool offer_held(struct attempt *attempt, struct libssh2_agent_publickey *held)
{
    g_autofree char *public_key = ssh_key_from_blob(held->blob, held->blob_len);

    return public_key && ssh_key_usable(public_key, &attempt->passed) &&
           attempt_note(attempt, public_key) &&
           libssh2_agent_userauth(attempt->agent, attempt->user, held) == 0;
}

static bool offer_key(struct attempt *attempt, const struct ssh_key *key, const char *name)
{
    if (!key->text) {
        struct libssh2_agent_publickey *held =
            agent_find(attempt, name, key->public_key, &attempt->passed);

        return held && offer_held(attempt, held);
    }
    return attempt_note(attempt, key->public_key) &&
           libssh2_userauth_publickey_frommemory(
               attempt->session, attempt->user, strlen(attempt->user), key->public_key,
               strlen(key->public_key), key->text, strlen(key->text), "") == 0;
}

static bool offer_text(struct attempt *attempt, const char *text)
{
    AUTO(ssh_key) key = ssh_key_parse(text, &attempt->passed);

    return key && offer_key(attempt, key, "the key");
}

static bool offer_file(struct attempt *attempt, const char *path)
{
    AUTO(ssh_key) key = ssh_key_load(path, &attempt->passed);

    return key && offer_key(attempt, key, path);
}

static bool offer_usual_keys(struct attempt *attempt)
{
    static const char *const names[] = { "id_ed25519", "id_ecdsa", "id_rsa" };

    for (struct libssh2_agent_publickey *held = NULL; (held = agent_next(attempt, held));)
        if (offer_held(attempt, held))
            return true;
    for (size_t i = 0; i < G_N_ELEMENTS(names); i++) {
        g_autofree char *path = ssh_user_file(names[i]);

        if (g_file_test(path, G_FILE_TEST_EXISTS) && offer_file(attempt, path))
            return true;
    }
    return false;
}

bool ssh_authenticate(LIBSSH2_SESSION *session, const struct ssh_target *target, struct error *err)
{
    __attribute__((cleanup(attempt_done))) struct attempt attempt = {
        .session = session,
        .user = target->user,
        .offered = g_string_new(NULL),
    };

    if (target->key        ? offer_text(&attempt, target->key)
        : target->key_file ? offer_file(&attempt, target->key_file)
                           : offer_usual_keys(&attempt))
        return true;
    if (attempt.offered->len)
        return error_set(err, ERR_CREDENTIALS,
                         "the login was refused; check the user's name, and that its "
                         "authorized_keys has a key that was offered (%s)%s%s",
                         attempt.offered->str, attempt.passed.kind ? "; one was passed over: " : "",
                         attempt.passed.text);
    return error_set(err, ERR_CREDENTIALS, "%s",
                     attempt.passed.kind ? attempt.passed.text
                                         : "there is no key to log in with; set key_file, or add "
                                           "one to ssh-agent with `ssh-add`");
}

bool ssh_auth_check_agent(LIBSSH2_SESSION *session, const char *path, const char *public_key,
                          struct error *err)
{
    __attribute__((cleanup(attempt_done))) struct attempt attempt = { .session = session };

    return agent_find(&attempt, path, public_key, err) != NULL;
}
