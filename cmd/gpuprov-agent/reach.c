#include "cmd/gpuprov-agent/reach.h"

#include "base/log.h"
#include "reconcile/agent/home.h"
#include "reconcile/agent/lifecycle.h"
#include "transports/control/rpc.h"

static char *given_directory;
static struct loop *loop;
static struct rpc_client *agent; /* the one node */

/* A shell has only the second variable, since the first marks what the agent's stop may end. */
static char *directory_find(void)
{
    const char *marked = g_getenv(HOME_VARIABLE), *socket = g_getenv(HOME_API_VARIABLE);
    g_autofree char *program = NULL;

    if (given_directory || (marked && *marked))
        return g_strdup(given_directory ? given_directory : marked);
    if (socket && *socket)
        return g_path_get_dirname(socket);
    program = lifecycle_program();
    return g_path_get_dirname(program);
}

static struct loop *own_open(void)
{
    g_autofree char *directory = directory_find();
    struct error err = { 0 };
    int fd = rpc_connect(directory, &err);

    if (fd < 0) {
        log_error("%s%s", err.text,
                  err.kind == ERR_GONE && !given_directory ? "; name its directory with --dir"
                                                           : "");
        return NULL;
    }
    loop = loop_new();
    agent = rpc_client_new(loop, fd);
    return loop;
}

static void own_close(void)
{
    g_clear_pointer(&agent, rpc_client_free);
    g_clear_pointer(&loop, loop_free);
}

static GPtrArray *own_nodes(const char *template, struct error *err)
{
    GPtrArray *nodes = g_ptr_array_new();

    g_ptr_array_add(nodes, agent);
    return nodes;
}

static void *own_pick(const char *template, char **id, struct error *err)
{
    return agent;
}

static void *own_locate(const char *name, const char **id, struct error *err)
{
    return agent;
}

static struct future *own_send(void *node, const struct agent_call *call)
{
    return rpc_client_call(node, call);
}

static const GOptionEntry own_options[] = {
    { "dir", 0, 0, G_OPTION_ARG_FILENAME, &given_directory,
      "The agent's directory (default: $" HOME_VARIABLE ", or this program's)", "DIR" },
    { 0 },
};

const struct reach own_agent = {
    .program = "gpuprov-agent",
    .options = own_options,
    .authority = "local",
    .open = own_open,
    .close = own_close,
    .nodes = own_nodes,
    .pick = own_pick,
    .locate = own_locate,
    .send = own_send,
};
