/*
 * methods.c - the calls, and who may make each.
 */
#include "reconcile/sandbox/inside_calls.h"
#include "reconcile/sandbox/state.h"

#define ROLE(name) (1U << ROLE_##name)
#define USERS (ROLE(OPERATOR) | ROLE(CONTROLLER))
#define READERS (USERS | ROLE(OBSERVER))
#define CLEANERS (USERS | ROLE(TEMPLATE_MANAGER) | ROLE(LIFECYCLE))

enum manner {
    CHANGES, /* refused once shutdown has begun */
    READS,   /* sees no proposal that might yet be rolled back */
    ATTENDS, /* to what is running already, so it goes on during shutdown */
};

static const struct method {
    const char *name;
    manager_method *run;
    unsigned roles;
    enum manner manner;
} methods[] = {
    { "create", method_create, USERS, CHANGES },
    { "start", method_start, USERS, CHANGES },
    { "stop", method_stop, CLEANERS, CHANGES },
    { "delete", method_delete, CLEANERS, CHANGES },
    { "set_policy", method_set_policy, USERS, CHANGES },
    { "get", method_get, READERS, READS },
    { "list", method_list, READERS, READS },
    { "node", method_node, READERS, READS },
    { "outbox", method_outbox, READERS, READS },
    { "acknowledge", method_acknowledge, USERS, CHANGES },
    { "template_put", method_template_put, USERS, CHANGES },
    { "template_list", method_template_list, READERS, READS },
    { "template_delete", method_template_delete, USERS, CHANGES },
    { "exec", inside_exec, USERS, CHANGES },
    { "input", inside_input, USERS, ATTENDS },
    { "signal", inside_signal, USERS, ATTENDS },
    { "resize", inside_resize, USERS, ATTENDS },
    { "run", inside_run, USERS, CHANGES },
    { "read", inside_read, USERS, ATTENDS },
    { "write", inside_write, USERS, CHANGES },
    { "pack", inside_pack, USERS, ATTENDS },
    { "unpack", inside_unpack, USERS, CHANGES },
    { "processes", inside_processes, READERS, ATTENDS },
    { "logs", inside_logs, READERS, ATTENDS },
    { 0 },
};

static const struct method *method_find(const char *name)
{
    for (const struct method *method = methods; method->name; method++)
        if (str_equal(method->name, name))
            return method;
    return NULL;
}

/* The roles are not a ladder: each has calls that the others lack, except the operator's. */
static bool role_includes(enum role own, enum role asked)
{
    return own == asked || own == ROLE_OPERATOR ||
           (own == ROLE_CONTROLLER && asked != ROLE_OPERATOR);
}

static bool role_lower(struct call *call)
{
    json_object *given = json_get(call->params, "role");
    enum role asked = role_from_name(json_get_string(call->params, "role"));

    if (!given)
        return true;
    if (!asked)
        return call_deny(call, STATUS_INVALID_ARGUMENT,
                         "role: %.80s is not operator, controller, template_manager or observer",
                         json_text(given));
    if (!role_includes(call->role, asked))
        return call_deny(call, STATUS_PERMISSION_DENIED, "the role %s cannot be raised to %s",
                         role_name(call->role), role_name(asked));
    call->role = asked;
    return true;
}

static bool call_admit(struct manager *manager, const char *name, const struct method *method,
                       struct call *call)
{
    if (call->role == ROLE_NONE)
        return call_deny(call, STATUS_UNAUTHENTICATED, "the caller gave no credentials");
    if (!method)
        return call_deny(call, STATUS_UNIMPLEMENTED, "there is no call named %.80s", name);
    if (!role_lower(call))
        return false;
    if (!(method->roles & 1U << call->role))
        return call_deny(call, STATUS_PERMISSION_DENIED, "the role %s may not call %s",
                         role_name(call->role), name);
    if (call->params && !json_object_is_type(call->params, json_type_object))
        return call_deny(call, STATUS_INVALID_ARGUMENT, "the request must be a JSON object");
    if (manager->draining && method->manner == CHANGES) {
        call_refuse_draining(call);
        return false;
    }
    return true;
}

struct deferred {
    const struct method *method;
    struct call *call;
};

static void deferred_run(struct manager *manager, struct future *future, void *arg)
{
    g_autofree struct deferred *deferred = arg;

    manager_call(manager, deferred->method->name, deferred->call);
}

/* An evicted visitor may call from inside a step, where nothing can be proposed or committed. */
static void call_defer(struct manager *manager, const struct method *method, struct call *call)
{
    struct deferred deferred = { method, call };
    struct future *now = future_new(manager->loop);

    future_resolve(future_ref(now), NULL, NULL);
    manager_then(manager, now, deferred_run, g_memdup2(&deferred, sizeof deferred));
}

void manager_call(struct manager *manager, const char *method, struct call *call)
{
    const struct method *known = method_find(method);
    struct error ignored = { 0 };

    if (!call_admit(manager, method, known, call))
        return;
    if (manager->evicting && !manager->draining) {
        call_defer(manager, known, call);
        return;
    }
    if (known->manner == READS && !manager->draining)
        manager_settle(manager, &ignored);
    known->run(manager, call);
}
