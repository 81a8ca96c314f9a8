#include "base/log.h"
#include "cmd/gpuprov/remote.h"

static int exec_run(const struct registry *registry, const struct arguments *arguments)
{
    g_autoptr(GPtrArray) nodes = NULL;
    AUTO(session) session = arguments->command ? remote_open(registry, arguments, &nodes) : NULL;

    if (!arguments->command)
        log_error("exec needs a command after `--`, as in `gpuprov exec %s -- hostname`",
                  arguments->words[0]);
    return session ? remote_exec(session, nodes, arguments->command) : EXIT_USAGE;
}

const struct command exec_command = {
    .name = "exec",
    .operands = "CLUSTER -- CMD...",
    .summary = "Run a command on every node of a cluster at once",
    .details =
        "It runs in each node's work directory, with env, secrets and the rank variables set.\n"
        "One word is given to a shell; several are the program and its arguments, as they are.\n"
        "Output is prefixed by rank unless there is one node. The exit status is that of the\n"
        "lowest rank that failed, or 255 if it could not be reached.\n\n"
        "Example:\n  gpuprov exec train -- 'echo $GPUPROV_NODE_RANK; nvidia-smi -L'",
    .takes = TAKES_FILES | TAKES_PROJECT,
    .words_min = 1,
    .words_max = 1,
    .runs_command = true,
    .run = exec_run,
};
