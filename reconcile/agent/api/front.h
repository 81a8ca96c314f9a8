/*
 * front.h - the two ways in to the sandbox API: the agent's wire, and HTTP on a Unix socket.
 */
#pragma once

#include "reconcile/sandbox/call.h"
#include "transports/control/rpc_server.h"

/* What stands behind a front. */
struct service {
    /* As manager_call(). A method that wants input listens for it before this returns. */
    void (*call)(void *self, const char *method, struct call *call);
    /* Of the peer of a connected socket. */
    enum role (*role)(void *self, int fd);
    void *self;
};

/* The wire admits only operators. The params are lent. */
void wire_front_call(const struct service *service, struct rpc_request *request, const char *method,
                     json_object *params);

/* Takes a listening socket, and borrows the service. */
struct http_front *http_front_new(struct loop *loop, int fd, const struct service *service);
/* Every open call's caller is gone. */
void http_front_free(struct http_front *front);
