/*
 * The template kind on the simulated cloud, whose nodes run the shipped manager.
 */
#include "tests/unit/test_declared.h"

static void test_it_is_put_on_every_node_and_follows_them(void)
{
    AUTO(sim) sim = sim_new(1);

    ASSERT_CONVERGED(sim_apply(sim, TWO TEMPLATE("pool: 3, setup: make")));
    ASSERT_ACTIONS("create train/0, create train/1, create template/box");
    ASSERT_TEXT(field_of(sim, "template/box", "warm"), "6");
    ASSERT_SETTLED(TWO TEMPLATE("pool: 3, setup: make"));

    ASSERT_CONVERGED(sim_apply(sim, TRAIN("nodes: 3") TEMPLATE("pool: 3, setup: make")));
    ASSERT_ACTIONS("create train/2, update template/box");
    ASSERT_CALLS("agent train/0 sandbox_template_put", 0);
    ASSERT_CONVERGED(sim_apply(sim, TRAIN("nodes: 3") TEMPLATE("pool: 1, setup: make"),
                               .replace = "train/1", .yes = true));
    ASSERT_TEXT(field_of(sim, "template/box", "warm"), "3");
    ASSERT_INT(sim->cloud->template_setups, 4);
}

static void test_replace_builds_it_again_and_keeps_its_sandboxes(void)
{
    const char *yaml = TWO TEMPLATE("setup: make") EVAL("");
    AUTO(sim) sim = sim_with(yaml);

    ASSERT_CONVERGED(sim_apply(sim, yaml, .replace = "template/box"));
    ASSERT_ACTIONS("update template/box");
    ASSERT_INT(sim->cloud->template_setups, 4);
    ASSERT_SETTLED(yaml);
}

static void test_a_failed_setup_shows_its_tail_and_holds_its_sandboxes(void)
{
    const char *yaml = TWO TEMPLATE("setup: make") EVAL("");
    AUTO(sim) sim = sim_new(1);

    sim->cloud->template_status = 3;
    ASSERT_UNFINISHED(sim_apply(sim, yaml));
    ASSERT_REPORTS("template/box: train/0: setup exited with status 3; its output ends:\n"
                   "pip: no such package\n(and 1 more like it)");
    ASSERT_CALLS("* sandbox_create", 0);
    ASSERT_INT(sim->cloud->template_setups, 2);
    ASSERT_TEXT(field_of(sim, "template/box", "state"), "failed");
    sim->cloud->template_status = 0;
    ASSERT_CONVERGED(sim_apply(sim, yaml));
    ASSERT_SANDBOXES("eval/0@0");
}

static void test_what_a_node_cannot_run_is_refused_by_the_plan(void)
{
    AUTO(sim) sim = sim_with(GROUP(""));

    sim->cloud->disk_problem = "disk needs a quota; turn it on";
    ASSERT_UNFINISHED(sim_plan(sim, TWO TEMPLATE("disk: 1G") EVAL("")));
    ASSERT_ACTIONS("update template/box (refused), replace sandbox/eval/0 (refused)");
    ASSERT_PLAN_SAYS("train/0 cannot run it: disk needs a quota; turn it on");
    ASSERT_UNFINISHED(sim_apply(sim, GROUP("gpus: 9"), .yes = true));
    ASSERT_REPORTS("cannot run it: gpus: 9 asked for, and this node has 8");
    ASSERT_CALLS("* sandbox_delete", 0);
    ASSERT_SANDBOXES("eval/0@0");
}

static void test_removal_counts_sandboxes_and_needs_approval_for_them(void)
{
    AUTO(sim) sim = sim_with(TWO TEMPLATE("pool: 2"));

    MEDDLE("train/1", "create", "{'template': 'box', 'id': 'mine'}");
    ASSERT_CONVERGED(sim_apply(sim, GROUP("count: 2")));
    ASSERT_UNFINISHED(sim_apply(sim, TWO, .approve = "template"));
    ASSERT_PLAN_SAYS("it is no longer in the spec; it has 3 sandboxes");
    ASSERT_SANDBOXES("eval/0@0 eval/1@1 mine@1");
    ASSERT_CONVERGED(sim_apply(sim, TWO TEMPLATE(""), .approve = "sandbox"));
    ASSERT_SANDBOXES("mine@1");
    ASSERT_UNFINISHED(sim_apply(sim, TWO));
    ASSERT_LEFT("delete template/box (approval)");
    ASSERT_CONVERGED(sim_apply(sim, TWO, .approve = "sandbox"));
    ASSERT_SANDBOXES("");
    ASSERT_SETTLED(TWO);
    ASSERT_CALLS("* sandbox_*", 0);
}

static void create_one(struct sim *sim)
{
    MEDDLE("train/0", "create", "{'template': 'box', 'id': 'late'}");
}

static void test_an_empty_one_goes_unasked_but_takes_no_latecomer(void)
{
    AUTO(sim) sim = sim_with(TWO TEMPLATE("pool: 2"));

    ASSERT_UNFINISHED(
        sim_apply(sim, TWO, .at = { "* sandbox_template_delete" }, .meddle = create_one));
    ASSERT_ACTIONS("delete template/box");
    ASSERT_SANDBOXES("late@0");
    MEDDLE("train/0", "delete", "{'all': true}");
    ASSERT_CONVERGED(sim_apply(sim, TWO));
}

static void test_it_moves_to_another_cluster(void)
{
    const char *yaml = TWO ALPHA("serve", "nodes: 1") TEMPLATE_ON("serve", "image: host") EVAL("");
    AUTO(sim) sim = sim_with(GROUP(""));
    g_autoptr(json_object) left = NULL;

    ASSERT_UNFINISHED(sim_apply(sim, yaml));
    ASSERT_LEFT("delete template/box (approval), replace sandbox/eval/0 (approval)");
    ASSERT_CONVERGED(sim_apply(sim, yaml, .terminal = SIM_SAYS_YES));
    ASSERT_TEXT(field_of(sim, "sandbox/eval/0", "node"), "serve/0");
    left = sim_sandboxes_call(sim->cloud, "train/0", "template_list", "{}");
    ASSERT_INT(json_length(json_get(left, "templates")), 0);
}

static void test_mistakes_are_found_offline(void)
{
    static const char *const examples[][2] = {
        { TWO TEMPLATE_ON("trian", "image: host"),
          "unknown cluster `trian`; did you mean `train`" },
        { TWO EVAL(""), "unknown template `box`; declare it under `templates`" },
        { TRAIN("wait_for: running") TEMPLATE(""), "a template needs the agents of train" },
        { TWO TEMPLATE_ON("train", "image: ./rootfs"), "rootfs does not exist" },
        { "owner: ci\n" TWO TEMPLATE("ttl: 1h") EVAL(""), "give it `ttl: off`" },
    };
    AUTO(sim) sim = sim_new(1);

    for (size_t i = 0; i < G_N_ELEMENTS(examples); i++) {
        ASSERT_VERDICT(sim_apply(sim, examples[i][0]), VERDICT_ERROR);
        ASSERT_REPORTS(examples[i][1]);
        ASSERT_CALLS("*", 0);
    }
}

const struct test tests[] = {
    { TEST(test_it_is_put_on_every_node_and_follows_them) },
    { TEST(test_replace_builds_it_again_and_keeps_its_sandboxes) },
    { TEST(test_a_failed_setup_shows_its_tail_and_holds_its_sandboxes) },
    { TEST(test_what_a_node_cannot_run_is_refused_by_the_plan) },
    { TEST(test_removal_counts_sandboxes_and_needs_approval_for_them) },
    { TEST(test_an_empty_one_goes_unasked_but_takes_no_latecomer) },
    { TEST(test_it_moves_to_another_cluster) },
    { TEST(test_mistakes_are_found_offline) },
    { 0 },
};
