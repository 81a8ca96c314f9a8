#include "tests/support/transfer_rig.h"

#include <string.h>

#include "transports/transfer/runtime.h"

const uint8_t rig_key[GPT_KEY_BYTES] = "a key of thirty-two bytes, or so";

void fill_random(void *memory, size_t size)
{
    uint64_t word = g_random_int();

    for (size_t i = 0; i < size; i += sizeof word) {
        word = word * 6364136223846793005U + 1442695040888963407U;
        memcpy((char *)memory + i, &word, MIN(sizeof word, size - i));
    }
}

bool is_zero(const char *memory, size_t size)
{
    return memory[0] == 0 && memcmp(memory, memory + 1, size - 1) == 0;
}

static void end_open(struct end *end, const struct rig_options *options, const char *name,
                     const struct engine_parts *parts, bool has_worker)
{
    const unsigned rights = GPT_REMOTE_READ | GPT_REMOTE_WRITE;
    struct gpt_settings settings = options->settings;

    settings.name = name;
    settings.listen = "127.0.0.1";
    settings.no_worker = !has_worker;
    end->engine = parts ? engine_open(&settings, parts) : gpt_open(&settings);
    if (!end->engine)
        g_error("%s", gpt_last_error());
    end->own_memory = options->allocate ? NULL : g_malloc0(options->bytes);
    end->region = options->allocate
                      ? gpt_allocate(end->engine, "data", options->bytes, rights)
                      : gpt_register(end->engine, "data", end->own_memory, options->bytes, rights);
    end->memory = gpt_region_address(end->region);
}

static void end_close(struct end *end)
{
    gpt_close(end->engine);
    g_free(end->own_memory);
    *end = (struct end){ 0 };
}

void rig_stop_far(struct rig *rig)
{
    end_close(&rig->far);
}

void rig_start_far(struct rig *rig)
{
    end_open(&rig->far, &rig->options, "far", rig->options.far_parts, true);
    rig->options.settings.port = gpt_port(rig->far.engine);
    rig->far.peer =
        gpt_peer_add(rig->far.engine, "near", rig_key, rig->options.far_dials ? "127.0.0.1" : NULL,
                     gpt_port(rig->near.engine));
}

struct rig *rig_new(const struct rig_options *options)
{
    struct rig *rig = g_new0(struct rig, 1);

    rig->options = *options;
    rig->options.bytes = options->bytes ? options->bytes : MIB(1);
    end_open(&rig->near, &rig->options, "near", options->near_parts, !options->settings.no_worker);
    fill_random(rig->near.memory, rig->options.bytes);
    if (options->far_dials)
        gpt_peer_add(rig->near.engine, "far", rig_key, NULL, 0);
    rig_start_far(rig);
    rig->near.peer =
        gpt_peer_add(rig->near.engine, "far", rig_key, options->far_dials ? NULL : "127.0.0.1",
                     gpt_port(rig->far.engine));
    rig->segment = gpt_segment_open(rig->near.peer, "data", RIG_WAIT_MS);
    if (!rig->segment)
        g_error("%s", gpt_last_error());
    rig->batch = gpt_batch_new(rig->near.engine, 4096);
    return rig;
}

void rig_free(struct rig *rig)
{
    end_close(&rig->near);
    end_close(&rig->far);
    g_free(rig);
}

struct gpt_request rig_request(const struct rig *rig, enum gpt_op op, size_t offset, size_t length)
{
    return (struct gpt_request){ op,     GPT_NORMAL, rig->near.region, offset, rig->segment,
                                 offset, length };
}

void rig_submit(struct rig *rig, const struct gpt_request *requests, size_t count)
{
    gpt_batch_reset(rig->batch);
    ASSERT_INT(gpt_submit(rig->batch, requests, count), GPT_OK);
}

int rig_run(struct rig *rig, struct gpt_request request)
{
    rig_submit(rig, &request, 1);
    return gpt_wait(rig->batch, RIG_WAIT_MS);
}

bool rig_ends_agree(const struct rig *rig)
{
    /* ThreadSanitizer cannot know that the far worker is done because its answer has come. */
    LOCKED(rig->far.engine);

    return memcmp(rig->near.memory, rig->far.memory, rig->options.bytes) == 0;
}

struct gpt_metrics rig_metrics(const struct rig *rig, const char *transport)
{
    struct gpt_metrics metrics[TRANSPORTS_MAX];
    size_t count = gpt_metrics(rig->near.engine, metrics, TRANSPORTS_MAX);

    while (count-- > 0) {
        if (str_equal(metrics[count].transport, transport))
            return metrics[count];
    }
    g_error("no metrics for %s", transport);
}

struct gpt_peer_info rig_info(struct gpt_peer *peer)
{
    struct gpt_peer_info info;

    gpt_peer_info(peer, &info);
    return info;
}

struct gpt_event *rig_event(const struct end *end, enum gpt_event_kind kind)
{
    struct gpt_event *event;

    while ((event = gpt_receive(end->engine, NULL, RIG_WAIT_MS)) && event->kind != kind)
        gpt_event_free(event);
    CU_ASSERT_PTR_NOT_NULL_FATAL(event);
    return event;
}
