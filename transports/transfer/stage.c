/*
 * stage.c - host memory for what no transport reaches directly: a few chunks for each peer, made
 * when first needed. Small slices share a chunk, which is free again when all have ended.
 */
#include "transports/transfer/runtime.h"

#define CHUNK_COUNT 8

struct stage_chunk {
    size_t used_bytes;
    unsigned users;
};

struct stage {
    struct gpt_region *region;
    const struct gpt_region *pinned_for;
    struct stage_chunk chunks[CHUNK_COUNT];
};

struct gpt_region *stage_region(struct gpt_peer *peer)
{
    if (!peer->stage)
        peer->stage = g_new0(struct stage, 1);
    if (!peer->stage->region)
        peer->stage->region =
            region_allocate(peer->engine, NULL, CHUNK_COUNT * STAGE_CHUNK_BYTES, 0);
    return peer->stage->region;
}

char *stage_take(struct gpt_peer *peer, struct gpt_region *source, size_t size,
                 struct stage_chunk **chunk)
{
    const struct device_ops *device = peer->engine->device;
    struct stage *stage = peer->stage;
    const struct buffer *buffer = &stage->region->buffer;

    if (source->buffer.kind == MEMORY_GPU && device->pin && !stage->pinned_for) {
        device->pin(source->buffer.device_handle, buffer->address, buffer->size);
        stage->pinned_for = source;
    }
    for (size_t i = 0; i < CHUNK_COUNT; i++) {
        size_t start = stage->chunks[i].used_bytes;

        if (size > STAGE_CHUNK_BYTES - start)
            continue;
        *chunk = &stage->chunks[i];
        (*chunk)->used_bytes += size;
        (*chunk)->users++;
        return buffer->address + i * STAGE_CHUNK_BYTES + start;
    }
    return NULL;
}

void stage_give_back(struct stage_chunk *chunk)
{
    if (--chunk->users == 0)
        chunk->used_bytes = 0;
}

/* With NULL, whichever region it is pinned for. */
void stage_forget(struct gpt_peer *peer, const struct gpt_region *source)
{
    struct stage *stage = peer->stage;

    if (!stage || !stage->pinned_for || (source && stage->pinned_for != source))
        return;
    peer->engine->device->unpin(stage->pinned_for->buffer.device_handle,
                                stage->region->buffer.address);
    stage->pinned_for = NULL;
}
