/*
 * Stop and delete, the disposal of clones, and the outbox.
 */
#include "tests/support/manager_rig.h"

static const char *ids_of(struct yard *yard, const char *method, const char *params)
{
    return json_text(json_get(yard_ok(yard, method, params), "ids"));
}

static const char *naming(struct yard *yard, const char *uid, const char *members)
{
    return yard_text(yard, "{'ids':['%s']%s}", uid, members);
}

static const char *acknowledgement(struct yard *yard)
{
    const json_object *outbox = yard_ok(yard, "outbox", "{}");

    return yard_text(yard, "{'epoch':'%s','entries':%s}", json_get_string(outbox, "epoch"),
                     json_text(json_get(outbox, "entries")));
}

static void outbox_clear(struct yard *yard)
{
    yard_ok(yard, "acknowledge", acknowledgement(yard));
    ASSERT_INT(yard_count(yard, "dirty"), 0);
}

static void quarantine(struct yard *yard, const char *uid)
{
    yard->runtime.failures[FAKE_DESTROY] = 5;
    ASSERT_REPLY(yard_call(yard, ROLE_OPERATOR, "delete", naming(yard, uid, "")), INTERNAL,
                 "is quarantined: the runtime failed");
    yard_run(yard, SECONDS(1));
}

static void test_selection(void)
{
    AUTO(yard) yard = yard_with_template("'pool':1");

    yard_create(yard, "a", "'boot':'cold'");
    yard_create(yard, "b", "'boot':'cold'");
    ASSERT_REFUSED(yard, OPERATOR, "delete", "{'template':''}", INVALID_ARGUMENT,
                   "give ids, a template or all");
    ASSERT_REFUSED(yard, OPERATOR, "delete", "{'ids':[null,'a']}", INVALID_ARGUMENT, "strings");
    ASSERT_TEXT(ids_of(yard, "delete", "{'ids':['absent']}"), "[]");
    ASSERT_TEXT(ids_of(yard, "delete", "{'ids':[]}"), "[]");
    ASSERT_TEXT(ids_of(yard, "delete", "{'ids':['a'],'template':'other'}"), "[]");
    ASSERT_TEXT(ids_of(yard, "stop", "{'template':'other'}"), "[]");
    ASSERT_TEXT(ids_of(yard, "stop", "{'ids':['a','a'],'template':''}"), "[\"a\"]");
    ASSERT_TEXT(ids_of(yard, "stop", "{'ids':['a']}"), "[]");
    ASSERT_TEXT(ids_of(yard, "delete", "{'template':'t'}"), "[\"a\",\"b\"]");
    ASSERT_INT(yard_count(yard, "sandbox"), 1);
}

static void test_admission_is_one_transaction_and_blocking_waits_for_the_job(void)
{
    static const char *const cases[][3] = { { "stop", "stopping", "stopped" },
                                            { "delete", "deleting", NULL } };

    for (size_t i = 0; i < G_N_ELEMENTS(cases); i++) {
        AUTO(yard) yard = yard_with_template("'defaults':{'network':'internet'}");
        const char *uid = yard_create(yard, "a", "");
        unsigned commits = yard->commits;
        struct reply *blocking;

        yard->holding = true;
        yard_ok(yard, cases[i][0], "{'ids':['a'],'blocking':false}");
        ASSERT_INT(yard->commits, commits + 1);
        ASSERT_TEXT(yard_stored(yard, "sandbox", uid, "state"), cases[i][1]);
        ASSERT_TEXT(yard_stored(yard, "episode", uid, "state"), "open");
        ASSERT_TEXT(yard_stored(yard, "job", uid, "state"), "pending");
        blocking = yard_send(yard, ROLE_CONTROLLER, cases[i][0], "{'ids':['a']}");
        yard_run(yard, MINUTES(1));
        CU_ASSERT(!blocking->answered && fake_box(&yard->runtime, uid)->live);
        ASSERT_INT(yard->held.length, 1);
        yard_permit(yard);
        ASSERT_REPLY(yard_await(yard, blocking), OK, NULL);
        ASSERT_TEXT(yard_stored(yard, "sandbox", uid, "state"), cases[i][2]);
        ASSERT_INT(yard_count(yard, "episode") + yard_count(yard, "job"), 0);
        ASSERT_INT(fake_live_count(&yard->runtime) + g_hash_table_size(yard->networks), 0);
        ASSERT_INT(yard_files(yard, "boxes"), cases[i][2] != NULL);
    }
}

static void test_delete_is_accepted_in_every_state(void)
{
    AUTO(yard) yard = yard_with_template("");
    struct reply *first;

    yard->runtime.hangs[FAKE_START] = true;
    first = yard_send(yard, ROLE_OPERATOR, "create", "{'template':'t','id':'a'}");
    yard_run(yard, SECONDS(1));
    ASSERT_TEXT(ids_of(yard, "delete", "{'ids':['a']}"), "[\"a\"]");
    ASSERT_REPLY(yard_await(yard, first), ABORTED, "was deleted while it started");
    yard->runtime.hangs[FAKE_START] = false;

    yard_create(yard, "a", "");
    yard->runtime.hangs[FAKE_STOP] = true;
    first = yard_send(yard, ROLE_OPERATOR, "stop", "{'ids':['a']}");
    yard_run(yard, SECONDS(1));
    yard_ok(yard, "delete", "{'ids':['a'],'blocking':false}");
    yard_ok(yard, "stop", "{'ids':['a'],'blocking':false}");
    ASSERT_TEXT(yard_get(yard, "a", "state"), "deleting");
    ASSERT_REFUSED(yard, OPERATOR, "start", "{'id':'a'}", FAILED_PRECONDITION, "is deleting");
    ASSERT_REPLY(yard_await(yard, first), OK, NULL);
    ASSERT_INT(yard_count(yard, "sandbox") + yard_files(yard, "boxes"), 0);
}

static void test_a_delete_that_overtakes_a_stop_still_destroys(void)
{
    AUTO(yard) yard = yard_with_template("");

    yard_create(yard, "a", "");
    yard_send(yard, ROLE_OPERATOR, "stop", "{'ids':['a']}");
    for (int turn = 0; turn < 8; turn++)
        yard_run(yard, 0);
    yard_ok(yard, "delete", "{'ids':['a']}");
    ASSERT_INT(yard->runtime.done[FAKE_STOP], 1);
    ASSERT_INT(yard_files(yard, "boxes"), 0);
}

static struct visit *visiting;

static void visitor_evicted(void *arg)
{
    struct yard *yard = arg;

    visit_end(visiting);
    yard_send(yard, ROLE_OPERATOR, "delete", "{'ids':['a']}");
    yard_send(yard, ROLE_OPERATOR, "list", "{}");
}

static void test_a_visitor_is_evicted_and_may_call_back(void)
{
    AUTO(yard) yard = yard_with_template("");
    struct call call = { .params = yard_ok(yard, "create", "{'template':'t','id':'a'}") };

    visiting = visit_begin(yard->manager, &call);
    visiting->evict = visitor_evicted;
    visiting->arg = yard;
    yard_ok(yard, "stop", "{'ids':['a']}");
    yard_run(yard, SECONDS(1));
    ASSERT_INT(yard_count(yard, "sandbox") + yard_files(yard, "boxes"), 0);
}

static void test_a_job_is_retried_and_then_quarantines(void)
{
    AUTO(yard) yard = yard_with_template("");
    const char *uid;

    yard_create(yard, "a", "");
    yard->runtime.failures[FAKE_DESTROY] = 4;
    yard_ok(yard, "delete", "{'ids':['a']}");

    uid = yard_create(yard, "b", "");
    yard->runtime.failures[FAKE_DESTROY] = 5;
    yard_ok(yard, "delete", "{'ids':['b'],'blocking':false}");
    yard_run(yard, 50);
    ASSERT_TEXT(yard_stored(yard, "job", uid, "attempts"), "1");
    yard_restart(yard);
    yard_run(yard, HOURS(1));
    ASSERT_TEXT(yard_get(yard, "b", "state"), "quarantined");
    ASSERT_TEXT(yard_get(yard, "b", "failure"), "the runtime failed");
    ASSERT_TEXT(yard_stored(yard, "episode", uid, "state"), "quarantined");
    ASSERT_INT(yard_count(yard, "job"), 0);
    ASSERT_REFUSED(yard, OPERATOR, "create", "{'template':'t','id':'b'}", FAILED_PRECONDITION,
                   "is quarantined");
    yard->runtime.hangs[FAKE_DESTROY] = true;
    ASSERT_REPLY(yard_call(yard, ROLE_CONTROLLER, "delete", "{'ids':['b']}"), INTERNAL,
                 "not done after 10m");
    yard->runtime.hangs[FAKE_DESTROY] = false;
    yard_ok(yard, "delete", "{'ids':['b']}");
    ASSERT_INT(yard_count(yard, "sandbox") + yard_count(yard, "episode"), 0);
}

static void test_an_admission_that_cannot_be_written_still_stops_the_runtime(void)
{
    static const char *const methods[] = { "stop", "delete" };

    for (int i = 0; i < 4; i++) {
        AUTO(yard) yard = yard_with_template("");
        const char *uid = yard_create(yard, "a", "");
        const char *params = i < 2 ? "{'all':true}" : "{'all':true,'blocking':false}";
        const struct reply *reply;

        yard->disk_full = true;
        reply = ASSERT_REFUSED(yard, CONTROLLER, methods[i % 2], params, UNAVAILABLE,
                               "what was running has been stopped");
        CU_ASSERT(reply_marked(reply, "unwritten"));
        ASSERT_CONTAINS(json_text(reply->body), "\"stopped\":[\"a\"]");
        CU_ASSERT_FATAL(fake_box(&yard->runtime, uid) != NULL);
        CU_ASSERT(!fake_box(&yard->runtime, uid)->live);
        yard_run(yard, MINUTES(5));
        ASSERT_TEXT(yard_get(yard, "a", "state"), "stopped");
        ASSERT_REFUSED(yard, OBSERVER, "outbox", "{}", UNAVAILABLE, "the disk is full");
        yard->disk_full = false;
        yard_run(yard, SECONDS(6));
        ASSERT_TEXT(yard_stored(yard, "sandbox", uid, "state"), "stopped");
        ASSERT_TEXT(yard_stored(yard, "dirty", uid, "version"), yard_get(yard, "a", "version"));
        ASSERT_INT(yard_count(yard, "episode") + yard_count(yard, "job"), 0);
        ASSERT_TEXT(ids_of(yard, "delete", "{'all':true}"), "[\"a\"]");
    }
}

static void test_an_admitted_job_finishes_when_the_disk_recovers(void)
{
    AUTO(yard) yard = yard_with_template("");
    struct reply *reply;

    yard_create(yard, "a", "");
    reply = yard_send(yard, ROLE_OPERATOR, "delete", "{'all':true}");
    yard_run(yard, 0);
    yard->disk_full = true;
    ASSERT_REPLY(yard_await(yard, reply), UNAVAILABLE, "the work is held up");
    yard->disk_full = false;
    yard_run(yard, SECONDS(6));
    ASSERT_INT(yard_count(yard, "sandbox") + yard_count(yard, "job") + yard_files(yard, "boxes"),
               0);
}

static void stop_all(struct yard *yard)
{
    yard_ok(yard, "stop", "{'all':true}");
}

static void delete_all(struct yard *yard)
{
    yard_ok(yard, "delete", "{'all':true}");
    yard_create(yard, "a", "");
}

static void drain(struct yard *yard)
{
    future_free(manager_drain(yard->manager));
}

static void test_the_selection_is_checked_again_under_the_fence(void)
{
    AUTO(yard) yard = yard_with_template("");

    yard_create(yard, "a", "");
    yard->selected = stop_all;
    ASSERT_TEXT(ids_of(yard, "stop", "{'ids':['a']}"), "[]");
    yard->selected = delete_all;
    ASSERT_TEXT(ids_of(yard, "delete", "{'ids':['a']}"), "[]");
    ASSERT_TEXT(yard_get(yard, "a", "state"), "running");
    yard->selected = drain;
    ASSERT_REFUSED(yard, OPERATOR, "delete", "{'ids':['a']}", UNAVAILABLE, "shutting down");
}

static void test_shutdown_refuses_and_drains_within_a_bound(void)
{
    for (int stuck = 0; stuck < 2; stuck++) {
        AUTO(yard) yard = yard_with_template("");
        AUTO(future) drained = NULL;
        struct reply *admitted;

        yard_create(yard, "a", "");
        yard_create(yard, "b", "");
        yard->holding = true;
        admitted = yard_send(yard, ROLE_OPERATOR, "delete", "{'ids':['a']}");
        drained = manager_drain(yard->manager);
        yard_run(yard, SECONDS(1));
        ASSERT_REFUSED(yard, OPERATOR, "stop", "{'all':true}", UNAVAILABLE, "shutting down");
        ASSERT_REFUSED(yard, OPERATOR, "delete", "{'all':true}", UNAVAILABLE, "shutting down");
        ASSERT_REFUSED(yard, OPERATOR, "create", "{'template':'t'}", UNAVAILABLE, "shutting down");
        CU_ASSERT(!future_settled(drained));
        if (!stuck)
            yard_permit(yard);
        yard_run(yard, stuck ? SECONDS(3) : 10);
        CU_ASSERT(future_settled(drained));
        yard->holding = false;
        yard_restart(yard);
        ASSERT_INT(admitted->status, stuck ? STATUS_UNAVAILABLE : STATUS_OK);
        ASSERT_TEXT(yard_get(yard, "a", "state"), NULL);
        ASSERT_TEXT(yard_get(yard, "b", "state"), "running");
    }
}

static void test_the_template_manager_cleans_up_only_its_own(void)
{
    AUTO(yard) yard = yard_with_template("'pool':1");
    const char *clone = yard_in_state(yard, "warm");
    const struct reply *reply;

    yard_create(yard, "a", "'boot':'cold'");
    ASSERT_REFUSED(yard, TEMPLATE_MANAGER, "stop", "{'ids':['a']}", PERMISSION_DENIED,
                   "not owned by a template");
    ASSERT_REFUSED(yard, TEMPLATE_MANAGER, "delete",
                   naming(yard, yard_text(yard, "%s','a", clone), ""), PERMISSION_DENIED,
                   "not owned by a template");
    reply = yard_call(yard, ROLE_TEMPLATE_MANAGER, "delete", "{'all':true}");
    ASSERT_TEXT(json_text(reply->body), yard_text(yard, "{\"ids\":[\"%s\"]}", clone));
}

static void test_a_clone_that_is_being_published_is_not_deleted(void)
{
    AUTO(yard) yard = yard_with_template("'pool':1");

    yard->runtime.hangs[FAKE_START] = true;
    yard_create(yard, "a", "");
    yard_run(yard, SECONDS(1));
    ASSERT_REFUSED(yard, OPERATOR, "delete", naming(yard, yard_in_state(yard, "warming"), ""),
                   FAILED_PRECONDITION, "is still being published");
}

static void test_a_quarantined_clone_waits_for_an_operator(void)
{
    for (int blocking = 0; blocking < 2; blocking++) {
        AUTO(yard) yard = yard_with_template("'pool':1");
        const char *clone = yard_in_state(yard, "warm");

        quarantine(yard, clone);
        ASSERT_CONTAINS(json_text(yard_ok(yard, "list", "{}")), clone);
        ASSERT_REFUSED(yard, TEMPLATE_MANAGER, "delete", naming(yard, clone, ""),
                       FAILED_PRECONDITION, "is quarantined, and waits for an operator");
        ASSERT_REFUSED(yard, LIFECYCLE, "delete", naming(yard, clone, ",'fingerprint':'f'"),
                       FAILED_PRECONDITION, "is quarantined, and waits for an operator");
        yard->holding = !blocking;
        yard_ok(yard, "delete", naming(yard, clone, blocking ? "" : ",'blocking':false"));
        ASSERT_TEXT(yard_stored(yard, "sandbox", clone, "state"), blocking ? NULL : "deleting");
        ASSERT_TEXT(yard_stored(yard, "episode", clone, "state"), blocking ? NULL : "open");
        ASSERT_TEXT(yard_stored(yard, "job", clone, "state"), blocking ? NULL : "pending");
    }
}

static void clone_dispose(struct yard *yard)
{
    yard->holding = true;
    yard_ok(yard, "delete", naming(yard, yard_in_state(yard, "warm"), ",'blocking':false"));
}

static void test_a_clone_whose_fence_is_held_is_unavailable(void)
{
    AUTO(yard) yard = yard_with_template("'pool':1");
    const char *params = naming(yard, yard_in_state(yard, "warm"), "");

    yard->selected = clone_dispose;
    ASSERT_REPLY(yard_call(yard, ROLE_TEMPLATE_MANAGER, "delete", params), UNAVAILABLE,
                 "another cleanup holds the fence");
    yard_run(yard, SECONDS(1));
    ASSERT_REFUSED(yard, OPERATOR, "delete", params, UNAVAILABLE,
                   "another cleanup holds the fence");
    ASSERT_INT(yard->held.length, 1);
}

static void clone_claim(struct yard *yard)
{
    yard_create(yard, "a", "'boot':'pool'");
}

static void test_a_clone_that_changed_hands_is_not_deleted(void)
{
    for (enum role role = ROLE_TEMPLATE_MANAGER; role <= ROLE_OPERATOR; role++) {
        AUTO(yard) yard = yard_with_template("'pool':1");
        const char *clone = yard_in_state(yard, "warm");

        yard->selected = clone_claim;
        ASSERT_REPLY(yard_call(yard, role, "delete", naming(yard, clone, "")), ABORTED,
                     "was claimed after it was selected");
        yard_run(yard, SECONDS(1));
        ASSERT_TEXT(yard_stored(yard, "sandbox", clone, "state"), "running");
        ASSERT_INT(yard_count(yard, "episode") + yard_count(yard, "job"), 0);
    }
}

static void test_a_change_is_marked_at_admission_and_at_completion(void)
{
    AUTO(yard) yard = yard_with_template("");
    const char *uid = yard_create(yard, "a", "");
    const char *stale;
    json_object *entry;

    outbox_clear(yard);
    yard->holding = true;
    yard_ok(yard, "delete", "{'all':true,'blocking':false}");
    ASSERT_TEXT(yard_stored(yard, "dirty", uid, "version"), "3");
    stale = acknowledgement(yard);
    ASSERT_CONTAINS(stale, "\"state\":\"deleting\"");
    yard_run(yard, 10);
    yard_permit(yard);
    yard_run(yard, 10);
    yard_ok(yard, "acknowledge", stale);
    yard_restart(yard);
    entry = json_at(json_get(yard_ok(yard, "outbox", "{}"), "entries"), 0);
    ASSERT_TEXT(json_text(entry), yard_text(yard, "{\"uid\":\"%s\",\"version\":4}", uid));
    yard_ok(yard, "acknowledge",
            yard_text(yard, "{'epoch':'other','entries':[%s]}", json_text(entry)));
    yard->disk_full = true;
    ASSERT_REFUSED(yard, CONTROLLER, "acknowledge", acknowledgement(yard), UNAVAILABLE, "is full");
    yard->disk_full = false;
    ASSERT_INT(json_length(json_get(yard_ok(yard, "outbox", "{}"), "entries")), 1);
    outbox_clear(yard);
}

static void test_skip_dirty_defers_a_cleanups_mark_on_every_path(void)
{
    for (int path = 0; path < 16; path++) {
        AUTO(yard) yard = yard_with_template("'pool':1");
        const char *uid = path & 1 ? yard_in_state(yard, "warm") : yard_create(yard, "a", "");
        const char *blocking = path & 4 ? "true" : "false";

        yard_run(yard, SECONDS(1));
        outbox_clear(yard);
        yard->holding = true;
        yard_send(yard, ROLE_OPERATOR, path & 2 ? "stop" : "delete",
                  naming(yard, uid, yard_text(yard, ",'skip_dirty':true,'blocking':%s", blocking)));
        yard_run(yard, 10);
        ASSERT_TEXT(yard_stored(yard, "job", uid, "state"), "pending");
        ASSERT_TEXT(yard_stored(yard, "dirty", uid, "version"), NULL);
        if (path & 8)
            yard->runtime.failures[FAKE_STOP] = yard->runtime.failures[FAKE_DESTROY] = 5;
        yard->holding = false;
        yard_restart(yard);
        yard_run(yard, MINUTES(1));
        CU_ASSERT(yard_stored(yard, "dirty", uid, "version") != NULL);
    }
}

static void test_skip_dirty_defers_a_creates_mark_on_every_path(void)
{
    static const char *const paths[] = { "'boot':'cold'", "'settings':{'command':['work']}",
                                         "'boot':'pool'" };

    for (size_t i = 0; i < G_N_ELEMENTS(paths); i++) {
        AUTO(yard) yard = yard_with_template("'pool':1");
        struct reply *reply;

        outbox_clear(yard);
        reply =
            yard_send(yard, ROLE_OPERATOR, "create",
                      yard_text(yard, "{'template':'t','id':'a','skip_dirty':true,%s}", paths[i]));
        ASSERT_INT(str_equal(yard_get(yard, "a", "state"), "running"), i == 2);
        ASSERT_INT(yard_count(yard, "dirty"), i == 2);
        yard_await(yard, reply);
        ASSERT_TEXT(yard_stored(yard, "dirty", yard_get(yard, "a", "uid"), "version"),
                    yard_get(yard, "a", "version"));
    }
}

static void test_an_outbox_that_overflows_changes_its_epoch(void)
{
    AUTO(yard) yard = yard_with_template("");
    const char *epoch;

    yard->options.outbox_max = 2;
    yard_create(yard, "a",
                "'declared':{'n':1},'lifecycle_policy':{'authority':'cluster','ttl':'1m'}");
    epoch = json_get_string(yard_ok(yard, "outbox", "{}"), "epoch");
    yard_restart(yard);
    yard_create(yard, "b", "'lifecycle_policy':{'authority':'cluster','ttl':'1m'}");
    yard_run(yard, MINUTES(2));
    ASSERT_TEXT(json_get_string(yard_ok(yard, "list", "{}"), "epoch"), epoch);
    ASSERT_INT(yard_count(yard, "receipt"), 2);
    yard_create(yard, "c", "");
    CU_ASSERT(!str_equal(yard_stored(yard, "outbox", "outbox", "epoch"), epoch));
    ASSERT_INT(yard_count(yard, "dirty"), 1);
    ASSERT_INT(yard_count(yard, "receipt"), 1);
    ASSERT_CONTAINS(json_text(json_get(yard_ok(yard, "list", "{}"), "receipts")), "\"id\":\"a\"");
}

const struct test tests[] = {
    { TEST(test_selection) },
    { TEST(test_admission_is_one_transaction_and_blocking_waits_for_the_job) },
    { TEST(test_delete_is_accepted_in_every_state) },
    { TEST(test_a_delete_that_overtakes_a_stop_still_destroys) },
    { TEST(test_a_visitor_is_evicted_and_may_call_back) },
    { TEST(test_a_job_is_retried_and_then_quarantines) },
    { TEST(test_an_admission_that_cannot_be_written_still_stops_the_runtime) },
    { TEST(test_an_admitted_job_finishes_when_the_disk_recovers) },
    { TEST(test_the_selection_is_checked_again_under_the_fence) },
    { TEST(test_shutdown_refuses_and_drains_within_a_bound) },
    { TEST(test_the_template_manager_cleans_up_only_its_own) },
    { TEST(test_a_clone_that_is_being_published_is_not_deleted) },
    { TEST(test_a_quarantined_clone_waits_for_an_operator) },
    { TEST(test_a_clone_whose_fence_is_held_is_unavailable) },
    { TEST(test_a_clone_that_changed_hands_is_not_deleted) },
    { TEST(test_a_change_is_marked_at_admission_and_at_completion) },
    { TEST(test_skip_dirty_defers_a_cleanups_mark_on_every_path) },
    { TEST(test_skip_dirty_defers_a_creates_mark_on_every_path) },
    { TEST(test_an_outbox_that_overflows_changes_its_epoch) },
    { 0 },
};
