/*
 * test_declared.h - what the suites of templates and declared sandboxes share.
 */
#pragma once

#include "tests/support/sim_assert.h"

#define TEMPLATE_ON(cluster, fields) "templates:\n  box: {cluster: " cluster ", " fields "}\n"
#define TEMPLATE(fields) TEMPLATE_ON("train", "image: host, " fields)
#define EVAL(fields) "sandboxes:\n  eval: {template: box, " fields "}\n"
#define TWO TRAIN("nodes: 2")
/* Two nodes, the template box, and the sandboxes eval. */
#define GROUP(fields) TWO TEMPLATE("") EVAL(fields)

#define ASSERT_SANDBOXES(expected) ASSERT_TEXT(sim_sandboxes(sim->cloud), expected)
/* Calls a node's manager behind gpuprov's back. */
#define MEDDLE(...) json_object_put(sim_sandboxes_call(sim->cloud, __VA_ARGS__))

/* A member of a resource's status, which lasts as long as the simulation. */
static inline const char *field_of(struct sim *sim, const char *address, const char *key)
{
    sim_status(sim, NULL);
    return sim_field(sim, address, key);
}
