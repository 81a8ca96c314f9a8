/*
 * sim_assert.h - what the suites on the simulated cloud share: spec files, and checks of a `sim`.
 */
#pragma once

#include "tests/support/sim.h"
#include "tests/support/unit.h"

#define PROJECT "project: " SIM_PROJECT "\n"
#define CLUSTERS PROJECT "clusters:\n"
#define NO_CLUSTERS PROJECT "clusters: {}\n"
#define CLUSTER(name, fields) "  " name ": {" fields "}\n"
#define H100 "gpus: \"H100:8\""
#define ALPHA(name, fields) CLUSTER(name, "provider: alpha, " H100 ", " fields)
/* A project with one cluster, on alpha or on beta. */
#define TRAIN(fields) CLUSTERS ALPHA("train", fields)
#define TRAIN_ON_BETA(fields) CLUSTERS CLUSTER("train", "provider: beta, " H100 ", " fields)

/* Each checks how a run ended, and prints its report if that was another way. */
#define ASSERT_VERDICT(run, verdict)                                                               \
    ((void)(run), sim_assert_verdict(sim, verdict, __FILE__, __LINE__))
#define ASSERT_CONVERGED(run) ASSERT_VERDICT(run, VERDICT_CONVERGED)
#define ASSERT_UNFINISHED(run) ASSERT_VERDICT(run, VERDICT_UNFINISHED)

#define ASSERT_FLEET(expected) ASSERT_TEXT(sim_fleet(sim->cloud), expected)
#define ASSERT_SIDES(expected) ASSERT_TEXT(sim_sides(sim->cloud), expected)
#define ASSERT_ACTIONS(expected) ASSERT_TEXT(sim->last->actions->str, expected)
#define ASSERT_LEFT(expected) ASSERT_TEXT(sim->last->left->str, expected)
#define ASSERT_PLAN_SAYS(part) ASSERT_CONTAINS(sim->last->plan->str, part)
#define ASSERT_REPORTS(part) ASSERT_CONTAINS(sim->last->report->str, part)
#define ASSERT_CALLS(pattern, expected) ASSERT_INT(sim_count(sim, pattern), expected)

/* Another apply of the file finds nothing to do, and does nothing. */
#define ASSERT_SETTLED(yaml) sim_assert_settled(sim, yaml, __FILE__, __LINE__)
/* No instance and no side resource exists, and the journal knows of none. */
#define ASSERT_NOTHING_LEFT() sim_assert_nothing_left(sim, __FILE__, __LINE__)

void sim_assert_verdict(const struct sim *sim, enum verdict verdict, const char *file, int line);
void sim_assert_settled(struct sim *sim, const char *yaml, const char *file, int line);
void sim_assert_nothing_left(struct sim *sim, const char *file, int line);

/* A simulation in which the file was applied an hour ago. */
struct sim *sim_with(const char *yaml);
/* Makes ~/key, a private key. */
void sim_write_key(void);
