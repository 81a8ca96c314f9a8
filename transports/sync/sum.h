/*
 * sum.h - XXH3-128 of frames and of the chunks of a file.
 *
 * Sums find accidents and differences. Forgery is the engine's business, which knows its peers.
 */
#pragma once

#include "base/base.h"

struct sum {
    uint64_t low, high;
};

struct sum sum_of(const void *data, size_t size);
/* Only sum_of() calls this, on a processor that has the instructions. */
struct sum sum_of_avx2(const void *data, size_t size);

static inline bool sum_equal(struct sum a, struct sum b)
{
    return a.low == b.low && a.high == b.high;
}

/* The size of the chunks in which a file is compared: 64 KiB, or what makes 65,536 of them. */
int64_t chunk_bytes(int64_t file_size);
/* Holes are not read, so they differ from written zeros. False if the file ends first. */
bool chunk_sum(int fd, bool sparse, int64_t offset, int64_t size, struct sum *sum);
