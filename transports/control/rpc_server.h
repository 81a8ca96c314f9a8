/*
 * rpc_server.h - the agent's side of a call.
 *
 * A request lives until it is answered or its caller goes. Whoever keeps one past the dispatch
 * function watches it, to learn of the latter. Nothing here shows how the call arrived.
 */
#pragma once

#include <sys/types.h>

#include "base/json.h"
#include "base/loop.h"

struct rpc_request;

/* The params are lent, and may be NULL. Returning false answers the request with err. */
typedef bool (*rpc_dispatch)(void *service, struct rpc_request *request, const char *method,
                             json_object *params, struct error *err);

/* Listens in the directory, in place of any socket there, for the owner and root. NULL and err. */
struct rpc_server *rpc_server_new(struct loop *loop, const char *directory, uid_t owner,
                                  rpc_dispatch dispatch, void *service, struct error *err);
/* Serves one connected socket, which it takes, and listens nowhere. */
struct rpc_server *rpc_server_new_on(struct loop *loop, int fd, rpc_dispatch dispatch,
                                     void *service);
/* Calls back after a connection has ended, and its requests with it. */
void rpc_server_on_hangup(struct rpc_server *server,
                          void (*hung_up)(void *service, const void *caller));
/* Every open request's caller is gone. */
void rpc_server_free(struct rpc_server *server);
DEFINE_AUTO(rpc_server)

struct rpc_watcher {
    /* The request no longer exists. */
    void (*gone)(void *arg);
    /* Optional: the request is no longer congested. */
    void (*drained)(void *arg);
    /* Optional: the caller's input, of which a length of 0 is the end. */
    void (*input)(void *arg, const void *data, size_t length);
};

void rpc_request_watch(struct rpc_request *request, const struct rpc_watcher *watcher, void *arg);

/* Both end the request. The result is taken, and NULL is an empty object. */
void rpc_request_reply(struct rpc_request *request, json_object *result);
void rpc_request_fail(struct rpc_request *request, const struct error *err);

/* Stream 1 or 2. It always takes the bytes, so a producer stops while the request is congested. */
void rpc_request_write(struct rpc_request *request, int stream, const void *data, size_t length);
bool rpc_request_congested(const struct rpc_request *request);

/* Stands for its connection, until that hangs up. */
const void *rpc_request_caller(const struct rpc_request *request);
/* Whether its connection has declared itself gpuprov's, which cannot be taken back. */
bool rpc_request_is_forwarded(const struct rpc_request *request);

/*
 * Takes a stream socket as the request's input and output. With `alone`, the request is answered
 * once the stream has ended both ways, and is no longer the caller's.
 */
void rpc_request_splice(struct rpc_request *request, int fd, bool alone);

bool rpc_request_has_input(const struct rpc_request *request);
/* Says that so much of the input has been used, and lets the caller send as much again. */
void rpc_request_consumed(struct rpc_request *request, size_t length);
