/*
 * change.c - create, start, stop and delete.
 *
 * One that fails on a node goes on with the others, and then exits 1.
 */
#include <stdlib.h>

#include "base/log.h"
#include "cmd/common/terminal.h"
#include "cmd/sandbox/client.h"

int verb_create(const struct client *client, struct error *err)
{
    const struct flags *flags = client->flags;
    g_autoptr(json_object) params = json_object_new_object();
    g_autoptr(json_object) sandbox = NULL;
    g_autofree char *id = g_strdup(flags->id);
    void *node;

    if (!params_add_create(client, params, err) ||
        !params_add_surroundings(flags, json_get(params, "settings"), err))
        return -1;
    if (flags->command)
        json_set(json_get(params, "settings"), "command", command_words(flags));
    node = client->reach->pick(flags->words[0], &id, err);
    if (!node)
        return -1;
    json_set_string(params, "id", id);
    sandbox =
        client_call(client, node, (struct agent_call){ "create", params, CHANGE_TIMEOUT_MS }, err);
    if (!sandbox && id && err->kind == ERR_UNREACHABLE)
        error_prefix(err, "cannot tell whether sandbox %s was made", id);
    if (!sandbox)
        return -1;
    print(stdout, COLOR_NONE, "%s\n", json_get_string(sandbox, "id"));
    return EXIT_SUCCESS;
}

/* A call to one node. */
struct leg {
    void *node;
    json_object *params;
    struct future *answer;
};

static void leg_done(void *pointer)
{
    struct leg *leg = pointer;

    json_object_put(leg->params);
    future_free(leg->answer);
}

static GArray *legs_new(void)
{
    GArray *legs = g_array_new(false, false, sizeof(struct leg));

    g_array_set_clear_func(legs, leg_done);
    return legs;
}

static json_object *legs_add(GArray *legs, void *node, json_object *params)
{
    g_array_append_vals(legs, &(struct leg){ node, params }, 1);
    return params;
}

/* Makes all the calls at once, and prints the ids that they changed. */
static bool legs_run(const struct client *client, GArray *legs, const char *method)
{
    struct leg *all = (struct leg *)legs->data;
    struct error err = { 0 };
    bool succeeded = true;

    for (guint i = 0; i < legs->len; i++)
        all[i].answer = client_send(
            client, all[i].node, (struct agent_call){ method, all[i].params, CHANGE_TIMEOUT_MS });
    for (guint i = 0; i < legs->len; i++) {
        json_object *result = client_await(client, all[i].node, all[i].answer, &err);

        if (!result)
            log_error("%s", err.text);
        succeeded &= result != NULL;
        if (json_get_string(result, "id"))
            print(stdout, COLOR_NONE, "%s\n", json_get_string(result, "id"));
        EACH_JSON(id, json_get(result, "ids"))
            print(stdout, COLOR_NONE, "%s\n", json_object_get_string(id));
    }
    return succeeded;
}

int verb_start(const struct client *client, struct error *err)
{
    g_autoptr(GArray) legs = legs_new();
    bool found = true;

    for (char **name = client->flags->words; *name; name++) {
        struct target target;

        if (client_locate(client, *name, &target, err)) {
            legs_add(legs, target.node, target_params(&target));
        } else {
            log_error("%s", err->text);
            found = false;
        }
    }
    return legs_run(client, legs, "start") && found ? EXIT_SUCCESS : EXIT_FAILURE;
}

static json_object *selection_new(const struct flags *flags, const json_object *grace)
{
    json_object *params = json_object_new_object();

    json_set_string(params, "template", flags->template);
    json_set_bool(params, "blocking", !flags->no_wait);
    if (flags->all)
        json_set_bool(params, "all", true);
    if (flags->words)
        json_set(params, "ids", json_object_new_array());
    if (flags->grace)
        json_set_int(params, "grace_ms", json_get_int(grace, "grace_ms"));
    return params;
}

static json_object *legs_find(const GArray *legs, const void *node)
{
    for (guint i = 0; i < legs->len; i++)
        if (g_array_index(legs, struct leg, i).node == node)
            return g_array_index(legs, struct leg, i).params;
    return NULL;
}

/* One call to a node, for all of its ids. An id that is certainly nowhere needs no work. */
static bool legs_add_named(const struct client *client, GArray *legs, const json_object *grace)
{
    struct error err = { 0 };
    bool known = true;

    for (char **name = client->flags->words; *name; name++) {
        struct target target;
        json_object *params;

        if (!client_locate(client, *name, &target, &err)) {
            if (err.kind != ERR_GONE)
                log_error("%s", err.text);
            known &= err.kind == ERR_GONE;
            continue;
        }
        params = legs_find(legs, target.node);
        if (!params)
            params = legs_add(legs, target.node, selection_new(client->flags, grace));
        json_object_array_add(json_get(params, "ids"), json_object_new_string(target.id));
    }
    return known;
}

static bool selection_check(const struct flags *flags, const char *method, struct error *err)
{
    if (flags->template && !*flags->template)
        return error_set(err, ERR_INVALID, "--template needs a name");
    if (flags->all && (flags->words || flags->template))
        return error_set(err, ERR_INVALID, "--all goes without ids and without --template");
    return flags->all || flags->words || flags->template ||
           error_set(err, ERR_INVALID, "%s needs ids, --template or --all", method);
}

static int cleanup(const struct client *client, const char *method, struct error *err)
{
    const struct flags *flags = client->flags;
    g_autoptr(json_object) grace = json_object_new_object();
    g_autoptr(GArray) legs = legs_new();
    g_autoptr(GPtrArray) nodes = NULL;
    bool known = true;

    if (!selection_check(flags, method, err) ||
        !params_add_duration(grace, "grace_ms", "--grace", flags->grace, err))
        return -1;
    if (flags->words)
        known = legs_add_named(client, legs, grace);
    else if (!(nodes = client->reach->nodes(flags->template, err)))
        return -1;
    EACH(void, node, nodes)
        legs_add(legs, node, selection_new(flags, grace));
    return legs_run(client, legs, method) && known ? EXIT_SUCCESS : EXIT_FAILURE;
}

int verb_stop(const struct client *client, struct error *err)
{
    return cleanup(client, "stop", err);
}

int verb_delete(const struct client *client, struct error *err)
{
    return cleanup(client, "delete", err);
}
