/*
 * list.c - the sandboxes of every node. A node that does not answer makes the list a failure.
 */
#include <stdlib.h>

#include "base/log.h"
#include "base/text.h"
#include "cmd/common/terminal.h"
#include "cmd/sandbox/client.h"

#define STATE_COLUMN 2

static char *sandbox_detail(const json_object *sandbox)
{
    const char *failure = json_get_string(sandbox, "failure");
    const char *reason = json_get_string(sandbox, "stop_reason");

    if (!failure && reason && json_get(sandbox, "exit_status"))
        return g_strdup_printf("%s with status %d", reason,
                               (int)json_get_int(sandbox, "exit_status"));
    return g_strdup(failure ? failure : reason);
}

/* A cell is kept to one line, whatever a node says. The node's is left out if it is NULL. */
static void row_add(GPtrArray *rows, const char *id, const char *template, const char *state,
                    const char *created, const char *node, const char *detail)
{
    const char *const cells[] = { id, template, state, created, node, detail };
    g_autoptr(GStrvBuilder) row = g_strv_builder_new();

    for (size_t i = 0; i < G_N_ELEMENTS(cells); i++) {
        g_autofree char *text = text_printable(cells[i] ? cells[i] : "");

        if (node || i != G_N_ELEMENTS(cells) - 2)
            g_strv_builder_add(row, g_strdelimit(text, "\n\t", ' '));
    }
    g_ptr_array_add(rows, g_strv_builder_end(row));
}

static void table_print(const json_object *sandboxes, bool with_nodes)
{
    g_autoptr(GPtrArray) rows = g_ptr_array_new_with_free_func((GDestroyNotify)g_strfreev);

    row_add(rows, "ID", "TEMPLATE", "STATE", "CREATED", with_nodes ? "NODE" : NULL, "DETAIL");
    EACH_JSON(sandbox, sandboxes) {
        g_autofree char *created = text_time(json_get_int(sandbox, "created_ms"));
        g_autofree char *detail = sandbox_detail(sandbox);

        row_add(rows, json_get_string(sandbox, "id"), json_get_string(sandbox, "template"),
                json_get_string(sandbox, "state"), created,
                with_nodes ? json_get_string(sandbox, "node") : NULL, detail);
    }
    print_table(rows, STATE_COLUMN);
}

static void node_collect(const struct client *client, void *node, struct future *answer,
                         json_object *document)
{
    const char *label = client->reach->label ? client->reach->label(node) : NULL;
    struct error err = { 0 };
    json_object *result = client_await(client, node, answer, &err);

    if (!result) {
        json_object *unanswered = json_object_new_object();

        log_error("%s", err.text);
        json_set_string(unanswered, "node", label);
        json_set_string(unanswered, "error", err.text);
        json_object_array_add(json_get(document, "unanswered"), unanswered);
    }
    EACH_JSON(sandbox, json_get(result, "sandboxes")) {
        if (!json_object_is_type(sandbox, json_type_object))
            continue;
        json_set_string(sandbox, "node", label);
        json_object_array_add(json_get(document, "sandboxes"), json_object_get(sandbox));
    }
}

int verb_list(const struct client *client, struct error *err)
{
    g_autoptr(GPtrArray) nodes = client->reach->nodes(client->flags->template, err);
    g_autoptr(json_object) params = json_object_new_object();
    g_autoptr(json_object) document = document_new(NULL);
    g_autoptr(GPtrArray) answers = NULL;

    if (!nodes)
        return -1;
    json_set_string(params, "template", client->flags->template);
    json_set(document, "sandboxes", json_object_new_array());
    json_set(document, "unanswered", json_object_new_array());
    answers =
        client_send_all(client, nodes, (struct agent_call){ "list", params, LOOK_TIMEOUT_MS });
    EACH(void, node, nodes)
        node_collect(client, node, answers->pdata[node_index], document);
    if (client->flags->json)
        document_print(json_object_get(document), false);
    else
        table_print(json_get(document, "sandboxes"), client->reach->label != NULL);
    return json_length(json_get(document, "unanswered")) ? EXIT_FAILURE : EXIT_SUCCESS;
}
