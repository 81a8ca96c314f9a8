/*
 * rpc.h - calls to an agent, any number at once, over one stream.
 *
 * 1. A call is sent at once, without waiting for the agent's greeting.
 * 2. Output is read no faster than on_output returns, and input no faster than the call takes it.
 * 3. A call that runs out of time is cancelled at the agent, and the others go on.
 */
#pragma once

#include "transports/control/world.h"

/* Takes a connected stream socket. */
struct rpc_client *rpc_client_new(struct loop *loop, int fd);
/* Pending calls fail with ERR_CANCELLED. Not from inside an on_output. */
void rpc_client_free(struct rpc_client *client);
DEFINE_AUTO(rpc_client)

/*
 * Gives the result as a json_object, or the agent's error with its kind; ERR_TRANSIENT if the
 * stream ends or time runs out. A timeout_ms of 0 is no bound, and `install` is not looked at.
 */
struct future *rpc_client_call(struct rpc_client *client, const struct agent_call *asked);
/* Ends the call that gave this future, here and at the agent, unless it has ended. */
void rpc_client_cancel(struct rpc_client *client, const struct future *answer);
/* False once the stream is known to have ended. */
bool rpc_client_alive(const struct rpc_client *client);

/* A non-blocking socket to the agent of a directory on this machine, or -1; ERR_GONE if none. */
int rpc_connect(const char *directory, struct error *err);
/* The same, for gpuprov: its sandbox calls are a controller's at most, for as long as it lasts. */
int rpc_connect_forwarded(const char *directory, struct error *err);
