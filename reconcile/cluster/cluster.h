/*
 * cluster.h - the cluster kind, as commands and other kinds see it.
 */
#pragma once

#include "reconcile/engine.h"

struct fleet; /* the kind's state: every cluster of the project */
struct node;

extern const struct kind cluster_kind;

/* How to reach a node's agent. It points into itself, so it is not copied. */
struct node_login {
    struct agent_address agent;
    struct ssh_target ssh;
    char alias[160];
    char directory[160];
};

/*
 * The nodes at an address, by rank; the caller unrefs the array. The address is a cluster's or a
 * node's, and "cluster/" may be left off. NULL means every node. Naming none is an error.
 */
GPtrArray *fleet_nodes(struct fleet *fleet, const char *address, struct error *err);

const char *node_address(const struct node *node);
const char *node_cluster_name(const struct node *node);
int64_t node_rank(const struct node *node);
void node_login(struct node *node, struct node_login *login);

/* A call to the node's agent, which is installed and started first if the call asks for that. */
struct future *node_call(struct node *node, const struct agent_call *call);
/*
 * Installs the agent on a node that apply never contacts (wait_for: running), and tells it its
 * place in the cluster. NULL for any other node.
 */
struct future *node_introduce(struct node *node);
