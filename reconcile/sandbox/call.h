/*
 * call.h - one call of the sandbox API. Nothing here shows whether it came over HTTP, over the
 * agent's own wire, or from the manager itself.
 *
 * A call lives until it is answered, exactly once. If its caller goes, it lives on until then, and
 * what is said to it is dropped.
 */
#pragma once

#include "base/json.h"

/* On the agent's wire, this comes before a method's name. */
#define SANDBOX_METHOD_PREFIX "sandbox_"

/* From the least privileged. */
enum role {
    ROLE_NONE,     /* no credentials */
    ROLE_STRANGER, /* credentials that the table of roles does not have */
    ROLE_OBSERVER,
    ROLE_TEMPLATE_MANAGER,
    ROLE_CONTROLLER,
    ROLE_OPERATOR,
    ROLE_LIFECYCLE, /* the manager's own loop, which no peer can be */
};

/* gRPC's, by name. */
enum status {
    STATUS_OK,
    STATUS_INVALID_ARGUMENT,
    STATUS_DEADLINE_EXCEEDED,
    STATUS_NOT_FOUND,
    STATUS_ALREADY_EXISTS,
    STATUS_PERMISSION_DENIED,
    STATUS_RESOURCE_EXHAUSTED,
    STATUS_FAILED_PRECONDITION,
    STATUS_ABORTED,
    STATUS_UNIMPLEMENTED,
    STATUS_INTERNAL,
    STATUS_UNAVAILABLE,
    STATUS_UNAUTHENTICATED,
};

struct call;

/* What a front does for its calls. All but `answer` are optional. */
struct call_ops {
    /* Takes the body, which is the result or {"error": {"status", "message", "metadata"}}. */
    void (*answer)(struct call *call, enum status status, json_object *body);
    /* Stream 1 or 2. It always takes the bytes, so a producer stops while it is congested. */
    void (*write)(struct call *call, int stream, const void *data, size_t length);
    bool (*congested)(const struct call *call);
    /* So much of the input has been used, and the caller may send as much again. */
    void (*consumed)(struct call *call, size_t length);
};

/* What a method wants to hear from a front. Each is optional. */
struct call_watcher {
    void (*gone)(void *arg);
    void (*drained)(void *arg);
    /* A length of 0 is the end. */
    void (*input)(void *arg, const void *data, size_t length);
};

struct call {
    const struct call_ops *ops;
    enum role role;
    json_object *params; /* may be NULL; the front's, until the answer */
    bool has_input;
    const struct call_watcher *watcher;
    void *watcher_arg;
};

/* Both end the call, and take the JSON, which may be NULL. */
void call_reply(struct call *call, json_object *result);
void call_refuse(struct call *call, enum status status, json_object *metadata, const char *format,
                 ...) G_GNUC_PRINTF(4, 5);
/* Refuses with the status that fits the error's kind. */
void call_fail(struct call *call, const struct error *err);

/* As in struct call_ops, for a front that may lack them. */
void call_write(struct call *call, int stream, const void *data, size_t length);
bool call_congested(const struct call *call);
/* For fronts: these tell the method, if it listens. */
void call_gone(struct call *call);
void call_drained(struct call *call);
void call_input(struct call *call, const void *data, size_t length);

/* Whether a body is a result. If not, its message, with the kind that fits its status. */
bool answer_check(const json_object *body, struct error *err);

const char *status_name(enum status status);
const char *role_name(enum role role);
/* ROLE_NONE unless it is one that a peer can have. */
enum role role_from_name(const char *name);
