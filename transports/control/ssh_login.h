/*
 * ssh_login.h - from a host's name to a session that is logged in, without holding up the loop.
 */
#pragma once

/* libssh2 1.11.1 renames the call that sets callbacks, and older ones lack the new name. */
#define LIBSSH2_DISABLE_DEPRECATION
#include <libssh2.h>

#include "transports/control/world.h"

#define SSH_CONNECT_TIMEOUT_MS SECONDS(10)

/*
 * Borrows the target. It takes fd, a non-blocking socket that leads to the host, or connects by
 * itself if that is -1. `done` is called from the loop.
 */
struct ssh_login *ssh_login_start(struct world *world, const struct ssh_target *target, int fd,
                                  void (*done)(void *arg), void *arg);
/*
 * After `done`: hands over the session and its socket, or NULL. The caller replaces the session's
 * callbacks. ERR_THROTTLED is a server that hung up without a greeting, as a busy sshd does.
 */
LIBSSH2_SESSION *ssh_login_take(struct ssh_login *login, int *fd, struct error *err);
/* Stops a login that is under way. */
void ssh_login_free(struct ssh_login *login);

/* Whether ssh-agent holds the key of a file that has a passphrase. Blocks while it is asked. */
bool ssh_login_check_agent(const char *path, const char *public_key, struct error *err);
