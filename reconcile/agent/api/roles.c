#include "reconcile/agent/api/roles.h"

#include <sys/socket.h>

#include "base/log.h"

#define ID_MAX (UINT32_MAX - 1)
#define USERS "users"
#define GROUPS "groups"

/* A static program cannot ask NSS, so a name must be in the machine's own files. Or else -1. */
static int64_t id_read(const char *section, const char *name)
{
    g_autofree char *text = NULL;
    g_auto(GStrv) lines = NULL;
    guint64 number;

    if (g_ascii_string_to_unsigned(name, 10, 0, ID_MAX, &number, NULL))
        return (int64_t)number;
    if (!g_file_get_contents(str_equal(section, USERS) ? "/etc/passwd" : "/etc/group", &text, NULL,
                             NULL))
        return -1;
    lines = g_strsplit(text, "\n", -1);
    for (char **line = lines; *line; line++) {
        g_auto(GStrv) fields = g_strsplit(*line, ":", 4); /* both begin NAME:PASSWORD:ID: */

        if (g_strv_length(fields) == 4 && str_equal(fields[0], name) &&
            g_ascii_string_to_unsigned(fields[2], 10, 0, ID_MAX, &number, NULL))
            return (int64_t)number;
    }
    return -1;
}

static enum role line_role(GKeyFile *table, const char *section, const char *key)
{
    g_autofree char *name = g_key_file_get_value(table, section, key, NULL);
    enum role role = role_from_name(g_strstrip(name));

    return role ? role : ROLE_STRANGER;
}

/* The best role of the lines that name any of the ids, or ROLE_NONE. */
static enum role section_grant(GKeyFile *table, const char *section, const unsigned *ids,
                               size_t count)
{
    g_auto(GStrv) keys = g_key_file_get_keys(table, section, NULL, NULL);
    enum role best = ROLE_NONE;

    for (char **key = keys; key && *key; key++) {
        int64_t id = id_read(section, *key);
        enum role role = line_role(table, section, *key);

        for (size_t i = 0; i < count; i++)
            if (ids[i] == id)
                best = MAX(best, role);
    }
    return best;
}

enum role roles_grant(const char *path, uid_t login, const struct peer *peer)
{
    g_autoptr(GKeyFile) table = NULL;
    enum role role;

    if (peer->uid == 0 || peer->uid == login)
        return ROLE_OPERATOR;
    table = g_key_file_new();
    if (!g_key_file_load_from_file(table, path, G_KEY_FILE_NONE, NULL))
        return ROLE_STRANGER;
    role = section_grant(table, USERS, &peer->uid, 1);
    if (!role)
        role = section_grant(table, GROUPS, (const gid_t *)peer->groups->data, peer->groups->len);
    return role ? role : ROLE_STRANGER;
}

static GArray *peer_groups(int fd, gid_t own)
{
    GArray *groups = g_array_new(false, false, sizeof own);
    socklen_t size = 0;

    /* The first asks only how many there are. */
    getsockopt(fd, SOL_SOCKET, SO_PEERGROUPS, &own, &size);
    g_array_set_size(groups, size / sizeof own);
    if (size && getsockopt(fd, SOL_SOCKET, SO_PEERGROUPS, groups->data, &size) != 0)
        g_array_set_size(groups, 0);
    return g_array_append_val(groups, own);
}

enum role roles_grant_socket(const char *path, uid_t login, int fd)
{
    g_autoptr(GArray) groups = NULL;
    struct ucred peer;

    if (getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){ sizeof peer }) != 0 ||
        peer.uid == (uid_t)-1)
        return ROLE_NONE;
    groups = peer_groups(fd, peer.gid);
    return roles_grant(path, login, &(struct peer){ peer.uid, groups });
}

static void section_check(GKeyFile *table, const char *section, const char *path)
{
    g_auto(GStrv) keys = g_key_file_get_keys(table, section, NULL, NULL);

    for (char **key = keys; key && *key; key++) {
        if (id_read(section, *key) < 0)
            log_warning("%s: [%s] %s is not in /etc; give its number", path, section, *key);
        if (line_role(table, section, *key) == ROLE_STRANGER)
            log_warning("%s: [%s] %s must be operator, controller, template_manager or observer",
                        path, section, *key);
    }
}

char *roles_socket(const char *path)
{
    g_autoptr(GKeyFile) table = g_key_file_new();
    g_autoptr(GError) failure = NULL;
    g_autofree char *socket = NULL;

    if (!g_key_file_load_from_file(table, path, G_KEY_FILE_NONE, &failure)) {
        if (!g_error_matches(failure, G_FILE_ERROR, G_FILE_ERROR_NOENT))
            log_warning("%s gives nobody a role: %s", path, failure->message);
        return NULL;
    }
    section_check(table, USERS, path);
    section_check(table, GROUPS, path);
    socket = g_key_file_get_value(table, "socket", "path", NULL);
    if (!socket || g_path_is_absolute(g_strstrip(socket)))
        return g_steal_pointer(&socket);
    log_warning("%s: the socket's path must be absolute", path);
    return NULL;
}
