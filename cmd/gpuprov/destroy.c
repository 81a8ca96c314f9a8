#include "cmd/gpuprov/converge.h"

static int destroy_run(const struct registry *registry, const struct arguments *arguments)
{
    return converge(registry, arguments, GOAL_NOTHING);
}

const struct command destroy_command = {
    .name = "destroy",
    .summary = "Remove everything in a project",
    .details = "It needs only the journal, and always a yes. Exit status is as for apply.\n\n"
               "Example:\n  gpuprov destroy -p llama --yes",
    .takes =
        TAKES_FILES | TAKES_PROJECT | TAKES_JSON | TAKES_TARGETS | TAKES_OWNERSHIP | TAKES_CONSENT,
    .run = destroy_run,
};
