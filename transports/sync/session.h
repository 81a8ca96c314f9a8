/*
 * session.h - one end of one push: its messages, and the deadline on its peer.
 *
 * Only its own thread uses a session. A call that fails has set the session's `err`.
 */
#pragma once

#include "transports/sync/monitor.h"
#include "transports/sync/sync.h"
#include "transports/sync/wire.h"

#define SESSION_TICK_MS 100

struct message {
    enum message_type type;
    const uint8_t *body; /* aligned, and followed by a zero byte */
    size_t size;
    struct gpt_event *event;
};

void message_free(struct message *message);
DEFINE_AUTO(message)

struct sync_session {
    struct sync_service *service;
    struct gpt_engine *engine;
    struct gpt_peer *peer;
    const struct sync_hooks *hooks;
    uint64_t id;
    struct error *err;
    /* Called in every wait and check. Ends the session by setting `err` and returning false. */
    bool (*tick)(void *data);
    void *data;

    /* The service's, under its lock. */
    GQueue inbox;
    size_t inbox_bytes;
    pthread_cond_t arrived;
    int64_t heard_us;
    struct error broken;
};

/* For a push. */
struct sync_session *sync_session_new(struct sync_service *service, struct gpt_peer *peer,
                                      struct error *err);
void sync_session_free(struct sync_session *session);

bool session_connect(struct sync_session *session);
/* Whether to go on: not cancelled, and the peer has neither given up nor fallen silent. */
bool session_check(struct sync_session *session);
/* The body is in two parts. */
bool session_send(struct sync_session *session, enum message_type type, const void *head,
                  size_t head_size, const void *rest, size_t rest_size);
/* From another thread, which gives up once `stop` is set. Failing breaks the session. */
bool session_send_aside(struct sync_session *session, const atomic_bool *stop,
                        enum message_type type, const void *head, size_t head_size,
                        const void *rest, size_t rest_size);
/* Waits for the next message. What arrived before the peer was lost is still given. */
struct message *session_take(struct sync_session *session);
/* NULL if none has arrived, which is no failure. */
struct message *session_poll(struct sync_session *session);
/* Tells the peer of `err`, if it can still hear. */
void session_abort(struct sync_session *session);
/* These set `err` and return false. */
bool session_malformed(struct sync_session *session, const char *what);
bool session_engine_failed(struct sync_session *session);
/* How many of a lone session's `frames` this one may hold, given how many sessions there are. */
unsigned session_share(struct sync_session *session, unsigned frames);

char *error_encode(const struct error *err);
void error_decode(const char *text, struct gpt_peer *peer, struct error *err);
