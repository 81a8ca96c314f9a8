#include "reconcile/agent/api/routes.h"

#define SANDBOX "/v1/sandboxes/{id}"
#define PROCESS SANDBOX "/processes/{process}"

const struct route routes[] = {
    { "GET", "/v1/node", "node" },
    { "POST", "/v1/node", "node" },
    { "GET", "/v1/templates", "template_list" },
    { "PUT", "/v1/templates/{name}", "template_put" },
    { "DELETE", "/v1/templates/{name}", "template_delete" },
    { "GET", "/v1/sandboxes", "list" },
    { "POST", "/v1/sandboxes", "create" },
    { "POST", "/v1/run", "run", FLOW_COMMAND },
    { "POST", "/v1/stop", "stop" },
    { "POST", "/v1/delete", "delete" },
    { "GET", SANDBOX, "get" },
    { "DELETE", "/v1/sandboxes/{ids}", "delete" },
    { "POST", "/v1/sandboxes/{ids}/stop", "stop" },
    { "POST", SANDBOX "/start", "start" },
    { "PUT", SANDBOX "/policy", "set_policy" },
    { "POST", SANDBOX "/exec", "exec", FLOW_COMMAND },
    { "GET", SANDBOX "/processes", "processes" },
    { "POST", PROCESS "/input", "input" },
    { "POST", PROCESS "/signal", "signal" },
    { "POST", PROCESS "/resize", "resize" },
    { "GET", SANDBOX "/file", "read", FLOW_DOWNLOAD, "application/octet-stream" },
    { "PUT", SANDBOX "/file", "write", FLOW_UPLOAD },
    { "GET", SANDBOX "/archive", "pack", FLOW_DOWNLOAD, "application/x-tar" },
    { "PUT", SANDBOX "/archive", "unpack", FLOW_UPLOAD },
    { "GET", SANDBOX "/logs", "logs", FLOW_DOWNLOAD, "application/octet-stream" },
    { "GET", "/v1/outbox", "outbox" },
    { "POST", "/v1/outbox/acknowledge", "acknowledge" },
    { 0 },
};

/* A query has only text, so a name says what it is. */
static const char *const flag_names[] = { "all",    "blocking", "clones",     "close",
                                          "follow", "force",    "skip_dirty", NULL };
static const char *const number_names[] = { "columns", "grace_ms", "rows", "signal", NULL };

/* With NULL for params it only compares. */
static bool path_match(const char *pattern, const char *path, json_object *params)
{
    while (*pattern && *path) {
        size_t name_length = strcspn(pattern, "}"), length = strcspn(path, "/");
        g_autofree char *name = NULL;
        g_autofree char *text = NULL;
        json_object *value;

        if (*pattern != '{') {
            if (*pattern++ != *path++)
                return false;
            continue;
        }
        name = g_strndup(pattern + 1, name_length - 1);
        text = g_uri_unescape_segment(path, path + length, NULL);
        if (!length || !text)
            return false;
        pattern += name_length + 1;
        path += length;
        if (!params)
            continue;
        value = json_object_new_string(text);
        if (str_equal(name, "ids")) {
            json_set(params, name, json_object_new_array());
            json_object_array_add(json_get(params, name), value);
        } else {
            json_set(params, name, value);
        }
    }
    return !*pattern && !*path;
}

const struct route *route_find(const char *verb, const char *path, json_object *params,
                               GString *allowed)
{
    for (const struct route *route = routes; path && route->verb; route++) {
        if (!path_match(route->path, path, NULL))
            continue;
        if (str_equal(route->verb, verb) && path_match(route->path, path, params))
            return route;
        g_string_append_printf(allowed, "%s%s", allowed->len ? ", " : "", route->verb);
    }
    return NULL;
}

/* Takes the value. */
static bool param_add(json_object *params, const char *name, json_object *value, struct error *err)
{
    if (json_object_object_get_ex(params, name, NULL)) {
        json_object_put(value);
        return error_set(err, ERR_INVALID, "%s is given twice, in the path, query or body", name);
    }
    json_set(params, name, value);
    return true;
}

/* What is not of its type stays text, for the method to refuse. */
static json_object *query_value(const char *name, const char *text)
{
    gint64 number;

    if (g_strv_contains(flag_names, name) && (str_equal(text, "true") || str_equal(text, "false")))
        return json_object_new_boolean(*text == 't');
    if (g_strv_contains(number_names, name) &&
        g_ascii_string_to_signed(text, 10, INT64_MIN, INT64_MAX, &number, NULL))
        return json_object_new_int64(number);
    return json_object_new_string(text);
}

bool route_read_query(const char *query, json_object *params, struct error *err)
{
    g_autoptr(GError) failure = NULL;
    GUriParamsIter pairs;

    g_uri_params_iter_init(&pairs, query ? query : "", -1, "&", G_URI_PARAMS_WWW_FORM);
    for (;;) {
        g_autofree char *name = NULL;
        g_autofree char *text = NULL;

        if (!g_uri_params_iter_next(&pairs, &name, &text, &failure))
            return !failure || error_set(err, ERR_INVALID, "the query: %s", failure->message);
        if (!param_add(params, name, query_value(name, text), err))
            return false;
    }
}

bool route_read_body(const char *text, size_t length, json_object *params, struct error *err)
{
    g_autoptr(json_object) body = length ? json_parse(text, (gssize)length, err) : NULL;

    if (!body)
        return !length || error_prefix(err, "the body");
    if (!json_object_is_type(body, json_type_object))
        return error_set(err, ERR_INVALID, "the body must be a JSON object");
    json_object_object_foreach(body, name, value)
        if (!param_add(params, name, json_object_get(value), err))
            return false;
    return true;
}
