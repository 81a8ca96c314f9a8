#include "reconcile/sandbox/call.h"

static const struct {
    const char *name;
    enum error_kind kind;
} statuses[] = {
    [STATUS_OK] = { "OK", ERR_NONE },
    [STATUS_INVALID_ARGUMENT] = { "INVALID_ARGUMENT", ERR_INVALID },
    [STATUS_DEADLINE_EXCEEDED] = { "DEADLINE_EXCEEDED", ERR_FAILED },
    [STATUS_NOT_FOUND] = { "NOT_FOUND", ERR_GONE },
    [STATUS_ALREADY_EXISTS] = { "ALREADY_EXISTS", ERR_EXISTS },
    [STATUS_PERMISSION_DENIED] = { "PERMISSION_DENIED", ERR_CREDENTIALS },
    [STATUS_RESOURCE_EXHAUSTED] = { "RESOURCE_EXHAUSTED", ERR_CAPACITY },
    [STATUS_FAILED_PRECONDITION] = { "FAILED_PRECONDITION", ERR_UNAVAILABLE },
    [STATUS_ABORTED] = { "ABORTED", ERR_BUSY },
    [STATUS_UNIMPLEMENTED] = { "UNIMPLEMENTED", ERR_INVALID },
    [STATUS_INTERNAL] = { "INTERNAL", ERR_FAILED },
    [STATUS_UNAVAILABLE] = { "UNAVAILABLE", ERR_TRANSIENT },
    [STATUS_UNAUTHENTICATED] = { "UNAUTHENTICATED", ERR_CREDENTIALS },
};

static const enum status kind_statuses[ERR_KIND_COUNT] = {
    [ERR_INVALID] = STATUS_INVALID_ARGUMENT,
    [ERR_CREDENTIALS] = STATUS_PERMISSION_DENIED,
    [ERR_UNREACHABLE] = STATUS_UNAVAILABLE,
    [ERR_TRANSIENT] = STATUS_UNAVAILABLE,
    [ERR_OUTCOME_UNKNOWN] = STATUS_DEADLINE_EXCEEDED,
    [ERR_CAPACITY] = STATUS_RESOURCE_EXHAUSTED,
    [ERR_UNAVAILABLE] = STATUS_FAILED_PRECONDITION,
    [ERR_GONE] = STATUS_NOT_FOUND,
    [ERR_EXISTS] = STATUS_ALREADY_EXISTS,
    [ERR_BUSY] = STATUS_UNAVAILABLE,
    [ERR_CANCELLED] = STATUS_UNAVAILABLE,
};

static const char *const role_names[] = {
    [ROLE_NONE] = "none",
    [ROLE_STRANGER] = "stranger",
    [ROLE_OBSERVER] = "observer",
    [ROLE_TEMPLATE_MANAGER] = "template_manager",
    [ROLE_CONTROLLER] = "controller",
    [ROLE_OPERATOR] = "operator",
    [ROLE_LIFECYCLE] = "lifecycle",
};

/* Digests that values of `env` went into, against which a weak one could be guessed. */
static const struct {
    const char *under; /* the member that holds the object or its list, or NULL for any */
    const char *member;
} telltales[] = {
    { NULL, "template_version" },
    { "templates", "version" },
    { "declared", "fingerprint" },
};

static void telltales_remove(json_object *value, const char *under)
{
    if (json_object_is_type(value, json_type_array)) {
        EACH_JSON(item, value)
            telltales_remove(item, under);
    } else if (json_object_is_type(value, json_type_object)) {
        for (size_t i = 0; i < G_N_ELEMENTS(telltales); i++)
            if (!telltales[i].under || str_equal(telltales[i].under, under))
                json_object_object_del(value, telltales[i].member);
        json_object_object_foreach(value, key, member)
            telltales_remove(member, key);
    }
}

/* Takes the result, and gives a copy, since parts of it are the manager's own. */
static json_object *result_for_observer(json_object *result)
{
    json_object *copy = NULL;

    json_object_deep_copy(result, &copy, NULL);
    json_object_put(result);
    telltales_remove(copy, NULL);
    return copy;
}

void call_reply(struct call *call, json_object *result)
{
    if (result && call->role == ROLE_OBSERVER)
        result = result_for_observer(result);
    call->ops->answer(call, STATUS_OK, result ? result : json_object_new_object());
}

void call_refuse(struct call *call, enum status status, json_object *metadata, const char *format,
                 ...)
{
    json_object *body = json_object_new_object(), *error = json_object_new_object();
    g_autofree char *message = NULL;
    va_list arguments;

    va_start(arguments, format);
    message = g_strdup_vprintf(format, arguments);
    va_end(arguments);
    json_set_string(error, "status", status_name(status));
    json_set_string(error, "message", message);
    json_set(error, "metadata", metadata ? metadata : json_object_new_object());
    json_set(body, "error", error);
    call->ops->answer(call, status, body);
}

void call_fail(struct call *call, const struct error *err)
{
    enum status status = kind_statuses[err->kind];

    call_refuse(call, status ? status : STATUS_INTERNAL, NULL, "%s", err->text);
}

void call_write(struct call *call, int stream, const void *data, size_t length)
{
    if (call->ops->write)
        call->ops->write(call, stream, data, length);
}

bool call_congested(const struct call *call)
{
    return call->ops->congested && call->ops->congested(call);
}

void call_gone(struct call *call)
{
    if (call->watcher && call->watcher->gone)
        call->watcher->gone(call->watcher_arg);
}

void call_drained(struct call *call)
{
    if (call->watcher && call->watcher->drained)
        call->watcher->drained(call->watcher_arg);
}

void call_input(struct call *call, const void *data, size_t length)
{
    if (call->watcher && call->watcher->input)
        call->watcher->input(call->watcher_arg, data, length);
}

bool answer_check(const json_object *body, struct error *err)
{
    const json_object *error = json_get(body, "error");
    const char *name = json_get_string(error, "status");
    const char *message = json_get_string(error, "message");
    enum error_kind kind = ERR_FAILED;

    if (!name)
        return true;
    for (size_t status = STATUS_OK + 1; status < G_N_ELEMENTS(statuses); status++)
        if (str_equal(statuses[status].name, name))
            kind = statuses[status].kind;
    return error_set(err, kind, "%s", message ? message : name);
}

const char *status_name(enum status status)
{
    return statuses[status].name;
}

const char *role_name(enum role role)
{
    return role_names[role];
}

enum role role_from_name(const char *name)
{
    for (enum role role = ROLE_OBSERVER; role <= ROLE_OPERATOR; role++)
        if (str_equal(role_names[role], name))
            return role;
    return ROLE_NONE;
}
