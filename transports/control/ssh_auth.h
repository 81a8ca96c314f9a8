/*
 * ssh_auth.h - which keys a login offers. These calls block. Failures are ERR_CREDENTIALS.
 */
#pragma once

#include <libssh2.h>

#include "transports/control/world.h"

bool ssh_authenticate(LIBSSH2_SESSION *session, const struct ssh_target *target, struct error *err);
/* Whether ssh-agent holds the key of a file that has a passphrase. */
bool ssh_auth_check_agent(LIBSSH2_SESSION *session, const char *path, const char *public_key,
                          struct error *err);
