/*
 * sum_avx2.c - xxHash's header, compiled for AVX2. The static library has only the SSE2 code.
 */
#include "transports/sync/sum.h"

#ifdef __x86_64__
#include <immintrin.h>
#include <stdlib.h>
#include <string.h>

#ifdef __clang__
#pragma clang attribute push(__attribute__((target("avx2"))), apply_to = function)
#else
#pragma GCC target("avx2")
#endif

#define XXH_INLINE_ALL
#define XXH_VECTOR 2 /* XXH_AVX2 */
#include <xxhash.h>

struct sum sum_of_avx2(const void *data, size_t size)
{
    XXH128_hash_t hash = XXH3_128bits(data, size);

    return (struct sum){ hash.low64, hash.high64 };
}

#ifdef __clang__
#pragma clang attribute pop
#endif
#endif
