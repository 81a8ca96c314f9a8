#include "cmd/gpuprov/converge.h"

static int gc_run(const struct registry *registry, const struct arguments *arguments)
{
    return converge(registry, arguments, GOAL_SWEEP);
}

const struct command gc_command = {
    .name = "gc",
    .summary = "Sweep every region for leaks",
    .details =
        "Apply sweeps the regions that the project has used; this sweeps all of each account.\n"
        "It creates nothing. An instance that the journal never knew goes only with approval.\n\n"
        "Example:\n  gpuprov gc -p llama",
    .takes = TAKES_FILES | TAKES_PROJECT | TAKES_JSON | TAKES_CONSENT,
    .run = gc_run,
};
