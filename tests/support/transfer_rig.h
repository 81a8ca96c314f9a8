/*
 * transfer_rig.h - two transfer engines in one process, joined over loopback, each with a region.
 */
#pragma once

#include "tests/support/unit.h"
#include "transports/transfer/transport.h"

#define RIG_WAIT_MS 20000

extern const uint8_t rig_key[GPT_KEY_BYTES];

struct rig_options {
    /* For both ends, but the far one always has a worker. Names and addresses are filled in. */
    struct gpt_settings settings;
    /* NULL is what is shipped. */
    const struct engine_parts *near_parts, *far_parts;
    size_t bytes;  /* of each region; 1 MiB */
    bool allocate; /* the regions are the engines' own memory */
    bool far_dials;
};

struct end {
    struct gpt_engine *engine;
    struct gpt_peer *peer;
    struct gpt_region *region;
    char *memory, *own_memory;
};

/* The near region starts out random. The far one is zeros, and is named "data". */
struct rig {
    struct rig_options options;
    struct end near, far;
    struct gpt_segment *segment;
    struct gpt_batch *batch;
};

struct rig *rig_new(const struct rig_options *options);
void rig_free(struct rig *rig);
DEFINE_AUTO(rig)
void rig_stop_far(struct rig *rig);
/* As a new incarnation, on the port it had. */
void rig_start_far(struct rig *rig);

/* Between the same places of the two regions. */
struct gpt_request rig_request(const struct rig *rig, enum gpt_op op, size_t offset, size_t length);
/* In the rig's batch, emptied first. */
void rig_submit(struct rig *rig, const struct gpt_request *requests, size_t count);
int rig_run(struct rig *rig, struct gpt_request request);
bool rig_ends_agree(const struct rig *rig);

struct gpt_metrics rig_metrics(const struct rig *rig, const char *transport);
struct gpt_peer_info rig_info(struct gpt_peer *peer);
/* The next event of this kind, passing over others. */
struct gpt_event *rig_event(const struct end *end, enum gpt_event_kind kind);

void fill_random(void *memory, size_t size);
bool is_zero(const char *memory, size_t size);

#define ASSERT_REFUSED(call, status, part)                                                         \
    do {                                                                                           \
        ASSERT_INT(call, status);                                                                  \
        ASSERT_CONTAINS(gpt_last_error(), part);                                                   \
    } while (0)

/* For a call that returns a handle. */
#define ASSERT_NO_HANDLE(call, status, part)                                                       \
    ASSERT_REFUSED((call) ? GPT_OK : gpt_last_status(), status, part)

/* Lets the near engine work until the condition holds. */
#define RIG_UNTIL(rig, condition)                                                                  \
    do {                                                                                           \
        int64_t end_us = g_get_monotonic_time() + RIG_WAIT_MS * 1000L;                             \
        while (!(condition) && g_get_monotonic_time() < end_us)                                    \
            gpt_progress((rig)->near.engine, 1);                                                   \
        CU_ASSERT_FATAL(g_get_monotonic_time() < end_us);                                          \
    } while (0)
