#include "cmd/gpuprov/remote.h"

static gboolean follow;

static int logs_run(const struct registry *registry, const struct arguments *arguments)
{
    g_autoptr(GPtrArray) nodes = NULL;
    AUTO(session) session = remote_open(registry, arguments, &nodes);
    g_autoptr(json_object) params = json_object_new_object();

    if (!session)
        return EXIT_USAGE;
    json_set_bool(params, "follow", follow);
    return remote_call(session, nodes, &(struct agent_call){ .method = "logs", .params = params });
}

const struct command logs_command = {
    .name = "logs",
    .operands = "NODE",
    .summary = "Show the output of a node's setup",
    .details = "Given a cluster, it shows every node's, prefixed by rank.\n\n"
               "Example:\n  gpuprov logs train/0 --follow",
    .takes = TAKES_FILES | TAKES_PROJECT,
    .words_min = 1,
    .words_max = 1,
    .options =
        (const GOptionEntry[]){
            { "follow", 0, 0, G_OPTION_ARG_NONE, &follow, "Go on until setup ends", NULL },
            { 0 },
        },
    .run = logs_run,
};
