/*
 * agent.h - the node's service, and the calls that it answers. docs/agent.md describes each.
 *
 * 1. All that matters is on disk, so an agent can be killed and started again at any instant.
 * 2. No call waits inside its function. It keeps the request, and answers from the loop.
 */
#pragma once

#include "reconcile/agent/account.h"
#include "transports/control/rpc_server.h"

struct agent {
    struct loop *loop;
    const char *home;
    const struct account *account;
    char *work;
    char *digest;              /* of the running program */
    json_object *config;       /* NULL if there is none, or it cannot be used */
    struct error config_fault; /* why it cannot */
    char **env;                /* what the user's commands get */
    GQueue commands;
    GHashTable *links; /* by name */
    bool ending;
};

/* Serves until SIGTERM. */
bool agent_serve(const char *home, const struct account *account, struct error *err);

/* The SHA-256 of the running program, which the caller frees, or NULL. */
char *agent_own_digest(struct error *err);
/* Whether the user's commands can be given their environment and their directory. */
bool agent_can_work(const struct agent *agent, struct error *err);

/* A call either returns false, or answers its request, now or later. Params may be NULL. */
typedef bool agent_method(struct agent *agent, struct rpc_request *request, json_object *params,
                          struct error *err);

agent_method agent_configure, agent_exec, agent_facts, agent_logs, agent_setup;
