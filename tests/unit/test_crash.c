/*
 * test_crash.c - killed before and after every single effect, the next run puts everything right.
 *
 * A run that died after an effect is followed at once, while listings still lag and instances still
 * boot. One that died before it is followed an hour later.
 */
#include "tests/support/sim_assert.h"

#include <stdio.h>

#define ON(fields) TRAIN("setup: make, " fields)
/* For scenarios that are about the cloud alone, and long. */
#define UNCONTACTED(fields) TRAIN("wait_for: running, " fields)
#define TWO "train/0@east-a train/1@east-a"

struct scenario {
    const char *before; /* the file that was applied earlier, or NULL */
    void (*upset)(struct sim *sim);
    struct sim_command command;
    const char *fleet;
    unsigned peak;
    unsigned made;    /* instances, from first to last; 0 where failing over again is allowed */
    unsigned deleted; /* nodes that were ready, all of them with approval */
};

/* A vendor that does things in batches and answers truly, and one that is as awkward as can be. */
static void vendor_set(struct sim *sim, bool awkward)
{
    struct sim_vendor *alpha = &sim->cloud->alpha;

    sim->gathers_commits = true;
    sim->cloud->setup_ms = SECONDS(1);
    sim->cloud->boot_ms = sim->cloud->delete_ms = 500;
    alpha->ops.create_lag_ms = SECONDS(2);
    if (!awkward)
        return;
    alpha->ops.listing_lag_ms = SECONDS(1);
    alpha->ops.batch_max = 1;
    alpha->keeps_disks = alpha->needs_addresses = true;
    alpha->lists_gone = false;
}

static struct sim *scenario_begin(const struct scenario *scenario, bool awkward)
{
    struct sim *sim = sim_new(7);

    vendor_set(sim, awkward);
    if (scenario->before) {
        ASSERT_CONVERGED(sim_apply(sim, scenario->before));
        sim_wait(sim, HOURS(1));
    }
    if (scenario->upset)
        scenario->upset(sim);
    return sim;
}

static void scenario_check(struct sim *sim, const struct scenario *scenario)
{
    const struct sim_cloud *cloud = sim->cloud;

    ASSERT_CONVERGED(sim_run(sim, &scenario->command));
    ASSERT_FLEET(scenario->fleet);
    CU_ASSERT(cloud->peak <= scenario->peak);
    if (scenario->made)
        ASSERT_INT(cloud->instances->len, scenario->made);
    ASSERT_INT(cloud->ready_deleted, scenario->deleted);
    EACH(const struct sim_instance, instance, cloud->instances) {
        if (sim_instance_state(cloud, instance) == INSTANCE_GONE)
            continue;
        CU_ASSERT(instance->was_ready);
        ASSERT_INT(instance->agent.setup_runs, instance->agent.digest != NULL);
    }
    EACH(const struct sim_side, side, cloud->sides)
        CU_ASSERT(side->deleted || !side->instance || sim_side_is_attached(cloud, side));
}

/* Whether the run got as far as that effect. */
static bool crash_once(const struct scenario *scenario, bool awkward, unsigned nth, bool after,
                       const char *sides)
{
    AUTO(sim) sim = scenario_begin(scenario, awkward);
    struct sim_command command = scenario->command;
    unsigned failures = CU_get_number_of_failures();

    *(after ? &command.crash_after : &command.crash_before) = (struct sim_point){ .nth = nth };
    sim_run(sim, &command);
    if (!sim->last->crashed)
        return false;
    sim_wait(sim, after ? 0 : HOURS(1));
    scenario_check(sim, scenario);
    ASSERT_SIDES(sides);
    if (CU_get_number_of_failures() == failures)
        return true;
    printf("\ncrashed %s effect %u on the %s vendor\n", after ? "after" : "before", nth,
           awkward ? "awkward" : "plain");
    return false;
}

static void crash_everywhere(const struct scenario *scenario)
{
    for (int awkward = 0; awkward <= 1; awkward++) {
        AUTO(sim) sim = scenario_begin(scenario, awkward);
        g_autofree char *sides = NULL;
        unsigned nth = 1;

        scenario_check(sim, scenario);
        sides = g_strdup(sim_sides(sim->cloud));
        while (crash_once(scenario, awkward, nth, false, sides) &&
               crash_once(scenario, awkward, nth, true, sides))
            nth++;
        ASSERT_INT(nth - 1, sim->last->log->len);
    }
}

static void test_a_first_apply(void)
{
    crash_everywhere(
        &(struct scenario){ .command.yaml = ON("nodes: 2"), .fleet = TWO, .peak = 2, .made = 2 });
}

static void east_falls_short(struct sim *sim)
{
    struct sim_offer *second = sim_offer(sim->cloud, "east-b");

    sim_offer(sim->cloud, "east-a")->stock = 1;
    second->behaviour = SIM_FAILS_BOOT;
    second->spared = 1;
}

static void test_a_failover_from_a_partial_cluster(void)
{
    crash_everywhere(
        &(struct scenario){ .upset = east_falls_short,
                            .command.yaml = UNCONTACTED("nodes: 2, regions: [east, west]"),
                            .fleet = "train/0@west-a train/1@west-a",
                            .peak = 2 });
}

static void test_a_cluster_that_spreads(void)
{
    crash_everywhere(&(struct scenario){
        .upset = east_falls_short,
        .command.yaml = UNCONTACTED("nodes: 3, regions: [east, west], placement: anywhere"),
        .fleet = "train/0@east-a train/1@east-b train/2@west-a",
        .peak = 3 });
}

static void east_a_lies(struct sim *sim)
{
    sim_offer(sim->cloud, "east-a")->behaviour = SIM_LOSES_REPLY;
}

static void test_a_create_whose_reply_is_lost(void)
{
    crash_everywhere(&(struct scenario){
        .upset = east_a_lies, .command.yaml = ON("nodes: 2"), .fleet = TWO, .peak = 2, .made = 2 });
}

static void test_a_growth(void)
{
    crash_everywhere(&(struct scenario){ ON("nodes: 1"), .command.yaml = ON("nodes: 2"),
                                         .fleet = TWO, .peak = 2, .made = 2 });
}

static void test_a_shrink(void)
{
    crash_everywhere(&(struct scenario){ ON("nodes: 3"),
                                         .command = { .yaml = ON("nodes: 1"), .yes = true },
                                         "train/0@east-a", .peak = 3, .made = 3, .deleted = 2 });
}

static void test_a_replacement(void)
{
    crash_everywhere(&(struct scenario){
        ON("nodes: 2"), .command = { .yaml = ON("nodes: 2, regions: [west]"), .yes = true },
        "train/0@west-a train/1@west-a", .peak = 4, .made = 4, .deleted = 2 });
}

static void test_a_replacement_that_deletes_first(void)
{
    crash_everywhere(&(struct scenario){
        ON("nodes: 1"), .command = { .yaml = ON("disk: 1TB, replace: delete_first"), .yes = true },
        "train/0@east-a", .peak = 1, .made = 2, .deleted = 1 });
}

static void first_is_preempted(struct sim *sim)
{
    sim_preempt(sim->cloud, "train/0");
}

static void test_a_repair(void)
{
    crash_everywhere(&(struct scenario){ ON("nodes: 2, spot: true"), first_is_preempted,
                                         .command = { .yaml = ON("nodes: 2, spot: true") },
                                         "train/0@east-a spot train/1@east-a spot", .peak = 2,
                                         .made = 3 });
}

static void test_an_adoption(void)
{
    const char *yaml = ON("nodes: 2, ssh: {key_file: ~/key}");

    sim_write_key();
    crash_everywhere(
        &(struct scenario){ yaml, .command = { .yaml = yaml, .runner = "second", .adopt = true },
                            TWO, .peak = 2, .made = 2 });
}

static void test_a_destroy(void)
{
    crash_everywhere(&(struct scenario){ ON("nodes: 2"), .command = { GOAL_NOTHING, .yes = true },
                                         "", .peak = 2, .made = 2, .deleted = 2 });
}

static void test_a_destroy_after_any_crash_leaves_nothing(void)
{
    for (unsigned nth = 1;; nth++) {
        AUTO(sim) sim = sim_new(7);

        vendor_set(sim, true);
        sim_apply(sim, ON("nodes: 2"), .crash_after = { .nth = nth });
        if (!sim->last->crashed)
            return;
        ASSERT_CONVERGED(sim_destroy(sim, NULL, .yes = true));
        ASSERT_NOTHING_LEFT();
    }
}

const struct test tests[] = {
    { TEST(test_a_first_apply) },
    { TEST(test_a_failover_from_a_partial_cluster) },
    { TEST(test_a_cluster_that_spreads) },
    { TEST(test_a_create_whose_reply_is_lost) },
    { TEST(test_a_growth) },
    { TEST(test_a_shrink) },
    { TEST(test_a_replacement) },
    { TEST(test_a_replacement_that_deletes_first) },
    { TEST(test_a_repair) },
    { TEST(test_an_adoption) },
    { TEST(test_a_destroy) },
    { TEST(test_a_destroy_after_any_crash_leaves_nothing) },
    { 0 },
};
