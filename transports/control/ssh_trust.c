#include "transports/control/ssh_trust.h"

#include <string.h>

#include "base/file.h"
#include "transports/control/ssh_key.h"
#include "transports/control/ssh_target.h"

#define KNOWN_HOSTS_BYTES_MAX MIB(64)

struct ssh_trust {
    const struct ssh_target *target;
    const char *pinned;
    char *name; /* in known_hosts */
    char *path;
    LIBSSH2_KNOWNHOSTS *known;
    GString *revoked; /* lines that libssh2 does not understand */
};

/* In order of preference. */
static const struct key_type {
    const char *name;
    const char *methods;
    int known_as;
} key_types[] = {
    { "ssh-ed25519", "ssh-ed25519", LIBSSH2_KNOWNHOST_KEY_ED25519 },
    { "ecdsa-sha2-nistp256", "ecdsa-sha2-nistp256", LIBSSH2_KNOWNHOST_KEY_ECDSA_256 },
    { "ecdsa-sha2-nistp384", "ecdsa-sha2-nistp384", LIBSSH2_KNOWNHOST_KEY_ECDSA_384 },
    { "ecdsa-sha2-nistp521", "ecdsa-sha2-nistp521", LIBSSH2_KNOWNHOST_KEY_ECDSA_521 },
    { "ssh-rsa", "rsa-sha2-512,rsa-sha2-256", LIBSSH2_KNOWNHOST_KEY_SSHRSA },
    { 0 },
};

/* Line by line, since libssh2 would give up on the file at the first line that it cannot read. */
static void trust_read_known_hosts(struct ssh_trust *trust)
{
    g_autoptr(GString) text = g_string_new(NULL);
    char *rest;

    file_read(trust->path, KNOWN_HOSTS_BYTES_MAX, text, &(struct error){ 0 });
    for (char *line = strtok_r(text->str, "\r\n", &rest); line;
         line = strtok_r(NULL, "\r\n", &rest)) {
        if (g_str_has_prefix(g_strchug(line), "@revoked"))
            g_string_append_printf(trust->revoked, "%s\n", line);
        else if (*line != '@')
            libssh2_knownhost_readline(trust->known, line, strlen(line),
                                       LIBSSH2_KNOWNHOST_FILE_OPENSSH);
    }
}

/* A known_as of 0 looks at keys of every type. */
static int trust_look_up(const struct ssh_trust *trust, const char *base64, int known_as,
                         struct libssh2_knownhost **entry)
{
    return libssh2_knownhost_check(
        trust->known, trust->name, base64, strlen(base64),
        LIBSSH2_KNOWNHOST_TYPE_PLAIN | LIBSSH2_KNOWNHOST_KEYENC_BASE64 | known_as, entry);
}

static bool trust_expects(const struct ssh_trust *trust, const struct key_type *type)
{
    if (trust->pinned)
        return g_str_has_prefix(trust->pinned, type->name);
    return trust_look_up(trust, "", type->known_as, NULL) == LIBSSH2_KNOWNHOST_CHECK_MISMATCH;
}

static void trust_add_methods(const struct ssh_trust *trust, bool expected, GString *methods)
{
    for (const struct key_type *type = key_types; type->name; type++)
        if (trust_expects(trust, type) == expected &&
            ssh_key_usable(type->name, &(struct error){ 0 }))
            g_string_append_printf(methods, "%s%s", methods->len ? "," : "", type->methods);
}

struct ssh_trust *ssh_trust_new(LIBSSH2_SESSION *session, const struct ssh_target *target,
                                const char *pinned)
{
    struct ssh_trust *trust = g_new(struct ssh_trust, 1);
    g_autoptr(GString) methods = g_string_new(NULL);

    *trust = (struct ssh_trust){
        .target = target,
        .pinned = pinned,
        .name = ssh_known_name(target->host, target->port),
        .path = ssh_user_file("known_hosts"),
        .known = libssh2_knownhost_init(session),
        .revoked = g_string_new(NULL),
    };
    if (!pinned && target->check_user_hosts)
        trust_read_known_hosts(trust);
    /* The other types follow, so that a host which lost its key can be told from a mismatch. */
    trust_add_methods(trust, true, methods);
    trust_add_methods(trust, false, methods);
    libssh2_session_method_pref(session, LIBSSH2_METHOD_HOSTKEY, methods->str);
    return trust;
}

void ssh_trust_free(struct ssh_trust *trust)
{
    if (!trust)
        return;
    libssh2_knownhost_free(trust->known);
    g_string_free(trust->revoked, true);
    g_free(trust->name);
    g_free(trust->path);
    g_free(trust);
}

static bool pin_check(const char *alias, const char *pinned, const char *key, struct error *err)
{
    g_autofree char *before = ssh_key_fingerprint(pinned);
    g_autofree char *now = ssh_key_fingerprint(key);
    /* A shell would take "[host]:port" for a pattern. */
    g_autofree char *word = strpbrk(alias, "[ ") ? g_shell_quote(alias) : g_strdup(alias);

    return str_equal(before, now) ||
           error_set(err, ERR_CREDENTIALS,
                     "the host's key has changed from the pinned %s to %s, so this may be another "
                     "machine; if the change is expected, run `gpuprov apply --forget-host-key %s`",
                     before, now, word);
}

static bool trust_refuse_unknown(const struct ssh_trust *trust, const char *known_base64,
                                 const char *fingerprint, struct error *err)
{
    g_autofree char *line = g_strconcat("any ", known_base64, NULL);
    g_autofree char *known = ssh_key_fingerprint(line);

    return error_set(err, ERR_CREDENTIALS,
                     "the host's key is %s, but %s has %s, so this may be another machine; if the "
                     "key is right, run `ssh-keygen -R '%s'`",
                     fingerprint, trust->path, known, trust->name);
}

bool ssh_trust_check(const struct ssh_trust *trust, const char *key, struct error *err)
{
    g_autofree char *fingerprint = ssh_key_fingerprint(key);
    const char *base64 = strchr(key, ' ') + 1;
    struct libssh2_knownhost *entry;

    if (trust->pinned)
        return pin_check(trust->target->alias, trust->pinned, key, err);
    if (strstr(trust->revoked->str, base64))
        return error_set(err, ERR_CREDENTIALS, "the host's key, %s, is revoked in %s", fingerprint,
                         trust->path);
    return trust_look_up(trust, base64, 0, &entry) != LIBSSH2_KNOWNHOST_CHECK_MISMATCH ||
           trust_refuse_unknown(trust, entry->key, fingerprint, err);
}

bool ssh_trust_pin(const struct host_keys *pins, const struct ssh_target *target, const char *key,
                   struct error *err)
{
    const char *pinned = pins->get(pins->self, target->alias);

    if (pinned)
        return pin_check(target->alias, pinned, key, err);
    pins->pin(pins->self, target->alias, key);
    return true;
}
