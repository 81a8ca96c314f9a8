/*
 * Templates, their roots and their pools.
 */
#include "base/file.h"
#include "tests/support/manager_rig.h"
#include "tests/support/simclock.h"

static json_object *put(struct yard *yard, const char *name, const char *members)
{
    return yard_ok(
        yard, "template_put",
        yard_text(yard, "{'name':'%s','image':'/image','wait_ms':60000%s}", name, members));
}

static json_object *first_template(struct yard *yard)
{
    return json_at(json_get(yard_ok(yard, "template_list", "{}"), "templates"), 0);
}

static void test_a_root_is_shared_and_collected_when_unused(void)
{
    AUTO(yard) yard = yard_with_template("");

    yard_ok(yard, "template_put", "{'name':'u','image_digest':'sha256:/image'}");
    ASSERT_INT(yard->unpacks, 1);
    yard_ok(yard, "template_delete", "{'name':'u'}");
    yard_create(yard, "a", "");
    yard_ok(yard, "template_put", "{'name':'t','image':'/newer','wait_ms':1000}");
    yard_ok(yard, "stop", "{'all':true}");
    yard_run(yard, MINUTES(1));
    ASSERT_INT(yard_files(yard, "roots"), 2);
    yard_ok(yard, "start", "{'id':'a'}");
    yard_ok(yard, "delete", "{'all':true}");
    yard_run(yard, SECONDS(1));
    ASSERT_INT(yard_files(yard, "roots"), 1);
    ASSERT_INT(yard_count(yard, "root"), 1);
}

static void test_bad_templates_are_refused(void)
{
    AUTO(yard) yard = yard_new();

    CU_ASSERT(reply_marked(ASSERT_REFUSED(yard, CONTROLLER, "template_put",
                                          "{'name':'t','image_digest':'sha256:1'}",
                                          FAILED_PRECONDITION, "does not have the image"),
                           "need_image"));
    ASSERT_REFUSED(yard, OPERATOR, "template_put", "{'name':'t'}", INVALID_ARGUMENT, "give image");
    ASSERT_REFUSED(yard, OPERATOR, "template_put", "{'name':'../t','image':'host'}",
                   INVALID_ARGUMENT, "name must be");
    ASSERT_REFUSED(yard, OPERATOR, "template_put", "{'name':'t','image':'here'}", INVALID_ARGUMENT,
                   "absolute path");
    ASSERT_REFUSED(yard, OPERATOR, "template_put", "{'name':'t','image':'host','pool':1025}",
                   INVALID_ARGUMENT, "pool is over the limit of 1024");
    ASSERT_REFUSED(yard, OPERATOR, "template_put", "{'name':'t','image':'host','runtime':'kvm'}",
                   INVALID_ARGUMENT, "runtime: kvm is not");
    ASSERT_REFUSED(yard, OPERATOR, "template_put",
                   "{'name':'t','image':'host','defaults':{'gpus':3}}", FAILED_PRECONDITION,
                   "this node has 2");
    yard->disk_full = true;
    ASSERT_REFUSED(yard, OPERATOR, "template_put", "{'name':'t','image':'host'}", UNAVAILABLE,
                   "nothing was changed");
    ASSERT_TEXT(json_text(yard_ok(yard, "template_list", "{}")), "{\"templates\":[]}");
}

static void test_setup_runs_once_in_place_with_its_network(void)
{
    const char *setup = ",'setup':'make all','setup_network':'internet'";
    AUTO(yard) yard = yard_with_template("'pool':1");
    const char *builder;

    yard->runtime.command_ms = MINUTES(5);
    yard->runtime.output = "compiled";
    ASSERT_TEXT(json_get_string(put(yard, "t", setup), "state"), "building");
    builder = yard_in_state(yard, "running");
    CU_ASSERT(fake_box(&yard->runtime, builder)->in_place);
    ASSERT_TEXT(fake_box(&yard->runtime, builder)->command, "sh -e -c make all");
    ASSERT_TEXT(g_hash_table_lookup(yard->networks, builder), "internet");
    ASSERT_TEXT(yard_stored(yard, "sandbox", builder, "owner"), "template_manager");
    ASSERT_REFUSED(yard, OPERATOR, "create", "{'template':'t'}", UNAVAILABLE, "t is building");
    ASSERT_REFUSED(yard, OPERATOR, "exec", yard_text(yard, "{'id':'%s','argv':['ls']}", builder),
                   FAILED_PRECONDITION, "belongs to a template");
    yard_run(yard, MINUTES(5));
    ASSERT_INT(yard->runtime.done[FAKE_STOP], 1);
    yard_restart(yard);
    ASSERT_TEXT(json_get_string(put(yard, "u", setup), "tail"), "compiled");
    ASSERT_TEXT(json_get_string(first_template(yard), "state"), "ready");
    ASSERT_INT(yard->unpacks, 2);
    ASSERT_INT(yard_files(yard, "boxes"), 0);
    CU_ASSERT(!fake_box(&yard->runtime, yard_create(yard, "a", ""))->in_place);
}

static void test_a_failed_build_is_reported_and_can_be_retried(void)
{
    AUTO(yard) yard = yard_with_template("'pool':1");
    const json_object *view;

    yard->runtime.status = 2;
    yard->runtime.output = "no such package";
    view = put(yard, "t", ",'setup':'make','pool':1");
    ASSERT_TEXT(json_get_string(view, "failure"), "setup exited with status 2");
    ASSERT_TEXT(json_get_string(view, "tail"), "no such package");
    yard_run(yard, SECONDS(1));
    ASSERT_REFUSED(yard, OPERATOR, "create", "{'template':'t'}", FAILED_PRECONDITION, "status 2");
    ASSERT_INT(yard_files(yard, "boxes"), 0);
    yard->runtime.status = 0;
    ASSERT_TEXT(json_get_string(put(yard, "t", ",'setup':'make'"), "state"), "failed");
    yard->unpack_failure = "a bad layer";
    ASSERT_TEXT(json_get_string(put(yard, "t", ",'setup':'make','retry':true"), "failure"),
                "a bad layer");
    yard->unpack_failure = NULL;
    yard->runtime.failures[FAKE_START] = 1;
    ASSERT_TEXT(json_get_string(put(yard, "t", ",'setup':'make','retry':true"), "failure"),
                "the runtime failed");
    yard->runtime.command_ms = DAYS(1);
    put(yard, "t", ",'setup':'make','retry':true");
    yard_run(yard, HOURS(7));
    ASSERT_CONTAINS(json_get_string(first_template(yard), "failure"), "waited 6h for setup");
    yard->runtime.command_ms = 0;
    ASSERT_TEXT(json_get_string(put(yard, "t", ",'setup':'make','retry':true"), "state"), "ready");
}

static void test_a_build_cut_short_begins_again_from_nothing(void)
{
    AUTO(yard) yard = yard_new();
    const char *image = yard_text(yard, "%s/sent.tar", unit_directory());
    const char *params =
        yard_text(yard, "{'name':'t','image':'%s','consume':true,'setup':'make'}", image);
    struct error err = { 0 };

    file_write(image, "layers", -1, 0600, &err);
    yard->runtime.command_ms = MINUTES(1);
    yard->runtime.output = "once";
    yard_ok(yard, "template_put", params);
    yard_run(yard, SECONDS(30));
    yard_restart(yard);
    yard_run(yard, MINUTES(2));
    ASSERT_INT(yard->unpacks, 2);
    ASSERT_TEXT(json_get_string(first_template(yard), "state"), "ready");
    ASSERT_TEXT(json_get_string(first_template(yard), "tail"), "once");
    CU_ASSERT(!g_file_test(image, G_FILE_TEST_EXISTS));
    file_write(image, "layers", -1, 0600, &err);
    yard_ok(yard, "template_put", params);
    CU_ASSERT(!g_file_test(image, G_FILE_TEST_EXISTS));
}

static void test_deleting_a_template(void)
{
    AUTO(yard) yard = yard_with_template("'pool':2");

    yard_create(yard, "a", "'boot':'cold'");
    yard_create(yard, "b", "'boot':'cold','declared':{}");
    ASSERT_CONTAINS(json_text(first_template(yard)), "\"warm\":2,\"sandboxes\":2,\"undeclared\":1");
    ASSERT_REFUSED(yard, CONTROLLER, "template_delete", "{'name':'t'}", FAILED_PRECONDITION,
                   "still has sandboxes (2)");
    yard->runtime.failures[FAKE_DESTROY] = 20;
    ASSERT_REPLY(yard_call(yard, ROLE_OPERATOR, "template_delete", "{'name':'t','force':true}"),
                 INTERNAL, "is quarantined");
    ASSERT_REFUSED(yard, OPERATOR, "create", "{'template':'t'}", FAILED_PRECONDITION,
                   "is deleting");
    ASSERT_REFUSED(yard, OPERATOR, "template_put", "{'name':'t','image':'host'}", UNAVAILABLE,
                   "is being deleted");
    yard_ok(yard, "template_delete", "{'name':'t','force':true}");
    ASSERT_INT(yard_files(yard, "boxes") + yard_files(yard, "roots"), 0);

    yard->runtime.command_ms = HOURS(1);
    put(yard, "t", ",'setup':'make'");
    yard_ok(yard, "template_delete", "{'name':'t'}");
    CU_ASSERT(loop_now_ms(yard->site.loop) < SIMCLOCK_START_MS + MINUTES(10));
    ASSERT_INT(yard_files(yard, "boxes") + yard_files(yard, "roots"), 0);
    ASSERT_INT(
        yard_count(yard, "sandbox") + yard_count(yard, "template") + yard_count(yard, "root"), 0);
}

static void test_one_claim_takes_one_clone_oldest_first(void)
{
    AUTO(yard) yard = yard_with_template("'pool':3");
    const char *oldest = yard_in_state(yard, "warm");
    unsigned commits = yard->commits;
    struct reply *replies[8];

    ASSERT_TEXT(yard_create(yard, "first", ""), oldest);
    ASSERT_INT(yard->commits, commits + 1);
    for (int i = 0; i < 8; i++)
        replies[i] = yard_send(yard, ROLE_OPERATOR, "create",
                               yard_text(yard, "{'template':'t','id':'s%d'}", i % 4));
    for (int i = 0; i < 8; i++) {
        const json_object *sandbox = yard_await(yard, replies[i])->body;

        ASSERT_TEXT(json_get_string(sandbox, "boot"), i % 4 < 2 ? "pool" : "cold");
        ASSERT_TEXT(yard_stored(yard, "sandbox", json_get_string(sandbox, "uid"), "id"),
                    yard_text(yard, "s%d", i % 4));
    }
    ASSERT_REFUSED(yard, OPERATOR, "create", "{'template':'t','boot':'pool'}", RESOURCE_EXHAUSTED,
                   "no warm clone");
    yard_ok(yard, "delete", "{'all':true}");
    yard_run(yard, SECONDS(1));
    CU_ASSERT(!fake_box(&yard->runtime, oldest));
    ASSERT_INT(yard_count(yard, "sandbox"), 3);
    ASSERT_INT(yard->runtime.done[FAKE_START], 8);
}

static void test_a_pool_serves_only_its_own_shape(void)
{
    static const char *const others[] = {
        "'cpus':1", "'memory':'1GiB'", "'pids':50",
        "'gpus':1", "'disk':'1GiB'",   "'mounts':[{'source':'/a','dest':'/a'}]"
    };
    AUTO(yard) yard = yard_with_template("'pool':1");
    const char *uid;

    for (size_t i = 0; i < G_N_ELEMENTS(others); i++)
        ASSERT_REFUSED(yard, OPERATOR, "create",
                       yard_text(yard, "{'template':'t','boot':'pool','settings':{%s}}", others[i]),
                       FAILED_PRECONDITION, "has other limits");
    ASSERT_TEXT(yard_get(yard, yard_create(yard, "a", "'settings':{'cpus':1}"), "boot"), "cold");
    uid = yard_create(yard, "b",
                      "'boot':'pool','settings':{'command':['work']},"
                      "'network_policy':{'authority':'cluster','network':'internet'}");
    ASSERT_TEXT(fake_box(&yard->runtime, uid)->command, "keep never work");
    ASSERT_TEXT(g_hash_table_lookup(yard->networks, uid), "internet");
}

static void test_an_outdated_or_dead_clone_is_never_handed_out(void)
{
    static const char *const changes[] = { "'runtime':'crun'", "'defaults':{'env':{'A':'1'}}" };

    for (size_t i = 0; i < G_N_ELEMENTS(changes); i++) {
        AUTO(yard) yard = yard_with_template("'pool':1");
        const char *old = yard_in_state(yard, "warm");

        yard_send(
            yard, ROLE_OPERATOR, "template_put",
            yard_text(yard, "{'name':'t','image_digest':'sha256:/image','pool':1,%s}", changes[i]));
        ASSERT_TEXT(yard_get(yard, yard_create(yard, "a", ""), "boot"), "cold");
        yard_run(yard, SECONDS(1));
        CU_ASSERT(!fake_box(&yard->runtime, old));
        fake_box_end(fake_box(&yard->runtime, yard_in_state(yard, "warm")));
        ASSERT_TEXT(yard_get(yard, yard_create(yard, "b", ""), "boot"), "cold");
        yard_run(yard, SECONDS(1));
        ASSERT_TEXT(yard_get(yard, yard_create(yard, "c", ""), "boot"), "pool");
    }
}

static void test_resizing_a_pool_keeps_its_clones(void)
{
    AUTO(yard) yard = yard_with_template("'pool':3");
    const char *oldest = yard_in_state(yard, "warm");

    put(yard, "t", ",'pool':1");
    yard_run(yard, SECONDS(1));
    ASSERT_INT(yard_count(yard, "sandbox"), 1);
    ASSERT_TEXT(yard_in_state(yard, "warm"), oldest);
}

static void test_refilling_holds_off_after_a_claim_but_is_not_starved(void)
{
    AUTO(yard) yard = yard_with_template("'pool':40");

    for (int claim = 0; claim < 30; claim++) {
        yard_ok(yard, "create", "{'template':'t','boot':'pool'}");
        yard_run(yard, 10);
        if (claim == 20)
            ASSERT_INT(yard->runtime.done[FAKE_START], 40);
    }
    CU_ASSERT(yard->runtime.done[FAKE_START] > 50);
}

static void test_a_failing_pool_backs_off_and_says_why(void)
{
    AUTO(yard) yard = yard_with_template("'pool':2");

    yard->runtime.failures[FAKE_START] = 1000;
    yard_create(yard, "a", "");
    yard_run(yard, MINUTES(2));
    CU_ASSERT(yard->runtime.failures[FAKE_START] > 990);
    ASSERT_TEXT(json_get_string(first_template(yard), "failure"), "the runtime failed");
    yard->runtime.failures[FAKE_START] = 0;
    yard_run(yard, MINUTES(5));
    ASSERT_INT(json_get_int(first_template(yard), "warm"), 2);
    ASSERT_TEXT(json_get_string(first_template(yard), "failure"), NULL);
}

static void test_a_pool_makes_one_clone_at_a_time_and_within_limits(void)
{
    AUTO(yard) yard = yard_with_template("");

    yard->options.sandboxes_max = 5;
    yard_restart(yard);
    yard->runtime.hangs[FAKE_START] = true;
    yard->runtime.failures[FAKE_DESTROY] = 1000;
    put(yard, "t", ",'pool':8");
    yard_run(yard, SECONDS(1));
    ASSERT_INT(yard_count(yard, "sandbox"), 1);
    yard_run(yard, HOURS(1));
    ASSERT_INT(yard_count(yard, "episode"), 3);
    yard->runtime.hangs[FAKE_START] = false;
    yard->runtime.failures[FAKE_DESTROY] = 0;
    yard_ok(yard, "delete", yard_text(yard, "{'ids':['%s']}", yard_in_state(yard, "quarantined")));
    yard_run(yard, HOURS(1));
    ASSERT_INT(json_get_int(first_template(yard), "warm"), 3);
}

static void test_setup_and_its_network_are_part_of_the_root(void)
{
    AUTO(yard) yard = yard_new();

    put(yard, "t", ",'setup':'make'");
    put(yard, "u", ",'setup':'make all'");
    put(yard, "v", ",'setup':'make all','setup_network':'internet'");
    ASSERT_INT(yard_count(yard, "root"), 3);
}

static void test_a_pool_gives_way_when_its_gpus_are_needed(void)
{
    AUTO(yard) yard = yard_with_template("'pool':3,'defaults':{'gpus':1}");
    struct reply *reply;

    ASSERT_INT(yard_count(yard, "sandbox"), 2);
    ASSERT_INT(json_get_int(json_get(yard_ok(yard, "node", "{}"), "gpus"), "free"), 2);
    yard->holding = true;
    reply = yard_send(yard, ROLE_OPERATOR, "create", "{'template':'t','settings':{'gpus':2}}");
    yard_run(yard, SECONDS(1));
    ASSERT_INT(yard->runtime.done[FAKE_START], 2);
    yard_permit(yard);
    yard_permit(yard);
    yard->holding = false;
    ASSERT_REPLY(yard_await(yard, reply), OK, NULL);
    yard_run(yard, MINUTES(1));
    ASSERT_INT(fake_live_count(&yard->runtime), 1);
    yard_ok(yard, "stop", "{'all':true}");
    yard_run(yard, SECONDS(1));
    ASSERT_INT(json_get_int(first_template(yard), "warm"), 2);
}

static void test_an_idle_manager_never_wakes(void)
{
    AUTO(yard) yard = yard_with_template("'pool':3,'defaults':{'gpus':1}");
    struct loop *loop = yard->site.loop;
    int64_t before_ms;

    yard_create(yard, "a", "");
    yard_run(yard, SECONDS(1));
    before_ms = loop_now_ms(loop);
    loop_after(loop, DAYS(30), g_free, NULL);
    loop_turn(loop);
    ASSERT_INT(loop_now_ms(loop), before_ms + DAYS(30));
}

const struct test tests[] = {
    { TEST(test_a_root_is_shared_and_collected_when_unused) },
    { TEST(test_bad_templates_are_refused) },
    { TEST(test_setup_runs_once_in_place_with_its_network) },
    { TEST(test_a_failed_build_is_reported_and_can_be_retried) },
    { TEST(test_a_build_cut_short_begins_again_from_nothing) },
    { TEST(test_deleting_a_template) },
    { TEST(test_one_claim_takes_one_clone_oldest_first) },
    { TEST(test_a_pool_serves_only_its_own_shape) },
    { TEST(test_an_outdated_or_dead_clone_is_never_handed_out) },
    { TEST(test_resizing_a_pool_keeps_its_clones) },
    { TEST(test_refilling_holds_off_after_a_claim_but_is_not_starved) },
    { TEST(test_a_failing_pool_backs_off_and_says_why) },
    { TEST(test_a_pool_makes_one_clone_at_a_time_and_within_limits) },
    { TEST(test_setup_and_its_network_are_part_of_the_root) },
    { TEST(test_a_pool_gives_way_when_its_gpus_are_needed) },
    { TEST(test_an_idle_manager_never_wakes) },
    { 0 },
};
