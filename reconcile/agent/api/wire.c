/*
 * wire.c - a request on the agent's wire, as a call. A refusal travels as a result.
 */
#include "reconcile/agent/api/front.h"

struct wire_call {
    struct call call;
    struct rpc_request *request; /* NULL once its caller has gone */
};

static void wire_answer(struct call *call, enum status status, json_object *body)
{
    g_autofree struct wire_call *wire = (struct wire_call *)call;

    if (wire->request)
        rpc_request_reply(wire->request, body);
    else
        json_object_put(body);
    json_object_put(call->params);
}

static void wire_write(struct call *call, int stream, const void *data, size_t length)
{
    struct rpc_request *request = ((struct wire_call *)call)->request;

    if (request)
        rpc_request_write(request, stream, data, length);
}

static bool wire_is_congested(const struct call *call)
{
    const struct rpc_request *request = ((const struct wire_call *)call)->request;

    return request && rpc_request_congested(request);
}

static void wire_consumed(struct call *call, size_t length)
{
    struct rpc_request *request = ((struct wire_call *)call)->request;

    if (request)
        rpc_request_consumed(request, length);
}

static void wire_gone(void *arg)
{
    struct wire_call *wire = arg;

    wire->request = NULL;
    call_gone(&wire->call);
}

static void wire_drained(void *call)
{
    call_drained(call);
}

static void wire_input(void *call, const void *data, size_t length)
{
    call_input(call, data, length);
}

void wire_front_call(const struct service *service, struct rpc_request *request, const char *method,
                     json_object *params)
{
    static const struct call_ops ops = { wire_answer, wire_write, wire_is_congested,
                                         wire_consumed };
    struct wire_call *wire = g_new(struct wire_call, 1);
    enum role role = rpc_request_is_forwarded(request) ? ROLE_CONTROLLER : ROLE_OPERATOR;

    *wire = (struct wire_call){
        { &ops, role, json_object_get(params), rpc_request_has_input(request) },
        request,
    };
    rpc_request_watch(request, &(struct rpc_watcher){ wire_gone, wire_drained, wire_input }, wire);
    service->call(service->self, method, &wire->call);
}
