/*
 * rdma_memory.h - a buffer registered with every device, and the keys that reach it.
 *
 * A buffer that is larger than a device can register is registered in pieces. Each overlaps the
 * next by the longest slice, so that a slice always lies within the piece where it starts.
 */
#pragma once

#include "transports/transfer/rdma_device.h"
#include "transports/transfer/transport.h"

#define RDMA_SLICE_BYTES_MAX (1 << 20)

/* A buffer's tag is this, as it is. */
struct rdma_keys {
    uint64_t address;
    uint64_t stride; /* from the start of one piece to the start of the next */
    uint32_t pieces;
    uint32_t devices;
    uint32_t each[]; /* by piece, then by device */
};

struct rdma_memory {
    struct rdma_keys *keys; /* the local ones */
    GPtrArray *regions;     /* of struct ibv_mr */
    bool writable, on_gpu;
    int numa_node; /* -1 if it is not known */
};

/* The buffer's rights become the regions' access flags. Appends the remote keys to `tag`. */
struct rdma_memory *rdma_memory_new(const struct rdma_host *host, const struct buffer *buffer,
                                    GByteArray *tag, struct error *err);
void rdma_memory_free(struct rdma_memory *memory);
DEFINE_AUTO(rdma_memory)

/* Whether this process may lock so many more bytes. The error names the fix. */
bool rdma_may_lock(uint64_t bytes, struct error *err);

/* From the tag of a peer's buffer of `size` bytes. Freed with g_free(). */
struct rdma_keys *rdma_keys_parse(const void *tag, size_t tag_size, uint64_t size,
                                  struct error *err);

static inline uint32_t rdma_key(const struct rdma_keys *keys, unsigned device, uint64_t offset)
{
    return keys->each[(keys->pieces > 1 ? offset / keys->stride : 0) * keys->devices + device];
}
