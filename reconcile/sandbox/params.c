/*
 * params.c - the checks that a request passes before anything is looked up or changed.
 */
#include "reconcile/sandbox/state.h"

bool call_deny(struct call *call, enum status status, const char *format, ...)
{
    g_autofree char *message = NULL;
    va_list arguments;

    va_start(arguments, format);
    message = g_strdup_vprintf(format, arguments);
    va_end(arguments);
    call_refuse(call, status, NULL, "%s", message);
    return false;
}

void call_refuse_draining(struct call *call)
{
    call_refuse(call, STATUS_UNAVAILABLE, NULL, "the sandbox manager is shutting down");
}

static int64_t value_size(json_object *value)
{
    switch (json_object_get_type(value)) {
    case json_type_int:
        return json_object_get_int64(value);
    case json_type_array:
        return (int64_t)json_length(value);
    case json_type_string:
        return json_object_get_string_len(value);
    default:
        return (int64_t)strlen(json_text(value));
    }
}

static bool param_check(struct call *call, const struct param *param, json_object *value)
{
    static const char *const units[] = { [json_type_null] = " bytes",
                                         [json_type_int] = "",
                                         [json_type_object] = " bytes",
                                         [json_type_array] = " items",
                                         [json_type_string] = " bytes" };

    if (!value)
        return !param->required ||
               call_deny(call, STATUS_INVALID_ARGUMENT, "%s is required", param->name);
    if (param->type != json_type_null && !json_object_is_type(value, param->type))
        return call_deny(call, STATUS_INVALID_ARGUMENT, "%s must be of type %s", param->name,
                         json_type_to_name(param->type));
    if (param->type == json_type_int && value_size(value) < 0)
        return call_deny(call, STATUS_INVALID_ARGUMENT, "%s must not be negative", param->name);
    if (param->most && value_size(value) > param->most)
        return call_deny(call, STATUS_INVALID_ARGUMENT,
                         "%s is over the limit of %" G_GINT64_FORMAT "%s", param->name, param->most,
                         units[param->type]);
    if (param->type == json_type_string &&
        (int64_t)strlen(json_object_get_string(value)) != value_size(value))
        return call_deny(call, STATUS_INVALID_ARGUMENT, "%s holds a NUL", param->name);
    return true;
}

static bool param_known(const struct param *params, const char *name)
{
    for (; params->name; params++)
        if (str_equal(params->name, name))
            return true;
    return false;
}

bool params_check(struct call *call, const json_object *object, const struct param *params)
{
    if (object) {
        json_object_object_foreach(object, name, value) {
            (void)value;
            if (!param_known(params, name) && !(object == call->params && str_equal(name, "role")))
                return call_deny(call, STATUS_INVALID_ARGUMENT, "unknown member %.80s", name);
        }
    }
    for (; params->name; params++)
        if (!param_check(call, params, json_get(object, params->name)))
            return false;
    return true;
}

bool params_check_name(struct call *call, const char *what, const char *name)
{
    size_t length = strspn(name, G_CSET_A_2_Z G_CSET_a_2_z G_CSET_DIGITS "-_");

    return (length && length <= ID_LENGTH_MAX && !name[length]) ||
           call_deny(call, STATUS_INVALID_ARGUMENT, "%s must be 1 to %d letters, digits, - and _",
                     what, ID_LENGTH_MAX);
}

bool params_runtime(struct call *call, int64_t *choice)
{
    const char *name = json_get_string(call->params, "runtime");

    for (*choice = 0; *choice < RUNTIME_COUNT; ++*choice)
        if (!name || str_equal(name, runtime_names[*choice]))
            return true;
    return call_deny(call, STATUS_INVALID_ARGUMENT,
                     "runtime: %.80s is not native, crun, runc or runsc", name);
}

json_object *params_settings(struct call *call, const char *what, json_object *given)
{
    struct error err = { 0 };
    struct sandbox_settings *settings;
    json_object *canonical;

    if (!given || !json_object_object_length(given))
        return json_object_new_object();
    settings = settings_read(given, &err);
    if (!settings) {
        call_deny(call, STATUS_INVALID_ARGUMENT, "%s: %s", what, err.text);
        return NULL;
    }
    canonical = settings_to_json(settings);
    spec_object_free(settings);
    return canonical;
}

struct sandbox *params_sandbox(struct manager *manager, struct call *call)
{
    const char *id = json_get_string(call->params, "id");
    struct sandbox *sandbox = id ? sandbox_find(manager, id) : NULL;

    if (!id)
        call_deny(call, STATUS_INVALID_ARGUMENT, "id is required");
    else if (!sandbox)
        call_deny(call, STATUS_NOT_FOUND, "there is no sandbox %.80s", id);
    return sandbox;
}
