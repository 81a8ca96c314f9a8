/*
 * test_launch.c - from a file to ready nodes, and what changes them afterwards in place.
 */
#include "tests/support/sim_assert.h"

#include <string.h>

#define TWO "train/0@east-a train/1@east-a"

static const json_object *config_of(const struct sim *sim, const char *node)
{
    return sim_node(sim->cloud, node)->agent.config;
}

static const json_object *peer_of(const struct sim *sim, const char *node, size_t rank)
{
    return json_object_array_get_idx(json_get(config_of(sim, node), "peers"), rank);
}

static unsigned setup_runs(const struct sim *sim, const char *node)
{
    return sim_node(sim->cloud, node)->agent.setup_runs;
}

static bool journal_holds(const struct sim *sim, const char *text)
{
    g_autoptr(GBytes) bytes = sim_journal(sim);

    return memmem(g_bytes_get_data(bytes, NULL), g_bytes_get_size(bytes), text, strlen(text));
}

static void test_a_launch_goes_through_its_states(void)
{
    static const char *const states[] = { "planned",     "creating", "booting", "waiting",
                                          "configuring", "checking", "ready" };
    AUTO(sim) sim = sim_new(1);
    const char *rest;

    ASSERT_CONVERGED(sim_apply(sim, TRAIN("nodes: 2")));
    ASSERT_ACTIONS("create train/0, create train/1");
    ASSERT_FLEET(TWO);
    ASSERT_SIDES("firewall train@east, key@east");
    ASSERT_CALLS("* create *", 1);
    CU_ASSERT(sim_precedes(sim, "journal*train/0=creating*", "* create *"));
    CU_ASSERT(sim_precedes(sim, "journal*train=preparing*", "* firewall *"));
    rest = sim->last->events->str;
    for (size_t i = 0; i < G_N_ELEMENTS(states) && rest; i++) {
        g_autofree char *line = g_strdup_printf("cluster/train/0 %s\n", states[i]);

        ASSERT_CONTAINS(rest, line);
        rest = strstr(rest, line);
    }
    sim_status(sim, NULL);
    ASSERT_TEXT(sim_field(sim, "train", "state"), "ready");
    ASSERT_TEXT(sim_field(sim, "train/1", "state"), "ready");
    ASSERT_TEXT(sim_field(sim, "train/1", "instance_id"), sim_node(sim->cloud, "train/1")->id);
    ASSERT_INT(sim->last->before.microusd, DOLLARS(48));
}

static void test_a_matching_node_is_reused(void)
{
    AUTO(sim) sim = sim_with(TRAIN("nodes: 2, setup: make"));

    ASSERT_SETTLED(TRAIN("nodes: 2, setup: make"));
    ASSERT_CALLS("journal*", 0);
    ASSERT_CALLS("agent *", sim_count(sim, "agent * hello"));
}

static void test_a_vendor_that_needs_a_call_for_everything(void)
{
    AUTO(sim) sim = sim_with(TRAIN_ON_BETA("nodes: 2"));

    ASSERT_CALLS("* create *", 2);
    ASSERT_CALLS("* address *", 2);
    ASSERT_SIDES("address train@south, address train@south, disk train@south, disk train@south, "
                 "firewall train@south, key@south");
    ASSERT_SETTLED(TRAIN_ON_BETA("nodes: 2"));
}

static void test_listings_in_small_pages_miss_nothing(void)
{
    AUTO(sim) sim = sim_new(1);

    sim->cloud->page_size = 2;
    ASSERT_CONVERGED(sim_apply(sim, TRAIN_ON_BETA("nodes: 5")));
    ASSERT_SETTLED(TRAIN_ON_BETA("nodes: 5"));
    ASSERT_CALLS("* list", 3);
    ASSERT_INT(sim->cloud->instances->len, 5);
}

static void test_a_listing_that_loses_a_page_says_nothing(void)
{
    AUTO(sim) sim = sim_with(TRAIN("nodes: 3"));

    sim->cloud->page_size = 2;
    sim_fault(sim, "* list", ERR_TRANSIENT, .after = 1);
    ASSERT_UNFINISHED(sim_apply(sim, TRAIN("nodes: 3"), .yes = true));
    ASSERT_INT(sim_changes(sim), 0);
    ASSERT_ACTIONS("");
}

static void test_a_new_instance_that_is_not_listed_yet_is_not_missing(void)
{
    AUTO(sim) sim = sim_new(1);

    sim_lag(&sim->cloud->alpha, MINUTES(2));
    ASSERT_CONVERGED(sim_apply(sim, TRAIN("nodes: 2")));
    ASSERT_INT(sim->cloud->instances->len, 2);
}

static void test_a_new_node_that_drops_out_of_a_listing_is_not_missing(void)
{
    AUTO(sim) sim = sim_new(1);

    sim_lag(&sim->cloud->alpha, MINUTES(2));
    ASSERT_CONVERGED(sim_apply(sim, TRAIN("nodes: 2")));
    sim_node(sim->cloud, "train/1")->listed_ms = sim->cloud->now_ms + SECONDS(3);
    ASSERT_SETTLED(TRAIN("nodes: 2"));
}

static void test_a_feature_that_the_provider_lacks_is_refused_first(void)
{
    AUTO(sim) sim = sim_with(TRAIN_ON_BETA("nodes: 1"));
    g_autoptr(GBytes) before = sim_journal(sim), after = NULL;

    ASSERT_VERDICT(sim_apply(sim, TRAIN_ON_BETA("fabric: rdma"), .yes = true), VERDICT_ERROR);
    ASSERT_REPORTS("provider beta does not support `fabric`");
    ASSERT_CALLS("*", 0);
    after = sim_journal(sim);
    CU_ASSERT(g_bytes_equal(before, after));
}

static void test_a_key_that_cannot_be_used_is_refused_before_any_create(void)
{
    AUTO(sim) sim = sim_new(1);

    ASSERT_VERDICT(sim_apply(sim, TRAIN("ssh: {key_file: ~/absent}")), VERDICT_ERROR);
    ASSERT_REPORTS("absent");
    ASSERT_CALLS("*", 0);
}

static void test_a_misspelt_field_is_refused_before_any_call(void)
{
    AUTO(sim) sim = sim_new(1);

    ASSERT_VERDICT(sim_apply(sim, TRAIN("node: 2")), VERDICT_ERROR);
    ASSERT_REPORTS("nodes");
    ASSERT_CALLS("*", 0);
}

static void test_each_node_learns_its_rank_and_its_peers(void)
{
    AUTO(sim) sim = sim_with(CLUSTERS ALPHA("serve", "nodes: 1") ALPHA("train", "nodes: 3"));
    const json_object *config = config_of(sim, "train/2");
    const struct sim_instance *master = sim_node(sim->cloud, "train/0");
    g_autofree char *address = sim_instance_address(master, false);

    ASSERT_INT(json_get_int(config, "rank"), 2);
    ASSERT_INT(json_get_int(config, "gpus_per_node"), 8);
    ASSERT_INT(json_length(json_get(config, "peers")), 3);
    ASSERT_TEXT(json_get_string(peer_of(sim, "train/2", 0), "address"), address);
    ASSERT_CONTAINS(json_get_string(peer_of(sim, "train/2", 0), "host_key"), master->id);
    CU_ASSERT(json_object_equal(json_get(config, "peer_key"),
                                json_get(config_of(sim, "train/0"), "peer_key")));
    CU_ASSERT(!json_object_equal(json_get(config, "peer_key"),
                                 json_get(config_of(sim, "serve/0"), "peer_key")));
}

static void test_growing_keeps_ranks_and_tells_the_old_nodes(void)
{
    AUTO(sim) sim = sim_with(TRAIN("nodes: 2, setup: make"));

    ASSERT_CONVERGED(sim_apply(sim, TRAIN("nodes: 4, setup: make")));
    ASSERT_ACTIONS("create train/2, create train/3");
    ASSERT_INT(sim->cloud->instances->len, 4);
    ASSERT_INT(json_length(json_get(config_of(sim, "train/0"), "peers")), 4);
    ASSERT_INT(setup_runs(sim, "train/0"), 1);
    ASSERT_INT(setup_runs(sim, "train/3"), 1);
    ASSERT_SETTLED(TRAIN("nodes: 4, setup: make"));
}

static void test_shrinking_removes_the_highest_ranks(void)
{
    AUTO(sim) sim = sim_with(TRAIN("nodes: 4"));

    ASSERT_CONVERGED(sim_apply(sim, TRAIN("nodes: 2"), .yes = true));
    ASSERT_ACTIONS("delete train/2, delete train/3");
    ASSERT_FLEET(TWO);
    ASSERT_SIDES("firewall train@east, key@east");
    ASSERT_INT(json_length(json_get(config_of(sim, "train/0"), "peers")), 2);
    ASSERT_SETTLED(TRAIN("nodes: 2"));
}

static void test_a_cluster_of_no_nodes_costs_nothing(void)
{
    AUTO(sim) sim = sim_with(TRAIN("nodes: 2"));

    ASSERT_CONVERGED(sim_apply(sim, TRAIN("nodes: 0"), .yes = true));
    ASSERT_FLEET("");
    ASSERT_SIDES("");
    ASSERT_SETTLED(TRAIN("nodes: 0"));
}

static void test_setup_runs_once_and_again_when_its_text_changes(void)
{
    AUTO(sim) sim = sim_with(TRAIN("nodes: 2, setup: make"));

    ASSERT_CONVERGED(sim_apply(sim, TRAIN("nodes: 2, setup: make, env: {RATE: 2}")));
    ASSERT_INT(setup_runs(sim, "train/1"), 1);
    ASSERT_CONVERGED(sim_apply(sim, TRAIN("nodes: 2, setup: make all, env: {RATE: 2}")));
    ASSERT_ACTIONS("update train");
    ASSERT_INT(setup_runs(sim, "train/0"), 2);
    ASSERT_INT(setup_runs(sim, "train/1"), 2);
    ASSERT_INT(sim->cloud->instances->len, 2);
}

static void test_a_long_setup_is_waited_for(void)
{
    AUTO(sim) sim = sim_new(1);

    sim->cloud->setup_ms = HOURS(2);
    ASSERT_CONVERGED(sim_apply(sim, TRAIN("setup: make")));
    CU_ASSERT(sim->last->took_ms > HOURS(2));
    ASSERT_INT(setup_runs(sim, "train/0"), 1);
}

static void test_a_failed_setup_keeps_its_node_for_the_next_apply(void)
{
    AUTO(sim) sim = sim_new(1);

    sim->cloud->setup_status = 3;
    ASSERT_UNFINISHED(sim_apply(sim, TRAIN("nodes: 2, setup: make")));
    ASSERT_REPORTS("setup exited with status 3; the node is kept and costs $24.00/h");
    ASSERT_REPORTS("| pip: no such package");
    ASSERT_FLEET(TWO);
    ASSERT_CALLS("* create *", 1);
    ASSERT_INT(setup_runs(sim, "train/0"), 1);
    sim_status(sim, NULL);
    ASSERT_TEXT(sim_field(sim, "train/0", "state"), "failed");

    ASSERT_UNFINISHED(sim_apply(sim, TRAIN("nodes: 2, setup: make")));
    ASSERT_INT(setup_runs(sim, "train/0"), 2);
    sim_heal(sim);
    ASSERT_CONVERGED(sim_apply(sim, TRAIN("nodes: 2, setup: make")));
    ASSERT_INT(setup_runs(sim, "train/0"), 3);
    ASSERT_INT(sim->cloud->instances->len, 2);
    sim_status(sim, NULL);
    ASSERT_TEXT(sim_field(sim, "train", "state"), "ready");
}

static void test_a_changed_setup_that_fails_runs_once(void)
{
    AUTO(sim) sim = sim_with(TRAIN("nodes: 2, setup: make"));

    sim->cloud->setup_status = 3;
    ASSERT_UNFINISHED(sim_apply(sim, TRAIN("nodes: 2, setup: make all")));
    ASSERT_REPORTS("cluster/train/1: setup exited with status 3");
    ASSERT_INT(setup_runs(sim, "train/1"), 2);
    ASSERT_FLEET(TWO);
}

static void test_a_setup_that_outlives_its_run_is_not_started_again(void)
{
    AUTO(sim) sim = sim_with(TRAIN("setup: make"));

    sim_apply(sim, TRAIN("setup: make all"), .crash_after = { "agent * setup" });
    ASSERT_CONVERGED(sim_apply(sim, TRAIN("setup: make all")));
    ASSERT_INT(setup_runs(sim, "train/0"), 2);
}

static void test_a_node_that_lacks_a_gpu_is_not_ready(void)
{
    AUTO(sim) sim = sim_new(1);

    sim_offer(sim->cloud, "east-a")->behaviour = SIM_LACKS_A_GPU;
    ASSERT_UNFINISHED(sim_apply(sim, TRAIN("nodes: 1")));
    ASSERT_REPORTS("the spec asks for H100:8, but nvidia-smi shows 7 H100");
    ASSERT_UNFINISHED(sim_apply(sim, TRAIN("nodes: 1")));
    ASSERT_FLEET("train/0@east-a");
}

static void test_wait_for_running_contacts_no_node(void)
{
    AUTO(sim) sim = sim_with(TRAIN("nodes: 2, wait_for: running"));

    ASSERT_CALLS("agent *", 0);
    ASSERT_SETTLED(TRAIN("nodes: 2, wait_for: running"));
    ASSERT_CALLS("agent *", 0);
    ASSERT_CONVERGED(sim_apply(sim, TRAIN("nodes: 2")));
    ASSERT_INT(json_length(json_get(config_of(sim, "train/0"), "peers")), 2);
    ASSERT_SETTLED(TRAIN("nodes: 2"));
}

static void test_secrets_reach_the_nodes_and_nothing_else(void)
{
    const char *yaml = TRAIN("secrets: [TOKEN], env: {RATE: plain-value}");
    AUTO(sim) sim = sim_new(1);

    g_setenv("TOKEN", "first-secret", true);
    ASSERT_CONVERGED(sim_apply(sim, yaml));
    g_setenv("TOKEN", "second-secret", true);
    ASSERT_CONVERGED(sim_apply(sim, TRAIN("secrets: [TOKEN], env: {RATE: other-value}")));
    ASSERT_PLAN_SAYS("secrets.TOKEN");
    ASSERT_PLAN_SAYS("env.RATE");
    ASSERT_TEXT(json_get_string(json_get(config_of(sim, "train/0"), "secrets"), "TOKEN"),
                "second-secret");
    EACH(const struct sim_run, run, sim->runs) {
        CU_ASSERT(!strstr(run->plan->str, "-secret") && !strstr(run->events->str, "-secret"));
        CU_ASSERT(!strstr(run->plan->str, "-value"));
    }
    CU_ASSERT(journal_holds(sim, "TOKEN"));
    CU_ASSERT(!journal_holds(sim, "first-secret") && !journal_holds(sim, "second-secret"));
}

static void test_the_cloud_key_is_not_stored(void)
{
    AUTO(sim) sim = sim_new(1);

    g_setenv("SIM_KEY", "main:cloud-key", true);
    ASSERT_CONVERGED(sim_apply(sim, TRAIN_ON_BETA("nodes: 1")));
    CU_ASSERT(!journal_holds(sim, "cloud-key"));
}

static void test_a_new_agent_is_installed(void)
{
    AUTO(sim) sim = sim_with(TRAIN("setup: make"));

    sim->cloud->agent_digest = "agent-2";
    ASSERT_CONVERGED(sim_apply(sim, TRAIN("setup: make")));
    ASSERT_TEXT(sim_node(sim->cloud, "train/0")->agent.digest, "agent-2");
    ASSERT_INT(setup_runs(sim, "train/0"), 1);
}

static void test_a_changed_host_key_is_an_error_until_it_is_forgotten(void)
{
    AUTO(sim) sim = sim_with(TRAIN("nodes: 2"));

    sim_node(sim->cloud, "train/1")->agent.host_key++;
    ASSERT_UNFINISHED(sim_apply(sim, TRAIN("nodes: 2"), .yes = true));
    ASSERT_REPORTS("the host key of gpuprov-alpha-i-1 has changed");
    ASSERT_INT(sim_changes(sim), 0);
    ASSERT_CONVERGED(sim_apply(sim, TRAIN("nodes: 2"), .forget_key = "gpuprov-alpha-i-1"));
    ASSERT_TEXT(json_get_string(peer_of(sim, "train/0", 1), "host_key"), "ssh-ed25519 i-1-1");
    ASSERT_SETTLED(TRAIN("nodes: 2"));
}

static void test_a_host_key_goes_with_its_instance(void)
{
    AUTO(sim) sim = sim_with(TRAIN("nodes: 2"));

    ASSERT_CONVERGED(sim_apply(sim, TRAIN("nodes: 1"), .yes = true));
    ASSERT_VERDICT(sim_apply(sim, TRAIN("nodes: 1"), .forget_key = "gpuprov-alpha-i-1"),
                   VERDICT_ERROR);
    ASSERT_REPORTS("no host key is pinned for gpuprov-alpha-i-1");
}

static void test_the_same_seed_gives_the_same_run(void)
{
    AUTO(sim) one = sim_with(TRAIN_ON_BETA("nodes: 3, setup: make"));
    AUTO(sim) two = sim_with(TRAIN_ON_BETA("nodes: 3, setup: make"));

    ASSERT_TEXT(one->last->events->str, two->last->events->str);
    ASSERT_INT(one->last->took_ms, two->last->took_ms);
}

const struct test tests[] = {
    { TEST(test_a_launch_goes_through_its_states) },
    { TEST(test_a_matching_node_is_reused) },
    { TEST(test_a_vendor_that_needs_a_call_for_everything) },
    { TEST(test_listings_in_small_pages_miss_nothing) },
    { TEST(test_a_listing_that_loses_a_page_says_nothing) },
    { TEST(test_a_new_instance_that_is_not_listed_yet_is_not_missing) },
    { TEST(test_a_new_node_that_drops_out_of_a_listing_is_not_missing) },
    { TEST(test_a_feature_that_the_provider_lacks_is_refused_first) },
    { TEST(test_a_key_that_cannot_be_used_is_refused_before_any_create) },
    { TEST(test_a_misspelt_field_is_refused_before_any_call) },
    { TEST(test_each_node_learns_its_rank_and_its_peers) },
    { TEST(test_growing_keeps_ranks_and_tells_the_old_nodes) },
    { TEST(test_shrinking_removes_the_highest_ranks) },
    { TEST(test_a_cluster_of_no_nodes_costs_nothing) },
    { TEST(test_setup_runs_once_and_again_when_its_text_changes) },
    { TEST(test_a_long_setup_is_waited_for) },
    { TEST(test_a_failed_setup_keeps_its_node_for_the_next_apply) },
    { TEST(test_a_changed_setup_that_fails_runs_once) },
    { TEST(test_a_setup_that_outlives_its_run_is_not_started_again) },
    { TEST(test_a_node_that_lacks_a_gpu_is_not_ready) },
    { TEST(test_wait_for_running_contacts_no_node) },
    { TEST(test_secrets_reach_the_nodes_and_nothing_else) },
    { TEST(test_the_cloud_key_is_not_stored) },
    { TEST(test_a_new_agent_is_installed) },
    { TEST(test_a_changed_host_key_is_an_error_until_it_is_forgotten) },
    { TEST(test_a_host_key_goes_with_its_instance) },
    { TEST(test_the_same_seed_gives_the_same_run) },
    { 0 },
};
