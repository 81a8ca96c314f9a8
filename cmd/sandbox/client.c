#include "cmd/sandbox/client.h"

#include "reconcile/sandbox/call.h"

struct future *client_send(const struct client *client, void *node, struct agent_call call)
{
    g_autofree char *method = g_strconcat(SANDBOX_METHOD_PREFIX, call.method, NULL);

    call.method = method;
    /* cppcheck-suppress returnDanglingLifetime */
    return client->reach->send(node, &call);
}

json_object *client_await(const struct client *client, void *node, struct future *answer,
                          struct error *err)
{
    if (!future_wait(answer, err))
        err->kind = ERR_UNREACHABLE;
    else if (answer_check(future_value(answer), err))
        return future_value(answer);
    if (client->reach->label)
        error_prefix(err, "%s", client->reach->label(node));
    return NULL;
}

json_object *client_call(const struct client *client, void *node, struct agent_call call,
                         struct error *err)
{
    AUTO(future) answer = client_send(client, node, call);

    return json_object_get(client_await(client, node, answer, err));
}

GPtrArray *client_send_all(const struct client *client, const GPtrArray *nodes,
                           struct agent_call call)
{
    GPtrArray *answers = g_ptr_array_new_with_free_func((GDestroyNotify)future_free);

    EACH(void, node, nodes)
        g_ptr_array_add(answers, client_send(client, node, call));
    return answers;
}

json_object *target_params(const struct target *target)
{
    json_object *params = json_object_new_object();

    json_set_string(params, "id", target->id);
    return params;
}

static bool nodes_search(const struct client *client, const GPtrArray *nodes, struct target *target,
                         struct error *err)
{
    g_autoptr(json_object) params = target_params(target);
    g_autoptr(GPtrArray) answers =
        client_send_all(client, nodes, (struct agent_call){ "get", params, LOOK_TIMEOUT_MS });
    struct error doubt = { 0 };

    EACH(void, node, nodes) {
        if (!client_await(client, node, answers->pdata[node_index], err)) {
            if (err->kind != ERR_GONE)
                doubt = *err;
        } else if (target->node) {
            return error_set(err, ERR_INVALID,
                             "%s and %s both have a sandbox %s; name it by its uid, which "
                             "`sandbox list --json` shows",
                             client->reach->label(target->node), client->reach->label(node),
                             target->id);
        } else {
            target->node = node;
        }
    }
    if (target->node)
        return true;
    if (doubt.kind)
        return error_set(err, ERR_UNREACHABLE, "cannot tell whether there is a sandbox %s: %s",
                         target->id, doubt.text);
    return error_set(err, ERR_GONE, "there is no sandbox %s", target->id);
}

bool client_locate(const struct client *client, const char *name, struct target *target,
                   struct error *err)
{
    g_autoptr(GPtrArray) nodes = NULL;

    target->id = name;
    target->node = client->reach->locate(name, &target->id, err);
    if (target->node || err->kind != ERR_GONE)
        return target->node != NULL;
    nodes = client->reach->nodes(NULL, err);
    if (!nodes) {
        err->kind = ERR_FAILED;
        return false;
    }
    if (nodes->len != 1)
        return nodes_search(client, nodes, target, err);
    target->node = nodes->pdata[0];
    return true;
}
