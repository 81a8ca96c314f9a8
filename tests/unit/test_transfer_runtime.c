/*
 * How the runtime reacts: the shipped one, over fake transports and the fault proxy.
 */
#include <string.h>

#include "tests/support/fake_transport.h"
#include "tests/support/fault_proxy.h"
#include "tests/support/transfer_rig.h"
#include "transports/transfer/runtime.h"

/* The near end has "first" behind the proxy, then "second". */
static struct fake_transport first, second, far_first, far_second;
static struct fault_proxy proxy;
static struct rig_options options;

static void fakes_init(void)
{
    static const struct engine_parts near = { { &proxy.ops, &second.ops }, &fake_device };
    static const struct engine_parts far = { { &far_first.ops, &far_second.ops } };

    fake_transport_init(&first, "first");
    fake_transport_init(&second, "second");
    fault_proxy_init(&proxy, &first.ops);
    options = (struct rig_options){ { .transports = "first,second", .no_worker = 1 }, &near, &far };
}

static struct rig *fakes_start(void)
{
    fake_transport_init(&far_first, "first");
    fake_transport_init(&far_second, "second");
    far_first.rails = first.rails;
    far_second.rails = second.rails;
    return rig_new(&options);
}

static int write_some(struct rig *rig)
{
    return rig_run(rig, rig_request(rig, GPT_WRITE, 0, 100));
}

static void hold_slices(struct fake_transport *fake)
{
    fake->at_submit = SLICE_PENDING;
    fake->polls_needed = 0;
}

static void test_selection_follows_the_order_and_then_a_hint(void)
{
    AUTO(rig) rig = NULL;
    struct gpt_request request;

    fakes_init();
    options.settings.transports = "second, first";
    rig = fakes_start();
    request = rig_request(rig, GPT_WRITE, 0, 100);
    ASSERT_INT(rig_run(rig, request), GPT_OK);
    CU_ASSERT(second.slices == 1 && first.slices == 0);
    request.transport = "first";
    ASSERT_INT(rig_run(rig, request), GPT_OK);
    CU_ASSERT(second.slices == 1 && first.slices == 1);
    request.transport = "third";
    ASSERT_REFUSED(gpt_submit(rig->batch, &request, 1), GPT_INVALID, "no transport named third");
}

static void test_a_transport_that_the_settings_leave_out_is_not_used(void)
{
    AUTO(rig) rig = NULL;

    fakes_init();
    options.settings.transports = "second";
    rig = fakes_start();
    ASSERT_INT(write_some(rig), GPT_OK);
    CU_ASSERT(first.buffers == 0 && first.slices == 0 && second.buffers == 1);
}

static void test_a_failed_install_leaves_the_others_and_both_ends_say_why(void)
{
    AUTO(rig) rig = NULL;

    fakes_init();
    proxy.fails_install = true;
    rig = fakes_start();
    ASSERT_INT(write_some(rig), GPT_OK);
    ASSERT_TEXT(rig_info(rig->near.peer).transport, "second");
    ASSERT_TEXT(rig_info(rig->near.peer).detail, "first: injected at install");
    ASSERT_TEXT(rig_info(rig->far.peer).detail, "first: on near: injected at install");
}

static void test_gpu_memory_goes_directly_where_it_can_and_else_is_staged(void)
{
    AUTO(rig) rig = NULL;
    void *device = fake_device_new(MIB(1));
    struct gpt_request request;

    fakes_init();
    second.kinds |= MEMORY_GPU;
    second.stays_down = true;
    rig = fakes_start();
    request = rig_request(rig, GPT_WRITE, 0, 100);
    request.local = gpt_register(rig->near.engine, NULL, device, MIB(1), GPT_GPU);
    ASSERT_INT(rig_run(rig, request), GPT_OK);
    CU_ASSERT(first.slices == 0 && second.log[0].local_kind == MEMORY_GPU);
    second.at_submit = SLICE_FAILED;
    ASSERT_INT(rig_run(rig, request), GPT_OK);
    CU_ASSERT(first.slices == 1 && first.log[0].local_kind == MEMORY_HOST);
    ASSERT_INT(rig_metrics(rig, "first").staged_bytes, 100);
    fake_device_free(device, MIB(1));
}

static void test_staging_keeps_several_chunks_in_flight(void)
{
    AUTO(rig) rig = NULL;
    void *device = fake_device_new(MIB(12));
    struct gpt_request request;

    fakes_init();
    options.bytes = MIB(12);
    hold_slices(&first);
    rig = fakes_start();
    request = rig_request(rig, GPT_WRITE, 0, MIB(12));
    request.local = gpt_register(rig->near.engine, NULL, device, MIB(12), GPT_GPU);
    rig_submit(rig, &request, 1);
    CU_ASSERT(first.submits == 8 && first.rail_bytes[0] == MIB(8));
    first.polls_needed = 1;
    ASSERT_INT(gpt_wait(rig->batch, RIG_WAIT_MS), GPT_OK);
    ASSERT_INT(first.rail_bytes[0], MIB(12));
    fake_device_free(device, MIB(12));
}

static void test_adjacent_requests_merge_and_keep_their_own_status(void)
{
    AUTO(rig) rig = NULL;
    struct gpt_request requests[5];
    uint64_t bytes;

    fakes_init();
    rig = fakes_start();
    for (size_t i = 0; i < 5; i++)
        requests[i] = rig_request(rig, i == 4 ? GPT_READ : GPT_WRITE, i * 100 + (i > 2), 100);
    rig_submit(rig, requests, 5);
    ASSERT_INT(gpt_wait(rig->batch, RIG_WAIT_MS), GPT_OK);
    CU_ASSERT(first.submits == 1 && first.slices == 3 && first.log[0].length == 300);
    for (size_t i = 0; i < 5; i++) {
        ASSERT_INT(gpt_request_status(rig->batch, i, &bytes), GPT_OK);
        ASSERT_INT(bytes, 100);
    }
    ASSERT_INT(rig_metrics(rig, "first").requests, 5);
}

static void test_rails_share_a_request_by_their_speed(void)
{
    AUTO(rig) rig = NULL;

    fakes_init();
    options.bytes = MIB(20);
    first.rails = 2;
    first.bytes_per_second[0] = 1000000000;
    first.bytes_per_second[1] = 4000000000;
    rig = fakes_start();
    ASSERT_INT(rig_run(rig, rig_request(rig, GPT_WRITE, 0, MIB(20))), GPT_OK);
    ASSERT_INT(first.rail_bytes[0], MIB(4));
    ASSERT_INT(first.rail_bytes[1], MIB(16));
}

static void test_a_rail_that_proves_slow_gets_less(void)
{
    AUTO(rig) rig = NULL;

    fakes_init();
    options.bytes = MIB(8);
    first.rails = 2;
    proxy.spared_rails = 2;
    proxy.delay_ms = 200;
    rig = fakes_start();
    for (int i = 0; i < 4; i++) {
        first.rail_bytes[0] = first.rail_bytes[1] = 0;
        ASSERT_INT(rig_run(rig, rig_request(rig, GPT_WRITE, 0, MIB(8))), GPT_OK);
    }
    CU_ASSERT(first.rail_bytes[0] < first.rail_bytes[1]);
}

static void test_each_kind_of_failure_moves_to_another_rail_and_then_another_transport(void)
{
    for (int fault = 0; fault < 6; fault++) {
        AUTO(rig) rig = NULL;
        unsigned rails = 1 + fault / 3;

        fakes_init();
        first.rails = rails;
        first.stays_down = true;
        proxy.spared_rails = 2;
        proxy.fails_submit = fault % 3 == 0;
        proxy.spoils = fault % 3 == 1;
        proxy.swallows = fault % 3 == 2;
        options.settings.timeout_ms = proxy.swallows ? 700 : 0;
        rig = fakes_start();
        ASSERT_INT(write_some(rig), GPT_OK);
        ASSERT_INT(rails == 2 ? first.rail_bytes[1] : second.rail_bytes[0], 100);
        ASSERT_INT(rig_metrics(rig, "first").failures, 1);
        ASSERT_INT(rig_metrics(rig, "first").failovers, 1);
        ASSERT_INT(rig_metrics(rig, rails == 2 ? "first" : "second").requests, 1);
        ASSERT_TEXT(rig_info(rig->near.peer).transport, rails == 2 ? "first" : "second");
        CU_ASSERT(first.resets == 1 && far_first.resets == 1);
    }
}

static void test_a_spent_budget_fails_the_request_with_each_cause(void)
{
    AUTO(rig) rig = NULL;

    fakes_init();
    first.rails = 2;
    second.rails = 3;
    first.stays_down = second.stays_down = true;
    first.at_submit = SLICE_FAILED;
    second.at_submit = SLICE_PENDING;
    second.at_poll = SLICE_FAILED;
    second.polls_needed = 3;
    rig = fakes_start();
    ASSERT_REFUSED(write_some(rig), GPT_FAILED,
                   "gave up after 3 switches of path; it failed on first rail 0: failed at submit; "
                   "first rail 1: failed at submit; second rail 0: failed at completion; "
                   "second rail 1: failed at completion");
    ASSERT_INT(first.slices + second.slices, 4);
}

static void test_many_rails_that_fail_in_turn_leave_a_switch_for_another_transport(void)
{
    AUTO(rig) rig = NULL;

    fakes_init();
    first.rails = 8;
    first.stays_down = true;
    first.at_submit = SLICE_FAILED;
    rig = fakes_start();
    ASSERT_INT(write_some(rig), GPT_OK);
    CU_ASSERT(first.slices == 3 && second.slices == 1);
}

static void test_a_refusal_is_not_tried_elsewhere(void)
{
    AUTO(rig) rig = NULL;

    fakes_init();
    first.at_submit = SLICE_REFUSED;
    rig = fakes_start();
    ASSERT_REFUSED(write_some(rig), GPT_DENIED, "rights do not allow");
    CU_ASSERT(second.slices == 0 && first.resets == 0);
}

static void test_a_slice_is_not_retried_until_the_peer_has_fenced_its_rail(void)
{
    AUTO(rig) rig = NULL;
    struct gpt_request request;

    fakes_init();
    first.at_submit = SLICE_FAILED;
    rig = fakes_start();
    request = rig_request(rig, GPT_WRITE, 0, 100);
    {
        LOCKED(rig->far.engine); /* which stops it */

        rig_submit(rig, &request, 1);
        ASSERT_REFUSED(gpt_wait(rig->batch, 50), GPT_TIMEOUT, "has not ended after 50 ms");
        CU_ASSERT(first.resets == 1 && far_first.resets == 0 && second.slices == 0);
    }
    first.at_submit = SLICE_COMPLETED;
    ASSERT_INT(gpt_wait(rig->batch, RIG_WAIT_MS), GPT_OK);
    ASSERT_INT(far_first.resets, 1);
}

static void test_a_failed_path_is_probed_and_comes_back(void)
{
    for (int far_leads = 0; far_leads < 2; far_leads++) {
        AUTO(rig) rig = NULL;

        fakes_init();
        options.far_dials = far_leads;
        proxy.fails_submit = 1;
        rig = fakes_start();
        RIG_UNTIL(rig, write_some(rig) == GPT_OK && first.slices > 0);
        ASSERT_TEXT(rig_info(rig->near.peer).transport, "first");
        ASSERT_INT(first.revives, !far_leads);
    }
}

static void test_with_every_path_down_a_request_ends_by_deadline(void)
{
    AUTO(rig) rig = NULL;

    fakes_init();
    options.settings.timeout_ms = 700;
    first.at_submit = second.at_submit = SLICE_FAILED;
    first.stays_down = second.stays_down = true;
    rig = fakes_start();
    ASSERT_REFUSED(write_some(rig), GPT_FAILED, "no transport reaches it; first: rail 0: failed");
    CU_ASSERT(first.revives >= 1 && first.revives < 10);
}

static void test_urgent_goes_first_and_bulk_last(void)
{
    static const enum gpt_priority priorities[] = { GPT_BULK, GPT_NORMAL, GPT_URGENT };
    AUTO(rig) rig = NULL;
    struct gpt_request request;

    fakes_init();
    first.depth = 1;
    hold_slices(&first);
    rig = fakes_start();
    for (size_t i = 0; i < 4; i++) {
        request = rig_request(rig, GPT_WRITE, i * 10, 1);
        request.priority = priorities[i ? i - 1 : 0];
        ASSERT_INT(gpt_submit(rig->batch, &request, 1), GPT_OK);
    }
    first.polls_needed = 1;
    ASSERT_INT(gpt_wait(rig->batch, RIG_WAIT_MS), GPT_OK);
    CU_ASSERT(first.log[1].offset == 30 && first.log[2].offset == 20 && first.log[3].offset == 10);
}

static void test_a_full_queue_takes_none_of_a_submission(void)
{
    AUTO(rig) rig = NULL;
    struct gpt_request requests[4];

    fakes_init();
    options.settings.queue_max = 3;
    hold_slices(&first);
    rig = fakes_start();
    for (size_t i = 0; i < 4; i++)
        requests[i] = rig_request(rig, GPT_WRITE, 0, 1);
    ASSERT_REFUSED(gpt_submit(rig->batch, requests, 4), GPT_INVALID, "more than queue_max, 3");
    ASSERT_INT(gpt_submit(rig->batch, requests, 2), GPT_OK);
    ASSERT_REFUSED(gpt_submit(rig->batch, requests, 2), GPT_BUSY, "more than 3 requests");
    ASSERT_INT(first.slices, 2);
    first.polls_needed = 1;
    ASSERT_INT(gpt_wait(rig->batch, RIG_WAIT_MS), GPT_OK);
    ASSERT_INT(gpt_submit(rig->batch, requests, 3), GPT_OK);
}

/* A slow machine can only make it take longer, so this cannot fail by chance. */
static void test_max_bandwidth_holds_back_requests_and_notifications(void)
{
    AUTO(rig) rig = NULL;
    int64_t start_us;

    fakes_init();
    options.settings.max_bandwidth = 1000000;
    rig = fakes_start();
    start_us = g_get_monotonic_time();
    ASSERT_INT(rig_run(rig, rig_request(rig, GPT_WRITE, 0, 150000)), GPT_OK);
    for (int i = 0; i < 4; i++)
        ASSERT_INT(gpt_notify(rig->near.peer, rig->near.memory, 50000, RIG_WAIT_MS), GPT_OK);
    CU_ASSERT(g_get_monotonic_time() - start_us > 270000);
    ASSERT_INT(rig_info(rig->near.peer).bytes_sent, 350000);
}

static void test_cancel_stops_what_is_queued_and_lets_the_rest_end(void)
{
    AUTO(rig) rig = NULL;
    struct gpt_request requests[2];

    fakes_init();
    first.depth = 1;
    hold_slices(&first);
    rig = fakes_start();
    requests[0] = requests[1] = rig_request(rig, GPT_WRITE, 0, 1);
    rig_submit(rig, requests, 2);
    gpt_cancel(rig->batch);
    ASSERT_INT(gpt_poll(rig->batch), GPT_PENDING);
    first.polls_needed = 1;
    ASSERT_REFUSED(gpt_wait(rig->batch, RIG_WAIT_MS), GPT_CANCELLED, "request 1:");
    ASSERT_INT(gpt_request_status(rig->batch, 0, NULL), GPT_OK);
    ASSERT_INT(first.slices, 1);
}

static void test_freeing_waits_until_a_silent_rail_has_let_go(void)
{
    AUTO(rig) rig = NULL;
    struct gpt_request request;

    fakes_init();
    options.settings.timeout_ms = 700;
    hold_slices(&first);
    rig = fakes_start();
    request = rig_request(rig, GPT_READ, 0, 1);
    rig_submit(rig, &request, 1);
    gpt_batch_free(rig->batch);
    CU_ASSERT(first.resets == 1 && second.slices == 0);
    gpt_unregister(rig->near.region);
    ASSERT_INT(first.buffers, 0);
}

static void test_the_worker_finishes_what_nobody_waits_for(void)
{
    AUTO(rig) rig = NULL;
    struct gpt_request request;
    struct gpt_metrics metrics;
    uint64_t counted = 0;

    fakes_init();
    options.settings.no_worker = 0;
    first.at_submit = SLICE_PENDING;
    first.polls_needed = 500;
    rig = fakes_start();
    request = rig_request(rig, GPT_WRITE, 0, 1);
    rig_submit(rig, &request, 1);
    for (int i = 0; i < RIG_WAIT_MS && gpt_request_status(rig->batch, 0, NULL) != GPT_OK; i++)
        g_usleep(1000);
    metrics = rig_metrics(rig, "first");
    for (size_t i = 0; i < GPT_LATENCY_BUCKETS; i++)
        counted += metrics.latency[i];
    CU_ASSERT(metrics.requests == 1 && counted == 1 && metrics.latency_sum_us > 0);
}

/* Over real transports */

static void test_bytes_arrive_intact_through_faults_on_real_transports(void)
{
    for (int fault = 0; fault < 12; fault++) {
        bool on_shm = fault / 3 == 3;
        struct engine_parts near = { { &proxy.ops, on_shm ? &tcp_transport : NULL } };
        AUTO(rig) rig = NULL;

        fault_proxy_init(&proxy, on_shm ? &shm_transport : &tcp_transport);
        options = (struct rig_options){ .near_parts = &near, .bytes = MIB(12) };
        options.settings = (struct gpt_settings){ .transports = on_shm ? "shm,tcp" : "tcp",
                                                  .no_worker = 1,
                                                  .plaintext = fault % 2,
                                                  .streams = fault / 3 == 0 ? 1 : 3 };
        proxy.spared_rails = fault / 3 == 1;
        proxy.fails_submit = fault % 3 == 0;
        proxy.spoils = fault % 3 == 1;
        proxy.swallows = fault % 3 == 2;
        options.settings.timeout_ms = proxy.swallows ? 700 : 0;
        rig = rig_new(&options);
        rig_submit(rig, (struct gpt_request[]){ rig_request(rig, GPT_WRITE, 0, MIB(12)) }, 1);
        proxy.swallows = proxy.swallows && on_shm;
        ASSERT_INT(gpt_wait(rig->batch, RIG_WAIT_MS), GPT_OK);
        CU_ASSERT(rig_ends_agree(rig));
        CU_ASSERT(rig_metrics(rig, on_shm ? "shm" : "tcp").failovers > 0);
        RIG_UNTIL(rig, rig_run(rig, rig_request(rig, GPT_READ, 0, 1)) == GPT_OK &&
                           (on_shm || rig_info(rig->near.peer).rails == options.settings.streams));
    }
}

static void test_gpu_memory_is_staged_at_both_ends_over_tcp(void)
{
    static const struct engine_parts parts = { { &shm_transport, &tcp_transport }, &fake_device };
    const size_t size = MIB(10);
    AUTO(rig) rig = rig_new(&(struct rig_options){ .near_parts = &parts, .far_parts = &parts });
    void *ours = fake_device_new(size), *theirs = fake_device_new(size);
    char *our_bytes = fake_device_backing(ours, size);
    struct gpt_request request = { .length = size };

    fill_random(our_bytes, size);
    gpt_register(rig->far.engine, "gpu", theirs, size,
                 GPT_GPU | GPT_REMOTE_READ | GPT_REMOTE_WRITE);
    request.local = gpt_register(rig->near.engine, NULL, ours, size, GPT_GPU);
    request.remote = gpt_segment_open(rig->near.peer, "gpu", RIG_WAIT_MS);
    ASSERT_INT(rig_run(rig, request), GPT_OK);
    memset(our_bytes, 0, size);
    request.op = GPT_READ;
    ASSERT_INT(rig_run(rig, request), GPT_OK);
    rig_stop_far(rig);
    CU_ASSERT(!is_zero(our_bytes, size));
    CU_ASSERT(memcmp(our_bytes, fake_device_backing(theirs, size), size) == 0);
    ASSERT_INT(rig_metrics(rig, "tcp").staged_bytes, 2 * size);
    fake_device_free(ours, size);
    fake_device_free(theirs, size);
}

const struct test tests[] = {
    { TEST(test_selection_follows_the_order_and_then_a_hint) },
    { TEST(test_a_transport_that_the_settings_leave_out_is_not_used) },
    { TEST(test_a_failed_install_leaves_the_others_and_both_ends_say_why) },
    { TEST(test_gpu_memory_goes_directly_where_it_can_and_else_is_staged) },
    { TEST(test_staging_keeps_several_chunks_in_flight) },
    { TEST(test_adjacent_requests_merge_and_keep_their_own_status) },
    { TEST(test_rails_share_a_request_by_their_speed) },
    { TEST(test_a_rail_that_proves_slow_gets_less) },
    { TEST(test_each_kind_of_failure_moves_to_another_rail_and_then_another_transport) },
    { TEST(test_a_spent_budget_fails_the_request_with_each_cause) },
    { TEST(test_many_rails_that_fail_in_turn_leave_a_switch_for_another_transport) },
    { TEST(test_a_refusal_is_not_tried_elsewhere) },
    { TEST(test_a_slice_is_not_retried_until_the_peer_has_fenced_its_rail) },
    { TEST(test_a_failed_path_is_probed_and_comes_back) },
    { TEST(test_with_every_path_down_a_request_ends_by_deadline) },
    { TEST(test_urgent_goes_first_and_bulk_last) },
    { TEST(test_a_full_queue_takes_none_of_a_submission) },
    { TEST(test_max_bandwidth_holds_back_requests_and_notifications) },
    { TEST(test_cancel_stops_what_is_queued_and_lets_the_rest_end) },
    { TEST(test_freeing_waits_until_a_silent_rail_has_let_go) },
    { TEST(test_the_worker_finishes_what_nobody_waits_for) },
    { TEST(test_bytes_arrive_intact_through_faults_on_real_transports) },
    { TEST(test_gpu_memory_is_staged_at_both_ends_over_tcp) },
    { 0 },
};
