/*
 * GPU memory through the shipped engine and real TCP, on the stand-in driver of tests/cuda. Its
 * device addresses fault, so any direct touch of one ends the program or fails the request.
 */
#include "tests/support/unit.h"

#include <string.h>
#include <unistd.h>

#include "tests/cuda/libcuda.h"
#include "transports/transfer/cuda.h"

#define SIZE (MIB(9) + 4096)
#define WAIT_MS 60000
#define BOTH_RIGHTS (GPT_REMOTE_READ | GPT_REMOTE_WRITE)
#define CUDA_ERROR_ILLEGAL_ADDRESS 700

struct ends {
    struct gpt_engine *near, *far;
    struct gpt_peer *peer;
};

struct memory {
    char *contents;
    struct gpt_region *region;
};

static struct ends ends_open(void)
{
    static const uint8_t key[GPT_KEY_BYTES] = { 7 };
    struct ends ends = {
        gpt_open(&(struct gpt_settings){ "near", NULL, "tcp" }),
        gpt_open(&(struct gpt_settings){ "far", "127.0.0.1", "tcp" }),
    };

    gpt_peer_add(ends.far, "near", key, NULL, 0);
    ends.peer = gpt_peer_add(ends.near, "far", key, "127.0.0.1", gpt_port(ends.far));
    ASSERT_INT(gpt_peer_wait(ends.peer, WAIT_MS), GPT_OK);
    return ends;
}

static void ends_close(struct ends *ends)
{
    const struct standin_counts *counts = standin_counts();

    gpt_close(ends->near);
    gpt_close(ends->far);
    ASSERT_INT(counts->streams, 0);
    ASSERT_INT(counts->pins, 0);
    ASSERT_INT(counts->retains, 0);
    ASSERT_INT(counts->contexts_pushed, 0);
}

static struct memory on_gpu(struct gpt_engine *engine, const char *name, unsigned flags)
{
    struct memory memory;
    void *address = standin_allocate(SIZE, flags, &memory.contents);

    memory.region = gpt_register(engine, name, address, SIZE, GPT_GPU | (name ? BOTH_RIGHTS : 0));
    CU_ASSERT_PTR_NOT_NULL_FATAL(memory.region);
    return memory;
}

static struct memory on_host(struct gpt_engine *engine, const char *name)
{
    struct gpt_region *region = gpt_allocate(engine, name, SIZE, name ? BOTH_RIGHTS : 0);

    return (struct memory){ gpt_region_address(region), region };
}

static void fill(char *contents)
{
    uint32_t word = g_random_int();

    for (int64_t at = 0; at < SIZE; at += sizeof word, word = word * 1664525 + 1013904223)
        memcpy(contents + at, &word, sizeof word);
}

/* Between the local region from its 5th byte and the segment from its 12th. */
static int move(const struct ends *ends, enum gpt_op op, struct gpt_region *local, const char *name)
{
    struct gpt_segment *segment = gpt_segment_open(ends->peer, name, WAIT_MS);
    struct gpt_batch *batch = gpt_batch_new(ends->near, 1);
    int status;

    CU_ASSERT_PTR_NOT_NULL_FATAL(segment);
    ASSERT_INT(
        gpt_submit(batch, &(struct gpt_request){ op, 0, local, 4, segment, 11, SIZE - 11 }, 1),
        GPT_OK);
    status = gpt_wait(batch, WAIT_MS);
    gpt_batch_free(batch);
    gpt_segment_close(segment);
    return status;
}

static void expect_both_ways(const struct ends *ends, struct memory local, struct memory remote)
{
    fill(local.contents);
    ASSERT_INT(move(ends, GPT_WRITE, local.region, "target"), GPT_OK);
    ASSERT_INT(memcmp(local.contents + 4, remote.contents + 11, SIZE - 11), 0);
    fill(remote.contents);
    ASSERT_INT(move(ends, GPT_READ, local.region, "target"), GPT_OK);
    ASSERT_INT(memcmp(local.contents + 4, remote.contents + 11, SIZE - 11), 0);
}

static void test_local_gpu_memory_is_staged_through_pinned_buffers(void)
{
    struct standin_counts *counts = standin_counts();
    struct ends ends = ends_open();
    struct gpt_metrics metrics;

    counts->bytes_copied = counts->bytes_copied_pinned = 0;
    expect_both_ways(&ends, on_gpu(ends.near, NULL, 0), on_host(ends.far, "target"));
    gpt_metrics(ends.near, &metrics, 1);
    ASSERT_INT(metrics.staged_bytes, 2 * (SIZE - 11));
    ASSERT_INT(counts->bytes_copied, 2 * (SIZE - 11));
    ASSERT_INT(counts->bytes_copied_pinned, counts->bytes_copied);
    ends_close(&ends);
}

static void test_a_peers_gpu_memory_is_reached(void)
{
    struct ends ends = ends_open();

    expect_both_ways(&ends, on_host(ends.near, NULL), on_gpu(ends.far, "target", 0));
    ends_close(&ends);
}

static void test_gpu_to_gpu_with_memory_that_has_no_context(void)
{
    struct ends ends = ends_open();

    expect_both_ways(&ends, on_gpu(ends.near, NULL, STANDIN_NO_CONTEXT),
                     on_gpu(ends.far, "target", STANDIN_NO_CONTEXT));
    ASSERT_INT(standin_counts()->retains, 2);
    ends_close(&ends);
}

static void test_what_is_not_gpu_memory_is_refused(void)
{
    struct ends ends = ends_open();
    char host[64], *contents, *device = standin_allocate(4096, 0, &contents);

    CU_ASSERT_PTR_NULL(gpt_register(ends.far, "target", host, sizeof host, GPT_GPU));
    ASSERT_INT(gpt_last_status(), GPT_INVALID);
    ASSERT_CONTAINS(gpt_last_error(), "not GPU memory");
    CU_ASSERT_PTR_NULL(gpt_register(ends.far, "target", device + 96, 4001, GPT_GPU));
    ASSERT_INT(gpt_last_status(), GPT_INVALID);
    ASSERT_CONTAINS(gpt_last_error(), "ends 4000 bytes after the address");
    CU_ASSERT_PTR_NULL(gpt_segment_open(ends.peer, "target", WAIT_MS));
    ASSERT_INT(gpt_last_status(), GPT_NOT_FOUND);
    ends_close(&ends);
}

static void test_a_failed_copy_fails_the_request_in_the_drivers_words(void)
{
    struct ends ends = ends_open();
    struct memory local = on_gpu(ends.near, NULL, 0), remote = on_host(ends.far, "target");

    standin_counts()->copy_error = CUDA_ERROR_ILLEGAL_ADDRESS;
    for (enum gpt_op op = GPT_WRITE; op <= GPT_READ; op++) {
        ASSERT_INT(move(&ends, op, local.region, "target"), GPT_FAILED);
        ASSERT_CONTAINS(gpt_last_error(),
                        "an illegal memory access was encountered (CUDA error 700)");
    }
    standin_counts()->copy_error = 0;
    expect_both_ways(&ends, local, remote);
    ends_close(&ends);
}

static void test_a_range_is_shared_as_whole_pages(void)
{
    const int64_t page = sysconf(_SC_PAGESIZE);
    char *contents, *start = (char *)standin_allocate(4 * page, 0, &contents) + 2 * page + 100;
    g_autofree char *folder = NULL;
    struct error err = { 0 };
    uint64_t offset = 0;
    void *handle = NULL;
    int fd;

    CU_ASSERT_FATAL(cuda_device.claim(start, page, &handle, &err));
    fd = cuda_device.share(handle, start, page, &offset);
    ASSERT_INT(lseek(fd, 0, SEEK_CUR), 2 * page);
    ASSERT_INT(offset, 100);
    ASSERT_INT(close(fd), 0);
    ASSERT_INT(cuda_device.share(handle, start, 2 * page, &offset), -1);
    folder = cuda_device.sysfs_folder(handle);
    ASSERT_TEXT(folder, "/sys/bus/pci/devices/0000:3b:00.0");
    cuda_device.release(handle);
    ASSERT_INT(standin_counts()->contexts_pushed, 0);
}

const struct test tests[] = {
    { TEST(test_local_gpu_memory_is_staged_through_pinned_buffers) },
    { TEST(test_a_peers_gpu_memory_is_reached) },
    { TEST(test_gpu_to_gpu_with_memory_that_has_no_context) },
    { TEST(test_what_is_not_gpu_memory_is_refused) },
    { TEST(test_a_failed_copy_fails_the_request_in_the_drivers_words) },
    { TEST(test_a_range_is_shared_as_whole_pages) },
    { 0 },
};
