/*
 * test_whole.c - nodes that end only together, where their agents, links and crashes matter.
 */
#include "tests/support/sim_assert.h"

#define WHOLE(region) TRAIN("nodes: 2, fabric: rdma, setup: make, regions: [" region "]")
#define EAST "train/0@east-a train/1@east-a"
#define WEST "train/0@west-a train/1@west-a"
#define LINKED                                                                                     \
    WHOLE("east")                                                                                  \
    ALPHA("serve", "nodes: 2, fabric: rdma")                                                       \
    "links:\n  ckpt: {sync: {source: out, dest: in}, from: train/1, to: serve}\n"

static struct sim *sim_with_whole(const char *yaml)
{
    struct sim *sim = sim_new(1);

    sim->cloud->alpha.ops.features |= CLOUD_HAS_FABRIC | CLOUD_FABRIC_WHOLE;
    ASSERT_CONVERGED(sim_apply(sim, yaml));
    sim_wait(sim, HOURS(1));
    return sim;
}

/* The whole in the west has one member that is ready, and one that cannot be. */
static struct sim *sim_with_half_a_replacement(void)
{
    struct sim *sim = sim_with_whole(WHOLE("east"));

    sim_fault(sim, "agent train/1 setup", ERR_FAILED);
    ASSERT_UNFINISHED(sim_apply(sim, WHOLE("west"), .yes = true));
    ASSERT_INT(sim->cloud->instances->len, 4);
    ASSERT_CALLS("* delete *", 0);
    return sim;
}

static void test_it_ends_only_after_the_last_sync_of_every_member(void)
{
    AUTO(sim) sim = sim_with_whole(LINKED);

    sim_fault(sim, "agent train/1 link_sync");
    ASSERT_CONVERGED(sim_destroy(sim, NULL, .yes = true, .target = "cluster/train"));
    CU_ASSERT(sim_precedes(sim, "journal *link/ckpt=last_sync_failed*", "* delete *"));
    ASSERT_CALLS("* delete *", 1);
    ASSERT_INT(sim->cloud->ready_deleted, 2);
}

static void test_half_a_replacement_ends_none_of_the_old(void)
{
    AUTO(sim) sim = sim_with_half_a_replacement();

    ASSERT_UNFINISHED(sim_apply(sim, WHOLE("west"), .yes = true));
    ASSERT_CALLS("* delete *", 0);
    ASSERT_REPORTS("it ends only together with cluster/train/1");
    CU_ASSERT(sim->last->took_ms < MINUTES(10));
    sim_heal(sim);
    ASSERT_CONVERGED(sim_apply(sim, WHOLE("west")));
    ASSERT_FLEET(WEST);
    ASSERT_SETTLED(WHOLE("west"));
}

static void test_turning_back_from_half_a_replacement_keeps_the_old(void)
{
    AUTO(sim) sim = sim_with_half_a_replacement();

    ASSERT_UNFINISHED(sim_apply(sim, WHOLE("west")));
    sim_heal(sim);
    ASSERT_CONVERGED(sim_apply(sim, WHOLE("east"), .yes = true));
    ASSERT_FLEET(EAST);
    ASSERT_INT(sim->cloud->instances->len, 4);
    ASSERT_SETTLED(WHOLE("east"));
}

static void test_half_a_replacement_can_itself_be_replaced(void)
{
    AUTO(sim) sim = sim_with_half_a_replacement();

    sim_heal(sim);
    sim_wait(sim, HOURS(1));
    ASSERT_CONVERGED(sim_apply(sim, WHOLE("west"), .yes = true, .replace = "cluster/train"));
    ASSERT_FLEET(WEST);
    ASSERT_INT(sim->cloud->peak, 4);
    ASSERT_SETTLED(WHOLE("west"));
}

static void test_a_crash_at_any_effect_of_a_replacement_is_made_good(void)
{
    for (unsigned nth = 1; nth < 500; nth++) {
        AUTO(sim) sim = sim_with_whole(WHOLE("east"));

        sim_apply(sim, WHOLE("west"), .yes = true, .crash_after = { .nth = nth });
        if (!sim->last->crashed)
            return;
        ASSERT_CONVERGED(sim_apply(sim, WHOLE("west"), .yes = true));
        ASSERT_FLEET(WEST);
        ASSERT_INT(sim->cloud->instances->len, 4);
    }
    CU_FAIL("the replacement never finished");
}

const struct test tests[] = {
    { TEST(test_it_ends_only_after_the_last_sync_of_every_member) },
    { TEST(test_half_a_replacement_ends_none_of_the_old) },
    { TEST(test_turning_back_from_half_a_replacement_keeps_the_old) },
    { TEST(test_half_a_replacement_can_itself_be_replaced) },
    { TEST(test_a_crash_at_any_effect_of_a_replacement_is_made_good) },
    { 0 },
};
