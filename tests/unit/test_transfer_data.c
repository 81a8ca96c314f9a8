/*
 * The right bytes arrive, and the wrong requests are refused, on each real transport.
 */
#include <errno.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "tests/support/transfer_rig.h"
#include "transports/transfer/runtime.h"

static const struct way {
    const char *transport;
    struct rig_options options;
} ways[] = {
    { "tcp", { .settings = { .transports = "tcp" } } },
    { "tcp", { .settings = { .transports = "tcp", .plaintext = 1, .no_worker = 1 } } },
    { "tcp", { .settings = { .transports = "tcp", .streams = 3 }, .far_dials = true } },
    { "tcp", { .settings = { .transports = "tcp", .streams = 4, .plaintext = 1 } } },
    { "shm", { .allocate = true } },
    { "shm", { .settings = { .no_worker = 1 } } },
};

#define EACH_WAY(way) for (const struct way *way = ways; way < ways + G_N_ELEMENTS(ways); way++)

static struct rig *rig_on(const struct way *way, size_t bytes)
{
    struct rig_options options = way->options;

    options.bytes = bytes;
    return rig_new(&options);
}

/* Covers the regions with blocks of every size, back to front so that none merge. */
static void run_scattered(struct rig *rig, enum gpt_op op)
{
    g_autoptr(GArray) requests = g_array_new(false, false, sizeof(struct gpt_request));

    for (size_t end = rig->options.bytes, i = 0; end > 0; i++) {
        size_t length = MIN(end, i < 3000 ? 1 + i * 37 % 2000 : (i - 2999) * 700001);
        struct gpt_request request = rig_request(rig, op, end -= length, length);

        g_array_append_val(requests, request);
    }
    rig_submit(rig, (struct gpt_request *)requests->data, requests->len);
    ASSERT_INT(gpt_wait(rig->batch, RIG_WAIT_MS), GPT_OK);
}

static void test_scattered_blocks_are_written_and_read_back(void)
{
    EACH_WAY(way) {
        AUTO(rig) rig = rig_on(way, MIB(20) + 3);

        run_scattered(rig, GPT_WRITE);
        CU_ASSERT(rig_ends_agree(rig));
        memset(rig->near.memory, 0, rig->options.bytes);
        run_scattered(rig, GPT_READ);
        CU_ASSERT(rig_ends_agree(rig) && !is_zero(rig->near.memory, rig->options.bytes));
        ASSERT_INT(rig_metrics(rig, way->transport).bytes, 2 * rig->options.bytes);
        ASSERT_TEXT(rig_info(rig->near.peer).transport, way->transport);
        ASSERT_INT(rig_info(rig->near.peer).rails, MAX(way->options.settings.streams, 1));
        ASSERT_INT(rig_info(rig->near.peer).encrypted, !way->options.settings.plaintext);
    }
}

static void test_reads_and_writes_mix_in_a_batch(void)
{
    EACH_WAY(way) {
        AUTO(rig) rig = rig_on(way, 64000);
        struct gpt_request requests[64];

        for (size_t i = 0; i < 64; i++)
            requests[i] = rig_request(rig, i % 3 ? GPT_WRITE : GPT_READ, i * 1000, 1000);
        rig_submit(rig, requests, 64);
        ASSERT_INT(gpt_wait(rig->batch, RIG_WAIT_MS), GPT_OK);
        CU_ASSERT(rig_ends_agree(rig));
        for (size_t i = 0; i < 64; i++)
            ASSERT_INT(is_zero(rig->near.memory + i * 1000, 1000), i % 3 == 0);
    }
}

static void test_bounds_and_rights_are_checked_and_the_rest_goes_ahead(void)
{
    AUTO(rig) rig = rig_on(ways, 4096);
    struct gpt_region *fixed = gpt_allocate(rig->far.engine, "fixed", 4096, GPT_REMOTE_READ);
    struct gpt_request requests[] = {
        rig_request(rig, GPT_WRITE, 100, 100), rig_request(rig, GPT_WRITE, 100, 100),
        rig_request(rig, GPT_WRITE, 4000, 97), rig_request(rig, GPT_WRITE, 100, 100),
        rig_request(rig, GPT_WRITE, 0, 100),   rig_request(rig, GPT_WRITE, 4096, 0),
    };

    requests[0].remote_offset = 3997;
    requests[1].remote_offset = UINT64_MAX - 10;
    requests[3].remote = gpt_segment_open(rig->near.peer, "fixed", RIG_WAIT_MS);
    rig_submit(rig, requests, G_N_ELEMENTS(requests));
    ASSERT_REFUSED(gpt_wait(rig->batch, RIG_WAIT_MS), GPT_BOUNDS,
                   "request 0: segment data of far: 100 bytes at offset 3997 are outside the "
                   "segment's 4096");
    ASSERT_REFUSED(gpt_request_status(rig->batch, 1, NULL), GPT_BOUNDS, "outside the segment");
    ASSERT_REFUSED(gpt_request_status(rig->batch, 2, NULL), GPT_BOUNDS, "outside the local region");
    ASSERT_REFUSED(gpt_request_status(rig->batch, 3, NULL), GPT_DENIED, "for peers to write");
    ASSERT_INT(gpt_request_status(rig->batch, 4, NULL), GPT_OK);
    ASSERT_INT(gpt_request_status(rig->batch, 5, NULL), GPT_OK);
    rig_info(rig->far.peer);
    CU_ASSERT(memcmp(rig->far.memory, rig->near.memory, 100) == 0);
    CU_ASSERT(is_zero(rig->far.memory + 100, 3996));
    CU_ASSERT(is_zero(gpt_region_address(fixed), 4096));
}

/* The near end's own checks are put out of action by changing what it knows of the segment. */
static void test_the_owner_checks_bounds_and_rights_too(void)
{
    EACH_WAY(way) {
        AUTO(rig) rig = rig_on(way, 8192);
        static char memory[8192];
        struct gpt_request request = rig_request(rig, GPT_WRITE, 0, 4097);

        gpt_register(rig->far.engine, "half", memory, 4096, GPT_REMOTE_WRITE);
        gpt_register(rig->far.engine, "fixed", memory, 8192, GPT_REMOTE_READ);
        request.remote = gpt_segment_open(rig->near.peer, "half", RIG_WAIT_MS);
        request.remote->buffer.size = 8192;
        ASSERT_REFUSED(rig_run(rig, request), GPT_BOUNDS, "out of its bounds");
        request.remote = gpt_segment_open(rig->near.peer, "fixed", RIG_WAIT_MS);
        request.remote->buffer.rights |= GPT_REMOTE_WRITE;
        ASSERT_REFUSED(rig_run(rig, request), GPT_DENIED, "rights do not allow");
        CU_ASSERT(is_zero(memory, sizeof memory));
        ASSERT_INT(rig_run(rig, rig_request(rig, GPT_WRITE, 0, 8192)), GPT_OK);
        ASSERT_INT(rig_info(rig->near.peer).connections, 1);
    }
}

static void test_an_unregistered_region_is_out_of_reach(void)
{
    EACH_WAY(way) {
        AUTO(rig) rig = rig_on(way, 4096);

        ASSERT_INT(rig_run(rig, rig_request(rig, GPT_READ, 0, 8)), GPT_OK);
        gpt_unregister(rig->far.region);
        ASSERT_REFUSED(rig_run(rig, rig_request(rig, GPT_WRITE, 8, 8)), GPT_STALE, "unregistered");
        ASSERT_REFUSED(rig_run(rig, rig_request(rig, GPT_READ, 8, 8)), GPT_STALE, "unregistered");
        CU_ASSERT(!is_zero(rig->near.memory + 8, 8));
        CU_ASSERT(!rig->far.own_memory || is_zero(rig->far.own_memory, 4096));
        ASSERT_NO_HANDLE(gpt_segment_open(rig->near.peer, "data", RIG_WAIT_MS), GPT_NOT_FOUND,
                         "peer far has no segment named data");
    }
}

static struct gpt_region *register_file(struct gpt_engine *engine, const char *name, size_t size)
{
    int fd = open(name, O_RDWR | O_CREAT | O_TRUNC, 0600);
    struct gpt_region *region =
        gpt_register_file(engine, name, fd, size, GPT_REMOTE_READ | GPT_REMOTE_WRITE);

    close(fd);
    return region;
}

static bool file_holds(const char *path, const char *memory, size_t size)
{
    g_autofree char *text = NULL;
    gsize length;

    return g_file_get_contents(path, &text, &length, NULL) && length == size &&
           memcmp(text, memory, size) == 0;
}

static void test_files_are_segments_and_local_regions(void)
{
    EACH_WAY(way) {
        const size_t size = MIB(9) + 5;
        AUTO(rig) rig = rig_on(way, size);
        struct gpt_request request = rig_request(rig, GPT_WRITE, 0, size);

        register_file(rig->far.engine, "theirs", size);
        request.remote = gpt_segment_open(rig->near.peer, "theirs", RIG_WAIT_MS);
        ASSERT_INT(rig_run(rig, request), GPT_OK);
        CU_ASSERT(file_holds("theirs", rig->near.memory, size));
        request.op = GPT_READ;
        request.local = register_file(rig->near.engine, "ours", size);
        ASSERT_INT(rig_run(rig, request), GPT_OK);
        CU_ASSERT(file_holds("ours", rig->near.memory, size));
        request.op = GPT_WRITE;
        request.remote = rig->segment;
        ASSERT_INT(rig_run(rig, request), GPT_OK);
        CU_ASSERT(rig_ends_agree(rig));
    }
}

static void test_a_file_that_is_too_short_fails_the_request_alone(void)
{
    AUTO(rig) rig = rig_on(ways, 4096);
    struct gpt_request theirs = rig_request(rig, GPT_READ, 0, 4096);
    struct gpt_request ours = rig_request(rig, GPT_WRITE, 0, 4096);

    register_file(rig->far.engine, "theirs", 4096);
    theirs.remote = gpt_segment_open(rig->near.peer, "theirs", RIG_WAIT_MS);
    ours.local = register_file(rig->near.engine, "ours", 4096);
    ASSERT_REFUSED(rig_run(rig, theirs), GPT_FAILED, "the peer could not read or write it");
    ASSERT_REFUSED(rig_run(rig, ours), GPT_FAILED, "shorter than its region");
    ASSERT_INT(rig_info(rig->near.peer).connections, 1);
}

/* The filter holds for this thread and those it starts. */
static void *open_rig_without_attach(void *data)
{
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_readv, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };

    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) != 0 ||
        prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER,
              &(struct sock_fprog){ G_N_ELEMENTS(rules), rules }) != 0)
        g_error("cannot filter system calls");
    return rig_new(&(struct rig_options){ 0 });
}

static void test_without_cross_memory_attach_ordinary_memory_goes_by_tcp(void)
{
    AUTO(rig) rig = NULL;
    struct gpt_request request;
    pthread_t thread;

    pthread_create(&thread, NULL, open_rig_without_attach, NULL);
    pthread_join(thread, (void **)&rig);
    ASSERT_INT(rig_run(rig, rig_request(rig, GPT_WRITE, 0, MIB(1))), GPT_OK);
    CU_ASSERT(rig_ends_agree(rig));
    ASSERT_INT(rig_metrics(rig, "tcp").bytes, MIB(1));
    ASSERT_CONTAINS(rig_info(rig->near.peer).detail,
                    "shm does not reach segment data: the kernel refuses cross-memory attach");
    gpt_allocate(rig->far.engine, "mapped", 100, GPT_REMOTE_WRITE);
    request = rig_request(rig, GPT_WRITE, 0, 100);
    request.remote = gpt_segment_open(rig->near.peer, "mapped", RIG_WAIT_MS);
    ASSERT_INT(rig_run(rig, request), GPT_OK);
    ASSERT_INT(rig_metrics(rig, "shm").bytes, 100);
}

static void test_everything_can_be_freed_in_mid_transfer(void)
{
    EACH_WAY(way) {
        for (int victim = 0; victim < 6; victim++) {
            AUTO(rig) rig = rig_on(way, MIB(1));
            struct gpt_request requests[48];

            for (size_t i = 0; i < G_N_ELEMENTS(requests); i++)
                requests[i] = rig_request(rig, i % 2, i % 2 * (MIB(1) / 2), MIB(1) / 2);
            rig_submit(rig, requests, G_N_ELEMENTS(requests));
            if (victim == 0) {
                gpt_batch_free(rig->batch);
            } else if (victim == 1) {
                gpt_unregister(rig->near.region);
                g_clear_pointer(&rig->near.own_memory, g_free);
                CU_ASSERT(gpt_poll(rig->batch) != GPT_PENDING);
            } else if (victim == 2) {
                gpt_segment_close(rig->segment);
                CU_ASSERT(gpt_poll(rig->batch) != GPT_PENDING);
            } else if (victim == 3 && !way->options.settings.no_worker) {
                gpt_unregister(rig->far.region);
                g_clear_pointer(&rig->far.own_memory, g_free);
                CU_ASSERT(gpt_wait(rig->batch, RIG_WAIT_MS) != GPT_TIMEOUT);
            } else if (victim == 4 && !way->options.settings.no_worker) {
                rig_stop_far(rig);
            }
        }
    }
}

const struct test tests[] = {
    { TEST(test_scattered_blocks_are_written_and_read_back) },
    { TEST(test_reads_and_writes_mix_in_a_batch) },
    { TEST(test_bounds_and_rights_are_checked_and_the_rest_goes_ahead) },
    { TEST(test_the_owner_checks_bounds_and_rights_too) },
    { TEST(test_an_unregistered_region_is_out_of_reach) },
    { TEST(test_files_are_segments_and_local_regions) },
    { TEST(test_a_file_that_is_too_short_fails_the_request_alone) },
    { TEST(test_without_cross_memory_attach_ordinary_memory_goes_by_tcp) },
    { TEST(test_everything_can_be_freed_in_mid_transfer) },
    { 0 },
};
