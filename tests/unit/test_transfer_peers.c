/*
 * Meeting, losing and refusing peers; notifications; and several threads on one engine.
 */
#include <arpa/inet.h>
#include <poll.h>
#include <pthread.h>
#include <string.h>
#include <unistd.h>

#include "tests/support/transfer_rig.h"
#include "transports/transfer/runtime.h"

#define THREADS 4

static const struct rig_options on_tcp = { .settings = { .transports = "tcp" } };

static struct gpt_engine *open_named(const char *name)
{
    struct gpt_engine *engine =
        gpt_open(&(struct gpt_settings){ .name = name, .listen = "127.0.0.1" });

    CU_ASSERT_PTR_NOT_NULL_FATAL(engine);
    return engine;
}

static struct gpt_peer *dial(struct gpt_engine *from, const char *name, struct gpt_engine *to)
{
    return gpt_peer_add(from, name, rig_key, "127.0.0.1", gpt_port(to));
}

static void assert_rig_is_unharmed(struct rig *rig)
{
    ASSERT_INT(rig_run(rig, rig_request(rig, GPT_WRITE, 0, rig->options.bytes)), GPT_OK);
    CU_ASSERT(rig_ends_agree(rig));
}

static void test_wrong_settings_are_refused(void)
{
    struct gpt_engine *engine = open_named("a");
    const struct {
        struct gpt_settings settings;
        int status;
        const char *why;
    } cases[] = {
        { { 0 }, GPT_INVALID, "an engine needs a name" },
        { { "b", "localhost" }, GPT_INVALID, "\"localhost\" is not a numeric" },
        { { "b", "127.0.0.1", .port = 70000 }, GPT_INVALID, "70000 is not a port" },
        { { "b", "127.0.0.1", .port = gpt_port(engine) }, GPT_FAILED, "already in use" },
        { { "b", .transports = "tcp,pigeon" }, GPT_INVALID, "\"pigeon\" is unknown" },
        { { "b", .transports = "tcp,tcp" }, GPT_INVALID, "named twice" },
        { { "b", .streams = 17 }, GPT_INVALID, "at most 16" },
    };

    for (size_t i = 0; i < G_N_ELEMENTS(cases); i++)
        ASSERT_NO_HANDLE(gpt_open(&cases[i].settings), cases[i].status, cases[i].why);
    ASSERT_NO_HANDLE(gpt_peer_add(engine, "a", rig_key, NULL, 0), GPT_INVALID, "another name");
    gpt_allocate(engine, "x", 1, 0);
    ASSERT_NO_HANDLE(gpt_allocate(engine, "x", 1, 0), GPT_INVALID, "x is registered already");
    gpt_close(engine);
}

static void test_a_link_is_opened_by_name(void)
{
    AUTO(rig) rig = rig_new(&on_tcp);
    const uint8_t key[GPT_KEY_BYTES] = { 0xab, [31] = 0x01 };
    g_autofree char *text = g_strdup_printf(
        "{\"name\": \"user\", \"peers\": [{\"name\": \"far\", \"address\": \"127.0.0.1\", "
        "\"port\": %d, \"key\": \"aB%060d01\"}]}",
        gpt_port(rig->far.engine), 0);
    struct gpt_engine *engine;

    ASSERT_NO_HANDLE(gpt_open_link("kv"), GPT_NOT_FOUND, "GPUPROV_LINKS is not set");
    g_setenv("GPUPROV_LINKS", unit_directory(), true);
    ASSERT_NO_HANDLE(gpt_open_link("kv"), GPT_NOT_FOUND, "kv.json");
    g_file_set_contents("kv.json", "{\"name\": \"user\", \"peers\": [{\"key\": \"ab\"}]}", -1,
                        NULL);
    ASSERT_NO_HANDLE(gpt_open_link("kv"), GPT_INVALID, "kv.json: a peer's key must be 64");
    g_file_set_contents("kv.json", text, -1, NULL);
    gpt_peer_add(rig->far.engine, "user", key, NULL, 0);
    engine = gpt_open_link("kv");
    CU_ASSERT_PTR_NOT_NULL_FATAL(engine);
    ASSERT_INT(gpt_peer_wait(gpt_peer_find(engine, "far"), RIG_WAIT_MS), GPT_OK);
    ASSERT_TEXT(rig_info(gpt_peer_find(engine, "far")).detail,
                "shm: on far: its settings do not name it");
    gpt_close(engine);
}

static void test_a_wrong_key_or_name_is_refused_and_harms_nothing(void)
{
    AUTO(rig) rig = rig_new(&on_tcp);
    struct gpt_engine *impostor = open_named("near"), *stranger = open_named("stranger");
    struct gpt_peer *peer = gpt_peer_add(impostor, "far", (uint8_t[GPT_KEY_BYTES]){ 1 },
                                         "127.0.0.1", gpt_port(rig->far.engine));

    ASSERT_REFUSED(gpt_peer_wait(peer, RIG_WAIT_MS), GPT_DENIED, "must have the same key");
    ASSERT_NO_HANDLE(gpt_segment_open(dial(stranger, "far", rig->far.engine), "data", RIG_WAIT_MS),
                     GPT_DENIED, "each end must know the other's name");
    gpt_close(impostor);
    gpt_close(stranger);
    assert_rig_is_unharmed(rig);
    ASSERT_INT(rig_info(rig->far.peer).connections, 1);
}

static void test_a_removed_peer_is_locked_out_until_it_is_added_again(void)
{
    AUTO(rig) rig = rig_new(&on_tcp);

    gpt_peer_remove(rig->far.peer);
    gpt_event_free(rig_event(&rig->near, GPT_DISCONNECTED));
    ASSERT_REFUSED(gpt_peer_wait(rig->near.peer, RIG_WAIT_MS), GPT_DENIED, "authentication failed");
    ASSERT_NO_HANDLE(gpt_peer_find(rig->far.engine, "near"), GPT_NOT_FOUND, "no peer named near");
    CU_ASSERT(gpt_peer_add(rig->far.engine, "near", rig_key, NULL, 0) == rig->far.peer);
    ASSERT_INT(gpt_peer_wait(rig->near.peer, RIG_WAIT_MS), GPT_OK);
    assert_rig_is_unharmed(rig);
}

static void test_a_malformed_frame_ends_the_connection_and_harms_nothing(void)
{
    static const struct {
        struct frame_header header;
        uint32_t body[FRAME_ALIGNMENT / 4];
    } frames[] = {
        { { 0, 0 } },
        { { 99, 0 } },
        { { FRAME_HELLO, 4 } },
        { { FRAME_NOTIFICATION, UINT32_MAX } },
        { { FRAME_WRITE, 15 } },
        { { FRAME_WRITE, 16 }, { 1, UINT32_MAX } },
        { { FRAME_READ, 16 }, { 1, 0 } },
        { { FRAME_DATA, 1 } },
        { { FRAME_DONE, 1 } },
        { { FRAME_TWIN, 1 }, { 200 } },
        { { FRAME_TWIN, 4 }, { 0x0200 } },
        { { FRAME_OPEN, 2 } },
        { { FRAME_OPENED, 4 } },
        { { FRAME_CREDIT, 8 }, { 1 } },
        { { FRAME_FENCE, 2 }, { 0xff00 } },
        { { FRAME_FENCED, 2 } },
    };

    for (size_t i = 0; i < G_N_ELEMENTS(frames); i++) {
        AUTO(rig) rig = rig_new(&(struct rig_options){ { .plaintext = 1, .no_worker = 1 } });
        ssize_t size = (ssize_t)MIN(frame_head_bytes(frames[i].header), sizeof frames[i]);
        struct gpt_event *event;

        ASSERT_INT(write(rig->near.peer->cable->fd, &frames[i], size), size);
        event = rig_event(&rig->far, GPT_DISCONNECTED);
        ASSERT_CONTAINS(event->data, "the peer sent a malformed frame");
        gpt_event_free(event);
        CU_ASSERT(is_zero(rig->far.memory, rig->options.bytes));
        assert_rig_is_unharmed(rig);
    }
}

static int connect_silently(struct gpt_engine *engine)
{
    struct sockaddr_in address = { AF_INET, htons(gpt_port(engine)), { htonl(INADDR_LOOPBACK) } };
    int fd = socket(AF_INET, SOCK_STREAM, 0);

    ASSERT_INT(connect(fd, (struct sockaddr *)&address, sizeof address), 0);
    return fd;
}

static bool is_hung_up(int fd, int timeout_ms)
{
    return poll(&(struct pollfd){ fd, POLLRDHUP }, 1, timeout_ms) == 1;
}

static void test_connections_that_do_not_authenticate_are_bounded(void)
{
    AUTO(rig) rig = rig_new(&(struct rig_options){ { .timeout_ms = 600000 } });
    struct gpt_engine *hasty =
        gpt_open(&(struct gpt_settings){ "hasty", "127.0.0.1", .timeout_ms = 50 });
    int fds[66];

    for (size_t i = 0; i < 65; i++)
        fds[i] = connect_silently(rig->far.engine);
    CU_ASSERT(is_hung_up(fds[0], RIG_WAIT_MS) && !is_hung_up(fds[1], 0));
    ASSERT_INT(write(fds[1], "GET / HTTP/1.0\r\n\r\n", 18), 18);
    CU_ASSERT(is_hung_up(fds[1], RIG_WAIT_MS));
    fds[65] = connect_silently(hasty);
    CU_ASSERT(is_hung_up(fds[65], RIG_WAIT_MS));
    assert_rig_is_unharmed(rig);
    for (size_t i = 0; i < G_N_ELEMENTS(fds); i++)
        close(fds[i]);
    gpt_close(hasty);
}

static void test_when_both_dial_one_connection_remains(void)
{
    for (int i = 0; i < 20; i++) {
        struct end a = { open_named("a") }, b = { open_named("b") };
        struct gpt_event *event;

        a.peer = gpt_peer_add(a.engine, "b", rig_key, NULL, 0);
        b.peer = dial(b.engine, "a", a.engine);
        dial(a.engine, "b", b.engine);
        gpt_allocate(b.engine, "data", 1, 0);
        CU_ASSERT_PTR_NOT_NULL(gpt_segment_open(a.peer, "data", RIG_WAIT_MS));
        ASSERT_INT(gpt_notify(a.peer, "hi", 2, 0), GPT_OK);
        event = rig_event(&b, GPT_NOTIFICATION);
        ASSERT_TEXT(event->data, "hi");
        gpt_event_free(event);
        gpt_close(a.engine);
        gpt_close(b.engine);
    }
}

static void test_an_adopted_socket_needs_no_port_and_encrypts_unless_both_decline(void)
{
    struct gpt_engine *a = gpt_open(&(struct gpt_settings){ "a", .transports = "tcp" });
    struct gpt_engine *b = gpt_open(&(struct gpt_settings){ "b", .plaintext = 1 });
    struct gpt_peer *peer = gpt_peer_add(a, "b", rig_key, NULL, 0);
    struct gpt_region *far = gpt_allocate(b, "data", MIB(3), GPT_REMOTE_WRITE);
    struct gpt_request request = { .local = gpt_allocate(a, NULL, MIB(3), 0), .length = MIB(3) };
    struct gpt_batch *batch = gpt_batch_new(a, 1);
    int fds[2];

    fill_random(gpt_region_address(request.local), MIB(3));
    socketpair(AF_UNIX, SOCK_STREAM, 0, fds);
    ASSERT_REFUSED(gpt_peer_adopt(peer, -1, true), GPT_INVALID, "not a stream socket");
    ASSERT_INT(gpt_peer_adopt(peer, fds[0], true), GPT_OK);
    ASSERT_INT(gpt_peer_adopt(gpt_peer_add(b, "a", rig_key, NULL, 0), fds[1], false), GPT_OK);
    request.remote = gpt_segment_open(peer, "data", RIG_WAIT_MS);
    ASSERT_INT(gpt_submit(batch, &request, 1), GPT_OK);
    ASSERT_INT(gpt_wait(batch, RIG_WAIT_MS), GPT_OK);
    CU_ASSERT(rig_info(gpt_peer_find(b, "a")).encrypted && gpt_port(a) == 0);
    CU_ASSERT(memcmp(gpt_region_address(far), gpt_region_address(request.local), MIB(3)) == 0);
    gpt_close(a);
    gpt_close(b);
}

static void test_a_restarted_peer_is_rejoined_and_its_old_segments_are_stale(void)
{
    for (int way = 0; way < 3; way++) {
        AUTO(rig) rig = rig_new(&(struct rig_options){ { .transports = way == 0 ? "tcp" : NULL },
                                                       .allocate = way == 1,
                                                       .far_dials = way == 2 });
        uint64_t incarnation = rig_info(rig->near.peer).incarnation;
        struct gpt_request request = rig_request(rig, GPT_WRITE, 0, 100);
        struct gpt_event *event;

        ASSERT_INT(rig_run(rig, request), GPT_OK);
        rig_stop_far(rig);
        gpt_event_free(rig_event(&rig->near, GPT_DISCONNECTED));
        ASSERT_REFUSED(gpt_notify(rig->near.peer, "", 0, -1), GPT_UNREACHABLE, "peer far: ");
        rig_submit(rig, &request, 1);
        rig_start_far(rig);
        event = rig_event(&rig->near, GPT_CONNECTED);
        CU_ASSERT(event->incarnation != incarnation);
        gpt_event_free(event);
        ASSERT_REFUSED(gpt_wait(rig->batch, RIG_WAIT_MS), GPT_STALE, "the peer has restarted");
        ASSERT_REFUSED(rig_run(rig, request), GPT_STALE, "open the segment again");
        CU_ASSERT(is_zero(rig->far.memory, 100));
        rig->segment = gpt_segment_open(rig->near.peer, "data", RIG_WAIT_MS);
        assert_rig_is_unharmed(rig);
    }
}

static void test_a_dead_peer_holds_up_no_other_and_its_requests_end(void)
{
    AUTO(rig) rig = rig_new(
        &(struct rig_options){ { .transports = "tcp", .timeout_ms = 700 }, .bytes = MIB(16) });
    struct gpt_engine *dead = open_named("dead");
    struct gpt_peer *near = gpt_peer_add(dead, "near", rig_key, NULL, 0);
    struct gpt_peer *peer = dial(rig->near.engine, "dead", dead);
    struct gpt_batch *stuck = gpt_batch_new(rig->near.engine, 1);
    struct gpt_request request = rig_request(rig, GPT_WRITE, 0, MIB(16));

    gpt_allocate(dead, "data", MIB(16), GPT_REMOTE_WRITE);
    ASSERT_INT(gpt_peer_wait(near, RIG_WAIT_MS), GPT_OK);
    request.remote = gpt_segment_open(peer, "data", RIG_WAIT_MS);
    progress_stop(dead);
    ASSERT_INT(gpt_submit(stuck, &request, 1), GPT_OK);
    ASSERT_INT(rig_run(rig, rig_request(rig, GPT_WRITE, 0, 100)), GPT_OK);
    ASSERT_INT(gpt_poll(stuck), GPT_PENDING);
    ASSERT_REFUSED(gpt_wait(stuck, RIG_WAIT_MS), GPT_UNREACHABLE,
                   "it failed on tcp rail 0: no answer in 700 ms");
    gpt_close(dead);
}

static void test_a_trickle_of_writes_does_not_put_off_the_deadline(void)
{
    AUTO(rig) rig = rig_new(&(struct rig_options){ { .transports = "tcp", .timeout_ms = 700 } });
    struct gpt_request request = rig_request(rig, GPT_WRITE, 0, 8);

    progress_stop(rig->far.engine);
    for (int i = 0; i < 100 && rig_info(rig->near.peer).connected; i++) {
        ASSERT_INT(gpt_submit(rig->batch, &request, 1), GPT_OK);
        gpt_wait(rig->batch, 50);
    }
    CU_ASSERT(!rig_info(rig->near.peer).connected);
}

static void test_notifications_keep_their_order_and_wait_for_the_receiver(void)
{
    AUTO(rig) rig = rig_new(&on_tcp);
    size_t sent = 0;

    ASSERT_REFUSED(gpt_notify(rig->near.peer, "", MIB(1) + 1, 0), GPT_INVALID, "at most 1048576");
    while (sent < 100 && gpt_notify(rig->near.peer, rig->near.memory, MIB(1) - sent, 0) == GPT_OK)
        sent++;
    ASSERT_CONTAINS(gpt_last_error(), "no room for a notification");
    ASSERT_INT(sent, 7);
    assert_rig_is_unharmed(rig);
    for (size_t i = 0; i < 20; i++) {
        struct gpt_event *event = rig_event(&rig->far, GPT_NOTIFICATION);

        CU_ASSERT(event->size == MIB(1) - i && event->peer == rig->far.peer);
        CU_ASSERT(memcmp(event->data, rig->near.memory, event->size) == 0);
        gpt_event_free(event);
        if (i >= 3 && sent < 20)
            ASSERT_INT(gpt_notify(rig->near.peer, rig->near.memory, MIB(1) - sent++, RIG_WAIT_MS),
                       GPT_OK);
    }
    ASSERT_NO_HANDLE(gpt_receive(rig->far.engine, NULL, 0), GPT_TIMEOUT, "nothing was received");
}

static void test_a_last_notification_leaves_before_the_engine_closes(void)
{
    AUTO(rig) rig = rig_new(&on_tcp);

    gpt_notify(rig->far.peer, rig->near.memory, MIB(1), 0);
    rig_stop_far(rig);
    gpt_event_free(rig_event(&rig->near, GPT_NOTIFICATION));
    gpt_event_free(rig_event(&rig->near, GPT_DISCONNECTED));
}

static bool sleeps_for_good(struct gpt_engine *engine)
{
    LOCKED(engine);
    const struct sleeper *worker = &engine->progress.worker;

    return worker->asleep && worker->on_duty && worker->until_us == NEVER;
}

static void test_an_idle_link_sleeps_with_no_timer(void)
{
    AUTO(rig) rig = rig_new(&(struct rig_options){ { .streams = 2 } });
    bool asleep = false;

    assert_rig_is_unharmed(rig);
    for (int i = 0; i < RIG_WAIT_MS && !asleep; i++) {
        g_usleep(1000);
        asleep = sleeps_for_good(rig->near.engine) && sleeps_for_good(rig->far.engine);
    }
    CU_ASSERT(asleep);
}

static void test_an_answer_that_a_spinning_caller_held_back_is_sent_by_the_worker(void)
{
    AUTO(rig) rig = rig_new(&on_tcp);
    struct gpt_request request = rig_request(rig, GPT_WRITE, 0, 8);

    for (int i = 0; i < 20; i++) {
        gpt_progress(rig->far.engine, 0);
        rig_submit(rig, &request, 1);
        gpt_progress(rig->far.engine, 0);
        ASSERT_INT(gpt_wait(rig->batch, RIG_WAIT_MS), GPT_OK);
    }
    ASSERT_INT(rig_metrics(rig, "tcp").failures, 0);
}

struct job {
    struct rig *rig;
    size_t index;
    pthread_t thread;
    int failures;
};

static void *write_and_notify(void *data)
{
    struct job *job = data;
    struct rig *rig = job->rig;
    size_t share = rig->options.bytes / THREADS;

    for (int i = 0; i < 50; i++) {
        struct gpt_batch *batch = gpt_batch_new(rig->near.engine, 1);
        struct gpt_request request = rig_request(rig, GPT_WRITE, job->index * share, share);

        request.local = gpt_register(rig->near.engine, NULL, rig->near.memory, share * THREADS, 0);
        request.remote = gpt_segment_open(rig->near.peer, "data", RIG_WAIT_MS);
        job->failures += gpt_submit(batch, &request, 1) != GPT_OK;
        job->failures += i % 2 && gpt_wait(batch, RIG_WAIT_MS) != GPT_OK;
        gpt_unregister(request.local);
        gpt_segment_close(request.remote);
        gpt_batch_free(batch);
        job->failures += gpt_notify(rig->near.peer, &i, sizeof i, RIG_WAIT_MS) != GPT_OK;
    }
    return NULL;
}

static void *receive_until_interrupted(void *data)
{
    struct job *job = data;
    struct gpt_event *event;

    while ((event = gpt_receive(job->rig->near.engine, NULL, 3 * RIG_WAIT_MS)))
        gpt_event_free(event);
    job->failures = gpt_last_status() != GPT_CANCELLED;
    return NULL;
}

static void test_threads_share_an_engine_with_or_without_a_worker(void)
{
    for (uint32_t way = 0; way < 4; way++) {
        AUTO(rig) rig = rig_new(&(struct rig_options){
            { .transports = way < 2 ? "tcp" : "shm", .no_worker = way % 2, .streams = 2 } });
        struct job jobs[THREADS + 1];

        for (size_t i = 0; i <= THREADS; i++) {
            jobs[i] = (struct job){ rig, i };
            pthread_create(&jobs[i].thread, NULL,
                           i < THREADS ? write_and_notify : receive_until_interrupted, &jobs[i]);
        }
        for (size_t i = 0; i < THREADS * 50; i++)
            gpt_event_free(rig_event(&rig->far, GPT_NOTIFICATION));
        for (size_t i = 0; i <= THREADS; i++) {
            if (i == THREADS)
                gpt_interrupt(rig->near.engine);
            pthread_join(jobs[i].thread, NULL);
            ASSERT_INT(jobs[i].failures, 0);
        }
        CU_ASSERT(rig_ends_agree(rig));
    }
}

const struct test tests[] = {
    { TEST(test_wrong_settings_are_refused) },
    { TEST(test_a_link_is_opened_by_name) },
    { TEST(test_a_wrong_key_or_name_is_refused_and_harms_nothing) },
    { TEST(test_a_removed_peer_is_locked_out_until_it_is_added_again) },
    { TEST(test_a_malformed_frame_ends_the_connection_and_harms_nothing) },
    { TEST(test_connections_that_do_not_authenticate_are_bounded) },
    { TEST(test_when_both_dial_one_connection_remains) },
    { TEST(test_an_adopted_socket_needs_no_port_and_encrypts_unless_both_decline) },
    { TEST(test_a_restarted_peer_is_rejoined_and_its_old_segments_are_stale) },
    { TEST(test_a_dead_peer_holds_up_no_other_and_its_requests_end) },
    { TEST(test_a_trickle_of_writes_does_not_put_off_the_deadline) },
    { TEST(test_notifications_keep_their_order_and_wait_for_the_receiver) },
    { TEST(test_a_last_notification_leaves_before_the_engine_closes) },
    { TEST(test_an_idle_link_sleeps_with_no_timer) },
    { TEST(test_an_answer_that_a_spinning_caller_held_back_is_sent_by_the_worker) },
    { TEST(test_threads_share_an_engine_with_or_without_a_worker) },
    { 0 },
};
