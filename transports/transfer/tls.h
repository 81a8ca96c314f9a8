/*
 * tls.h - TLS 1.3 on a cable's socket, with the peer's key as the only credential.
 */
#pragma once

#include "transports/transfer/cable.h"

struct tls_context *tls_context_new(struct error *err);
void tls_context_free(struct tls_context *context);

struct tls *tls_new(struct tls_context *context, struct cable *cable);
void tls_free(struct tls *tls);
/* True once it is done, and cable->peer is then proven. A failure breaks the cable. */
bool tls_handshake(struct tls *tls);

/* Both return the bytes moved, which is 0 when they must wait or the cable has broken. Until the
 * cable is open, a read takes one record and no more from the socket, since plain text may follow.
 */
size_t tls_read(struct tls *tls, const struct iovec *parts, size_t count);
size_t tls_seal(struct tls *tls, const struct iovec *parts, size_t count);
/* Sends what has been sealed. True once none is left. */
bool tls_drain(struct tls *tls);
