/*
 * roles.h - who a socket's peer is to the sandbox API. docs/sandbox-api.md has the file's format.
 *
 * The file is read each time it matters, so a change needs no restart. One that cannot be read
 * gives nobody anything.
 */
#pragma once

#include <sys/types.h>

#include "reconcile/sandbox/call.h"

struct peer {
    uid_t uid;
    GArray *groups; /* of gid_t, its own among them */
};

/* Root and the login are operators. For others a user's line decides, or else the best group's. */
enum role roles_grant(const char *path, uid_t login, const struct peer *peer);
/* The same, of the peer of a connected socket. */
enum role roles_grant_socket(const char *path, uid_t login, int fd);
/* The further socket that the file names, which the caller frees, or NULL. Faults are logged. */
char *roles_socket(const char *path);
