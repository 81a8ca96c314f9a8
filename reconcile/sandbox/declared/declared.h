/*
 * declared.h - the template and sandbox kinds, as commands see them.
 *
 * The questions need engine_load() and nothing more: the journal answers, with no call and no lock.
 * Nodes belong to the engine's pass.
 */
#pragma once

#include "reconcile/cluster/cluster.h"

extern const struct kind template_kind, sandbox_kind;

/*
 * The nodes that have been given a template, or with NULL any template, by cluster and rank. The
 * caller unrefs the array. A template that no node has is NULL, with an error that names the fix.
 */
GPtrArray *template_nodes(const struct engine *engine, const char *template, struct error *err);
/*
 * The node for a new sandbox, among those where the template is ready. The same requested id gives
 * the same node, so that repeating a create repeats it there. With NULL the choice is at random.
 */
struct node *template_pick_node(const struct engine *engine, const char *template, const char *id,
                                struct error *err);
/*
 * The node of a declared sandbox, and its id there, which is lent. The address is sandbox/eval/3,
 * eval/3, or eval where there is one. ERR_GONE says that no declared sandbox has the name, so it
 * may be an id; any other error is for the user.
 */
struct node *sandbox_locate(const struct engine *engine, const char *address, const char **id,
                            struct error *err);
