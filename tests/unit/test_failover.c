/*
 * test_failover.c - what each class of error makes a launch do, and where nodes end up.
 */
#include "tests/support/sim_assert.h"

#include <string.h>

#define EVERYWHERE(fields) TRAIN("regions: [east, west], fallbacks: [{provider: beta}], " fields)

static struct sim_offer *script(struct sim *sim, const char *name, enum sim_behaviour behaviour)
{
    struct sim_offer *offer = sim_offer(sim->cloud, name);

    offer->behaviour = behaviour;
    return offer;
}

static void sell_out(struct sim *sim)
{
    EACH(struct sim_offer, offer, sim->cloud->offers)
        offer->behaviour = SIM_REFUSES;
}

static int64_t time_between(const struct sim *sim, const char *pattern)
{
    const struct sim_effect *first = sim_first(sim, pattern);

    EACH(const struct sim_effect, effect, sim->last->log)
        if (effect != first && g_pattern_match_simple(pattern, effect->line))
            return effect->time_ms - first->time_ms;
    return -1;
}

static void test_transient_errors_are_repeated(void)
{
    AUTO(sim) sim = sim_new(1);

    sim_fault(sim, "* list", ERR_TRANSIENT, .times = 3);
    sim_fault(sim, "* firewall *", ERR_TRANSIENT, .times = 3);
    sim_fault(sim, "* create *", ERR_UNREACHABLE, .times = 3);
    ASSERT_CONVERGED(sim_apply(sim, TRAIN("nodes: 1")));
    ASSERT_FLEET("train/0@east-a");
    ASSERT_CALLS("* firewall *", 4);
    CU_ASSERT(time_between(sim, "* firewall *") >= 100);
}

static void test_repeats_have_a_budget(void)
{
    AUTO(sim) sim = sim_new(1);

    sim_fault(sim, "* firewall *", ERR_TRANSIENT);
    ASSERT_UNFINISHED(sim_apply(sim, TRAIN("nodes: 1")));
    ASSERT_REPORTS("alpha east: something broke (Internal)");
    CU_ASSERT(sim->last->took_ms < MINUTES(2));
    ASSERT_FLEET("");
    ASSERT_SIDES("");
}

static void test_retry_after_is_honoured(void)
{
    AUTO(sim) sim = sim_new(1);

    sim_fault(sim, "* create *", ERR_THROTTLED, .retry_after_ms = SECONDS(45), .times = 1);
    ASSERT_CONVERGED(sim_apply(sim, TRAIN("nodes: 1")));
    ASSERT_FLEET("train/0@east-a");
    CU_ASSERT(time_between(sim, "* create *") >= SECONDS(45));
}

static void test_throttling_pauses_the_whole_account(void)
{
    AUTO(sim) sim = sim_new(1);
    const struct sim_effect *refused;

    sim->cloud->beta.ops.request_gap_ms = SECONDS(1);
    sim_fault(sim, "* create *", ERR_THROTTLED, .retry_after_ms = SECONDS(45), .times = 1);
    ASSERT_CONVERGED(sim_apply(sim, TRAIN_ON_BETA("nodes: 4")));
    refused = sim_first(sim, "* create *");
    EACH(const struct sim_effect, effect, sim->last->log)
        if (g_str_has_prefix(effect->line, "beta") && effect->time_ms > refused->time_ms)
            CU_ASSERT(effect->time_ms >= refused->time_ms + SECONDS(45));
}

static void test_the_vendors_pace_is_kept(void)
{
    AUTO(sim) sim = sim_new(1);
    int64_t last_ms = 0;

    sim->cloud->beta.ops.request_gap_ms = SECONDS(2);
    sim_fault(sim, "* create *", ERR_THROTTLED, .retry_after_ms = SECONDS(45), .times = 3);
    sim_fault(sim, "* address *", ERR_TRANSIENT, .times = 3);
    ASSERT_CONVERGED(sim_apply(sim, TRAIN_ON_BETA("nodes: 4")));
    EACH(const struct sim_effect, effect, sim->last->log) {
        if (!g_str_has_prefix(effect->line, "beta"))
            continue;
        CU_ASSERT(effect->time_ms >= last_ms + SECONDS(2));
        last_ms = effect->time_ms;
    }
}

static void test_a_throttled_listing_strands_no_node(void)
{
    AUTO(sim) sim = sim_new(1);

    sim_fault(sim, "* list", ERR_THROTTLED, .after = 1,
              .until_ms = sim->cloud->now_ms + MINUTES(4));
    ASSERT_CONVERGED(sim_apply(sim, TRAIN("nodes: 1")));
    ASSERT_INT(sim->cloud->instances->len, 1);
}

static void test_an_outage_during_a_boot_gives_nothing_up(void)
{
    AUTO(sim) sim = sim_new(1);

    sim_fault(sim, "* list", ERR_UNREACHABLE, .after = 2);
    ASSERT_UNFINISHED(sim_apply(sim, EVERYWHERE("nodes: 1")));
    ASSERT_CALLS("* delete *", 0);
    sim_heal(sim);
    sim_wait(sim, HOURS(3));
    ASSERT_CONVERGED(sim_apply(sim, EVERYWHERE("nodes: 1")));
    ASSERT_INT(sim->cloud->instances->len, 1);
}

static void test_a_create_whose_reply_is_lost_is_adopted(void)
{
    static const enum sim_behaviour behaviours[] = { SIM_LOSES_REPLY, SIM_CREATES_LATE,
                                                     SIM_CREATES_AND_REFUSES };

    for (size_t i = 0; i < G_N_ELEMENTS(behaviours); i++) {
        AUTO(sim) sim = sim_new(i);

        sim_lag(&sim->cloud->alpha, SECONDS(30));
        script(sim, "east-a", behaviours[i])->error = ERR_TRANSIENT;
        ASSERT_CONVERGED(sim_apply(sim, TRAIN("nodes: 2")));
        ASSERT_CALLS("* create *", 1);
        ASSERT_FLEET("train/0@east-a train/1@east-a");
    }
}

static void test_a_create_that_never_arrived_is_sent_again_after_the_lag(void)
{
    AUTO(sim) sim = sim_new(1);

    sim_lag(&sim->cloud->alpha, MINUTES(1));
    sim_fault(sim, "* create *", .times = 1);
    ASSERT_CONVERGED(sim_apply(sim, TRAIN("nodes: 2")));
    ASSERT_FLEET("train/0@east-a train/1@east-a");
    CU_ASSERT(time_between(sim, "* create *") >=
              SIM_TIMEOUT_MS + sim->cloud->alpha.ops.create_lag_ms);
    ASSERT_SETTLED(TRAIN("nodes: 2"));
}

static void test_a_token_covers_a_listing_that_lags_too_long(void)
{
    AUTO(sim) sim = sim_new(1);

    sim->cloud->alpha.takes_tokens = true;
    sim_lag(&sim->cloud->alpha, SECONDS(10));
    script(sim, "east-a", SIM_LOSES_REPLY)->lag_ms = SECONDS(70);
    ASSERT_CONVERGED(sim_apply(sim, TRAIN("nodes: 2")));
    ASSERT_CALLS("* create *", 2);
    ASSERT_INT(sim->cloud->instances->len, 2);
}

static void test_a_twin_that_turns_up_too_late_is_swept(void)
{
    AUTO(sim) sim = sim_new(1);

    sim_fault(sim, "* create *", .acts = true, .times = 1);
    sim_apply(sim, TRAIN("nodes: 1"), .crash_after = { "* create *" });
    sim_node(sim->cloud, "train/0")->listed_ms += HOURS(1);
    ASSERT_CONVERGED(sim_apply(sim, TRAIN("nodes: 1")));
    sim_wait(sim, HOURS(1));
    ASSERT_CONVERGED(sim_apply(sim, TRAIN("nodes: 1")));
    ASSERT_ACTIONS("cleanup train/0");
    ASSERT_FLEET("train/0@east-a");
    ASSERT_INT(sim->cloud->ready_deleted, 0);
}

static void test_a_failed_attempt_is_gone_before_the_next_offer(void)
{
    static const enum sim_behaviour behaviours[] = { SIM_REFUSES, SIM_CREATES_AND_REFUSES,
                                                     SIM_FAILS_BOOT, SIM_NEVER_BOOTS,
                                                     SIM_HAS_NO_SSH };

    for (size_t i = 0; i < 2 * G_N_ELEMENTS(behaviours); i++) {
        AUTO(sim) sim = sim_new(i);

        sim_lag(&sim->cloud->alpha, SECONDS(10) * (int64_t)(i % 2));
        script(sim, "east-a", behaviours[i / 2]);
        ASSERT_CONVERGED(sim_apply(sim, TRAIN("nodes: 2")));
        ASSERT_FLEET("train/0@east-b train/1@east-b");
        ASSERT_SIDES("firewall train@east, key@east");
        ASSERT_INT(sim->cloud->peak, 2);
    }
}

static void test_quota_skips_the_region(void)
{
    AUTO(sim) sim = sim_new(1);

    script(sim, "east-a", SIM_REFUSES)->error = ERR_QUOTA;
    ASSERT_CONVERGED(sim_apply(sim, EVERYWHERE("nodes: 1")));
    ASSERT_CALLS("* create * east-b", 0);
    ASSERT_FLEET("train/0@west-a");
    ASSERT_SIDES("firewall train@west, key@west");
}

static void test_unavailable_goes_straight_to_the_next_offer(void)
{
    AUTO(sim) sim = sim_new(1);

    sim_lag(&sim->cloud->alpha, MINUTES(1));
    script(sim, "east-a", SIM_REFUSES)->error = ERR_UNAVAILABLE;
    ASSERT_CONVERGED(sim_apply(sim, TRAIN("nodes: 1")));
    ASSERT_FLEET("train/0@east-b");
    ASSERT_CALLS("* delete *", 0);
    CU_ASSERT(time_between(sim, "* create *") < SECONDS(5));
}

static void test_credentials_and_bad_requests_end_a_provider(void)
{
    static const enum error_kind kinds[] = { ERR_CREDENTIALS, ERR_INVALID };

    for (size_t i = 0; i < G_N_ELEMENTS(kinds); i++) {
        AUTO(sim) sim = sim_new(1);
        struct sim_offer *offer = script(sim, "east-a", SIM_REFUSES);

        sim->cloud->alpha.ops.batch_max = 1;
        offer->error = kinds[i];
        offer->spared = 1;
        ASSERT_CONVERGED(sim_apply(sim, EVERYWHERE("nodes: 2")));
        ASSERT_CALLS("alpha * create *", 2);
        ASSERT_FLEET("train/0@south-a train/1@south-a");
        ASSERT_CONTAINS(sim->last->events->str, i ? "is malformed" : "the key is not allowed");
        ASSERT_INT(sim->cloud->peak, 2);
    }
}

static void test_bad_credentials_are_named_and_make_nothing(void)
{
    AUTO(sim) sim = sim_new(1);

    sim_fault(sim, "alpha *", ERR_CREDENTIALS);
    ASSERT_UNFINISHED(sim_apply(sim, TRAIN("wait_for_capacity: 1h")));
    ASSERT_REPORTS("the key is not allowed to do this (Denied)");
    ASSERT_INT(sim_changes(sim), 0);
    CU_ASSERT(sim->last->took_ms < MINUTES(1));
}

static void test_failover_crosses_zones_regions_and_providers_in_order(void)
{
    AUTO(sim) sim = sim_new(1);

    sell_out(sim);
    script(sim, "south-a", SIM_BOOTS);
    ASSERT_CONVERGED(sim_apply(sim, EVERYWHERE("nodes: 1")));
    CU_ASSERT(sim_precedes(sim, "* create * east-a", "* create * east-b"));
    CU_ASSERT(sim_precedes(sim, "* create * east-b", "* create * west-a"));
    ASSERT_FLEET("train/0@south-a");
    ASSERT_SIDES("address train@south, disk train@south, firewall train@south, key@south");
    sim_heal(sim);
    ASSERT_SETTLED(EVERYWHERE("nodes: 1"));
}

static void test_when_every_offer_fails_each_is_listed(void)
{
    AUTO(sim) sim = sim_new(1);

    sell_out(sim);
    script(sim, "east-b", SIM_NEVER_BOOTS);
    script(sim, "west-a", SIM_HAS_NO_SSH);
    script(sim, "south-a", SIM_FAILS_BOOT);
    ASSERT_UNFINISHED(sim_apply(sim, EVERYWHERE("nodes: 2")));
    ASSERT_REPORTS("cluster/train: no offer could give 2 nodes:\n");
    ASSERT_REPORTS("alpha east-a h100: sold out (NoCapacity)\n");
    ASSERT_REPORTS("alpha east-b h100: waited 20m for the instance to run\n");
    ASSERT_REPORTS("alpha west-a h100: waited 15m for SSH and the agent: ");
    ASSERT_REPORTS("beta south-a h100: the instance did not boot: the host failed\n");
    ASSERT_CALLS("* create * east-a", 1);
    ASSERT_FLEET("");
    ASSERT_SIDES("");
    sim_heal(sim);
    ASSERT_CONVERGED(sim_apply(sim, EVERYWHERE("nodes: 2")));
    ASSERT_FLEET("train/0@east-a train/1@east-a");
}

static void test_a_machine_that_nobody_sells_is_refused(void)
{
    AUTO(sim) sim = sim_new(1);

    ASSERT_UNFINISHED(sim_apply(sim, CLUSTERS CLUSTER("train", "provider: alpha, gpus: B200")));
    ASSERT_REPORTS("alpha east: no such machine is sold there");
    ASSERT_INT(sim_changes(sim), 0);
}

static void test_a_region_that_hangs_is_passed_over(void)
{
    AUTO(sim) sim = sim_new(1);

    sim_fault(sim, "alpha east *");
    ASSERT_CONVERGED(sim_apply(sim, EVERYWHERE("nodes: 1")));
    ASSERT_FLEET("train/0@west-a");
    ASSERT_REPORTS("warning: alpha east could not be read: the request timed out");
    CU_ASSERT(sim->last->took_ms < MINUTES(5));
}

static void test_a_region_whose_creates_hang_is_passed_over(void)
{
    AUTO(sim) sim = sim_new(1);

    sim_fault(sim, "alpha east create *");
    ASSERT_CONVERGED(sim_apply(sim, EVERYWHERE("nodes: 1")));
    ASSERT_FLEET("train/0@west-a");
    CU_ASSERT(sim->last->took_ms < MINUTES(10));
}

static void test_a_create_in_doubt_is_never_guessed_at(void)
{
    AUTO(sim) sim = sim_new(1);

    script(sim, "east-a", SIM_LOSES_REPLY);
    sim_fault(sim, "alpha east list", .after = 1);
    ASSERT_UNFINISHED(sim_apply(sim, EVERYWHERE("nodes: 1")));
    ASSERT_UNFINISHED(sim_apply(sim, EVERYWHERE("nodes: 1")));
    sim_heal(sim);
    ASSERT_CONVERGED(sim_apply(sim, EVERYWHERE("nodes: 1")));
    ASSERT_INT(sim->cloud->instances->len, 1);
}

static void test_together_releases_a_partial_cluster(void)
{
    AUTO(sim) sim = sim_new(1);

    sim->cloud->alpha.ops.batch_max = 1;
    sim_offer(sim->cloud, "east-a")->stock = 2;
    script(sim, "east-b", SIM_FAILS_BOOT)->spared = 2;
    ASSERT_CONVERGED(sim_apply(sim, EVERYWHERE("nodes: 3")));
    ASSERT_FLEET("train/0@west-a train/1@west-a train/2@west-a");
    ASSERT_INT(sim->cloud->instances->len, 8);
    ASSERT_INT(sim->cloud->peak, 3);
}

static void test_anywhere_takes_what_each_offer_has(void)
{
    for (int64_t batch_max = 1; batch_max <= 100; batch_max *= 100) {
        AUTO(sim) sim = sim_new(1);

        sim->cloud->alpha.ops.batch_max = batch_max;
        sim_offer(sim->cloud, "east-a")->stock = 3;
        sim_offer(sim->cloud, "east-b")->stock = 1;
        ASSERT_CONVERGED(sim_apply(sim, EVERYWHERE("nodes: 5, placement: anywhere")));
        ASSERT_FLEET("train/0@east-a train/1@east-a train/2@east-a train/3@east-b train/4@west-a");
        ASSERT_CALLS("* delete *", 0);
        ASSERT_CONTAINS(json_text(sim_side(sim->cloud, "firewall train@east")->rules),
                        "all 0-0 240.0.0.4/32");
        ASSERT_SETTLED(EVERYWHERE("nodes: 5, placement: anywhere"));
    }
}

static void test_anywhere_releases_only_the_node_that_failed(void)
{
    AUTO(sim) sim = sim_new(1);

    script(sim, "east-a", SIM_NEVER_BOOTS)->spared = 2;
    ASSERT_CONVERGED(sim_apply(sim, TRAIN("nodes: 3, placement: anywhere")));
    ASSERT_FLEET("train/0@east-a train/1@east-a train/2@east-b");
    ASSERT_INT(sim->cloud->instances->len, 4);
}

static void test_anywhere_keeps_what_it_could_get(void)
{
    AUTO(sim) sim = sim_new(1);

    sell_out(sim);
    script(sim, "east-a", SIM_BOOTS)->stock = 2;
    ASSERT_UNFINISHED(sim_apply(sim, TRAIN("nodes: 3, placement: anywhere")));
    ASSERT_REPORTS("no offer could give 1 node:");
    ASSERT_FLEET("train/0@east-a train/1@east-a");
    sim_heal(sim);
    ASSERT_CONVERGED(sim_apply(sim, TRAIN("nodes: 3, placement: anywhere")));
    ASSERT_INT(sim->cloud->instances->len, 3);
}

static void test_growth_and_repair_stay_where_the_cluster_is(void)
{
    AUTO(sim) sim = sim_new(1);

    script(sim, "east-a", SIM_REFUSES);
    ASSERT_CONVERGED(sim_apply(sim, EVERYWHERE("nodes: 2")));
    sim_heal(sim);
    sim_delete(sim->cloud, "train/0");
    ASSERT_CONVERGED(sim_apply(sim, EVERYWHERE("nodes: 3")));
    ASSERT_FLEET("train/0@east-b train/1@east-b train/2@east-b");

    script(sim, "east-b", SIM_REFUSES);
    ASSERT_UNFINISHED(sim_apply(sim, EVERYWHERE("nodes: 4"), .yes = true));
    ASSERT_REPORTS("new nodes must join the others in east-b");
    ASSERT_FLEET("train/0@east-b train/1@east-b train/2@east-b");
}

static void test_a_cluster_outside_the_default_region_is_repaired_there(void)
{
    AUTO(sim) sim = sim_with(TRAIN("nodes: 2, regions: [west]"));

    sim_delete(sim->cloud, "train/0");
    ASSERT_CONVERGED(sim_apply(sim, TRAIN("nodes: 2")));
    ASSERT_FLEET("train/0@west-a train/1@west-a");
}

static void look_while_waiting(struct sim *sim)
{
    ASSERT_FLEET("");
    ASSERT_CONVERGED(sim_gc(sim, NULL));
    sim_status(sim, NULL);
    ASSERT_TEXT(sim_field(sim, "train", "state"), "waiting");
    ASSERT_CONTAINS(sim_field(sim, "train", "reason"), "sold out");
    ASSERT_INT(sim->last->before.microusd, 0);
    sim_heal(sim);
}

static void test_waiting_for_capacity_holds_no_node_and_no_lock(void)
{
    AUTO(sim) sim = sim_new(1);

    sim->cloud->alpha.ops.batch_max = 1;
    sell_out(sim);
    script(sim, "east-a", SIM_BOOTS)->stock = 1;
    ASSERT_CONVERGED(sim_apply(sim, TRAIN("nodes: 2, wait_for_capacity: 2h"),
                               .at = { "unlock", 12 }, .meddle = look_while_waiting));
    ASSERT_INT(sim->runs->len, 3);
    ASSERT_FLEET("train/0@east-a train/1@east-a");
}

static void test_waiting_for_capacity_has_an_end(void)
{
    AUTO(sim) sim = sim_new(1);

    sell_out(sim);
    ASSERT_UNFINISHED(sim_apply(sim, TRAIN("wait_for_capacity: 10m")));
    ASSERT_REPORTS("alpha east-b h100: sold out");
    CU_ASSERT(sim->last->took_ms >= MINUTES(10) && sim->last->took_ms < MINUTES(12));
}

static void test_bad_credentials_are_not_waited_out(void)
{
    AUTO(sim) sim = sim_new(1);

    sim_fault(sim, "* create *", ERR_CREDENTIALS);
    ASSERT_UNFINISHED(sim_apply(sim, TRAIN("wait_for_capacity: 1h")));
    ASSERT_CALLS("* create *", 1);
}

static void test_spot_auto_falls_back_on_demand(void)
{
    AUTO(sim) sim = sim_with(TRAIN("spot: auto"));

    ASSERT_FLEET("train/0@east-a spot");
    script(sim, "east-a spot", SIM_REFUSES);
    sim_preempt(sim->cloud, "train/0");
    ASSERT_CONVERGED(sim_apply(sim, TRAIN("spot: auto")));
    ASSERT_FLEET("train/0@east-a");
}

const struct test tests[] = {
    { TEST(test_transient_errors_are_repeated) },
    { TEST(test_repeats_have_a_budget) },
    { TEST(test_retry_after_is_honoured) },
    { TEST(test_throttling_pauses_the_whole_account) },
    { TEST(test_the_vendors_pace_is_kept) },
    { TEST(test_a_throttled_listing_strands_no_node) },
    { TEST(test_an_outage_during_a_boot_gives_nothing_up) },
    { TEST(test_a_create_whose_reply_is_lost_is_adopted) },
    { TEST(test_a_create_that_never_arrived_is_sent_again_after_the_lag) },
    { TEST(test_a_token_covers_a_listing_that_lags_too_long) },
    { TEST(test_a_twin_that_turns_up_too_late_is_swept) },
    { TEST(test_a_failed_attempt_is_gone_before_the_next_offer) },
    { TEST(test_quota_skips_the_region) },
    { TEST(test_unavailable_goes_straight_to_the_next_offer) },
    { TEST(test_credentials_and_bad_requests_end_a_provider) },
    { TEST(test_bad_credentials_are_named_and_make_nothing) },
    { TEST(test_failover_crosses_zones_regions_and_providers_in_order) },
    { TEST(test_when_every_offer_fails_each_is_listed) },
    { TEST(test_a_machine_that_nobody_sells_is_refused) },
    { TEST(test_a_region_that_hangs_is_passed_over) },
    { TEST(test_a_region_whose_creates_hang_is_passed_over) },
    { TEST(test_a_create_in_doubt_is_never_guessed_at) },
    { TEST(test_together_releases_a_partial_cluster) },
    { TEST(test_anywhere_takes_what_each_offer_has) },
    { TEST(test_anywhere_releases_only_the_node_that_failed) },
    { TEST(test_anywhere_keeps_what_it_could_get) },
    { TEST(test_growth_and_repair_stay_where_the_cluster_is) },
    { TEST(test_a_cluster_outside_the_default_region_is_repaired_there) },
    { TEST(test_waiting_for_capacity_holds_no_node_and_no_lock) },
    { TEST(test_waiting_for_capacity_has_an_end) },
    { TEST(test_bad_credentials_are_not_waited_out) },
    { TEST(test_spot_auto_falls_back_on_demand) },
    { 0 },
};
