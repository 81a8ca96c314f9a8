/*
 * ssh_target.h - copies and names of a struct ssh_target. The caller frees what is returned.
 */
#pragma once

#include "transports/control/world.h"

/* Jump hosts included. A missing user, port or alias becomes the one that ssh would use. */
struct ssh_target *ssh_target_copy(const struct ssh_target *target);
void ssh_target_free(struct ssh_target *target);

/* Equal for targets that may share a connection. */
char *ssh_target_id(const struct ssh_target *target);
/* For messages, of a copy: user@host[:port]. */
char *ssh_target_label(const struct ssh_target *target);

/* A host's name in known_hosts: "host", or "[host]:port". */
char *ssh_known_name(const char *host, int64_t port);
/* A file in the user's ~/.ssh. */
char *ssh_user_file(const char *name);
