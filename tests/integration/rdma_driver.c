/*
 * rdma_driver.c - an engine in a guest of the RDMA rig, which test_rdma.py works line by line.
 *
 *   rdma_driver NAME ADDRESS PEER [PEER_ADDRESS]
 *
 * Each answer is "DONE", and JSON with the status of the command and the state of the link.
 */
#include <errno.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "base/json.h"
#include "tests/cuda/libcuda.h"
#include "transports/transfer/rdma_queue.h"

/* There only when the stand-in CUDA driver is preloaded. */
#pragma weak standin_allocate

#define PORT 7400
#define WAIT_MS 90000
#define REGIONS_MAX 8

static struct memory {
    uint64_t *words;
    size_t size;
    struct gpt_region *region;
    struct gpt_segment *segment; /* the peer's of the same number */
} memories[REGIONS_MAX];

static struct gpt_engine *engine;
static struct gpt_peer *peer;
static struct gpt_batch *batch;
static bool reads_become_writes;

static uint64_t number(const char *text)
{
    return text ? g_ascii_strtoull(text, NULL, 10) : 0;
}

/* The linker sends these calls here. */
struct ibv_qp *__real_ibv_create_qp(struct ibv_pd *domain, struct ibv_qp_init_attr *shape);
struct ibv_qp *__wrap_ibv_create_qp(struct ibv_pd *domain, struct ibv_qp_init_attr *shape);
int __real_ibv_query_device(struct ibv_context *context, struct ibv_device_attr *limits);
int __wrap_ibv_query_device(struct ibv_context *context, struct ibv_device_attr *limits);
bool __real_rdma_queue_post(struct rdma_queue *queue, struct slice *const *slices, size_t count,
                            struct error *err);
bool __wrap_rdma_queue_post(struct rdma_queue *queue, struct slice *const *slices, size_t count,
                            struct error *err);

/* As on a device that has no reliable connections. */
struct ibv_qp *__wrap_ibv_create_qp(struct ibv_pd *domain, struct ibv_qp_init_attr *shape)
{
    if (!str_equal(domain->context->device->name, getenv("UNRELIABLE_DEVICE")))
        return __real_ibv_create_qp(domain, shape);
    errno = EOPNOTSUPP;
    return NULL;
}

/* Software RDMA has no limit of its own on a region's size. */
int __wrap_ibv_query_device(struct ibv_context *context, struct ibv_device_attr *limits)
{
    int result = __real_ibv_query_device(context, limits);

    if (getenv("REGION_BYTES_MAX"))
        limits->max_mr_size = number(getenv("REGION_BYTES_MAX"));
    return result;
}

/* Past the runtime's check of rights, so that only the peer's device can refuse. */
bool __wrap_rdma_queue_post(struct rdma_queue *queue, struct slice *const *slices, size_t count,
                            struct error *err)
{
    for (size_t i = 0; reads_become_writes && i < count; i++)
        slices[i]->op = GPT_WRITE;
    return __real_rdma_queue_post(queue, slices, count, err);
}

static uint64_t word_at(size_t place, uint64_t seed)
{
    return (place + 1) * 0x9e3779b97f4a7c15 * (2 * seed + 1);
}

/* fill REGION SEED */
static int fill(struct memory *memory, char **words)
{
    uint64_t seed = number(words[0]);

    for (size_t i = 0; i < memory->size / sizeof(uint64_t); i++)
        memory->words[i] = word_at(i, seed);
    return GPT_OK;
}

/* differences REGION SEED: how many words are not as `fill` would make them */
static int differences(struct memory *memory, char **words)
{
    uint64_t seed = number(words[0]);
    int count = 0;

    for (size_t i = 0; i < memory->size / sizeof(uint64_t); i++)
        count += memory->words[i] != word_at(i, seed);
    return count;
}

/* register REGION host|constant|gpu|peermem SIZE RIGHTS: filled from seed 0 */
static int register_memory(struct memory *memory, char **words)
{
    g_autofree char *name = g_strdup_printf("%td", memory - memories);
    bool peermem = str_equal(words[0], "peermem"), gpu = peermem || str_equal(words[0], "gpu");
    char *contents, *address;

    memory->size = number(words[1]);
    if (gpu && standin_allocate)
        address = standin_allocate(memory->size, peermem ? STANDIN_PEERMEM : 0, &contents);
    else
        address = contents =
            mmap(NULL, memory->size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    memory->words = (uint64_t *)contents;
    fill(memory, (char *[]){ NULL });
    if (str_equal(words[0], "constant"))
        mprotect(address, memory->size, PROT_READ);
    memory->region =
        gpt_register(engine, name, address, memory->size, number(words[2]) | (gpu ? GPT_GPU : 0));
    return memory->region ? GPT_OK : gpt_last_status();
}

/* unregister REGION */
static int unregister_memory(struct memory *memory, char **words)
{
    gpt_unregister(g_steal_pointer(&memory->region));
    gpt_segment_close(g_steal_pointer(&memory->segment));
    return GPT_OK;
}

/* start REGION read|write|forged BLOCK: all of it, the even blocks first so that none merge */
static int start(struct memory *memory, char **words)
{
    g_autofree char *name = g_strdup_printf("%td", memory - memories);
    size_t block = MAX(number(words[1]), 1), count = (memory->size + block - 1) / block;
    g_autofree struct gpt_request *requests = g_new0(struct gpt_request, count);

    if (!memory->segment && !(memory->segment = gpt_segment_open(peer, name, WAIT_MS)))
        return gpt_last_status();
    for (size_t i = 0, half = (count + 1) / 2; i < count; i++) {
        size_t offset = (i < half ? 2 * i : 2 * (i - half) + 1) * block;

        requests[i] = (struct gpt_request){
            .op = str_equal(words[0], "write") ? GPT_WRITE : GPT_READ,
            .local = memory->region,
            .local_offset = offset,
            .remote = memory->segment,
            .remote_offset = offset,
            .length = MIN(block, memory->size - offset),
        };
    }
    reads_become_writes = str_equal(words[0], "forged");
    gpt_batch_free(batch);
    batch = gpt_batch_new(engine, count);
    return gpt_submit(batch, requests, count);
}

static int wait_for_batch(struct memory *memory, char **words)
{
    return gpt_wait(batch, WAIT_MS);
}

static int wait_for_peer(struct memory *memory, char **words)
{
    return gpt_peer_wait(peer, WAIT_MS);
}

static const struct command {
    const char *name;
    int (*run)(struct memory *memory, char **words);
} commands[] = {
    { "connect", wait_for_peer },        { "register", register_memory },
    { "unregister", unregister_memory }, { "fill", fill },
    { "differences", differences },      { "start", start },
    { "wait", wait_for_batch },          { 0 },
};

static void answer(int status)
{
    g_autoptr(json_object) state = json_object_new_object();
    struct gpt_metrics metrics[2];
    struct gpt_rail_info rails[2];
    struct gpt_peer_info info;

    json_set_int(state, "status", status);
    json_set_string(state, "error", status < 0 ? gpt_last_error() : "");
    gpt_peer_info(peer, &info);
    json_set_string(state, "transport", info.transport);
    json_set_string(state, "detail", info.detail);
    json_set_int(state, "rails", info.rails);
    for (size_t i = 0, count = gpt_peer_rails(peer, rails, 2); i < count; i++)
        json_set_string(state, rails[i].name, rails[i].detail);
    for (size_t i = 0, count = gpt_metrics(engine, metrics, 2); i < count; i++) {
        json_object *each = json_object_new_object();

        json_set_int(each, "bytes", (int64_t)metrics[i].bytes);
        json_set_int(each, "staged", (int64_t)metrics[i].staged_bytes);
        json_set_int(each, "failovers", (int64_t)metrics[i].failovers);
        json_set(state, metrics[i].transport, each);
    }
    printf("DONE %s\n", json_text(state));
    fflush(stdout);
}

/* Any other word only asks for the state. */
static int obey(char **words)
{
    for (const struct command *command = commands; words[0] && command->name; command++) {
        if (str_equal(words[0], command->name))
            return command->run(&memories[number(words[1]) % REGIONS_MAX], words + 2);
    }
    return GPT_OK;
}

int main(int argc, char **argv)
{
    static const uint8_t key[GPT_KEY_BYTES] = { 7 };
    char line[256];

    engine = gpt_open(&(struct gpt_settings){
        .name = argv[1],
        .listen = argv[2],
        .port = PORT,
        .transports = "rdma,tcp",
        .plaintext = true, /* ciphers are slow under emulation */
        .timeout_ms = number(getenv("TIMEOUT_MS")),
    });
    peer = engine ? gpt_peer_add(engine, argv[3], key, argv[4], argv[4] ? PORT : 0) : NULL;
    if (!peer) {
        printf("DONE %s\n", gpt_last_error());
        return 1;
    }
    answer(GPT_OK);
    while (fgets(line, sizeof line, stdin) && !str_equal(line, "quit\n")) {
        g_auto(GStrv) words = g_strsplit(g_strchomp(line), " ", -1);

        answer(obey(words));
    }
    gpt_close(engine);
    return 0;
}
