/*
 * fake_transport.h - a transport that speaks the contract, moves no bytes and counts its calls.
 *
 * A test reads and changes it between calls on an engine that has no worker.
 */
#pragma once

#include "transports/transfer/transport.h"

#define FAKE_LOG_MAX 256

struct fake_slice {
    unsigned rail;
    uint64_t offset;
    uint32_t length;
    enum memory_kind local_kind;
};

struct fake_transport {
    struct transport_ops ops; /* what an engine is given */

    unsigned rails;
    unsigned kinds; /* of local memory; any remote memory will do */
    uint32_t depth;
    uint64_t bytes_per_second[RAILS_MAX];
    bool stays_down; /* probes go unanswered */

    enum slice_status at_submit; /* SLICE_COMPLETED at first */
    enum slice_status at_poll;   /* given by every `polls_needed`th poll */
    unsigned polls_needed;       /* 0 is never */

    unsigned submits, slices, polls, resets, revives, buffers;
    uint64_t rail_bytes[RAILS_MAX];
    struct fake_slice log[FAKE_LOG_MAX]; /* the first slices */
};

/* With one rail, for host memory. */
void fake_transport_init(struct fake_transport *fake, const char *name);

/* "GPU" memory that faults when it is touched: the bytes are at fake_device_backing(). */
extern const struct device_ops fake_device;
void *fake_device_new(size_t size);
char *fake_device_backing(void *device, size_t size);
void fake_device_free(void *device, size_t size);
