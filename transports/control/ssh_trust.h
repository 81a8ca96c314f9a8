/*
 * ssh_trust.h - whether a host's key is the one to expect. Refusals are ERR_CREDENTIALS.
 *
 * A pinned key alone decides. Until there is one, the user's known_hosts does, if the target asks
 * for that and the file knows the host. Otherwise the first key is taken.
 */
#pragma once

#include <libssh2.h>

#include "transports/control/world.h"

/*
 * Tells the session which kinds of key to ask for, so it comes before the handshake. It borrows
 * its arguments, and `pinned` may be NULL.
 */
struct ssh_trust *ssh_trust_new(LIBSSH2_SESSION *session, const struct ssh_target *target,
                                const char *pinned);
void ssh_trust_free(struct ssh_trust *trust);
DEFINE_AUTO(ssh_trust)

bool ssh_trust_check(const struct ssh_trust *trust, const char *key, struct error *err);
/* Pins the key, unless its alias has another by now. */
bool ssh_trust_pin(const struct host_keys *pins, const struct ssh_target *target, const char *key,
                   struct error *err);
