/*
 * libcuda.h - the controls of a stand-in for NVIDIA's libcuda.so.1.
 *
 * It is as strict as the driver's documentation allows: device addresses fault on the host, a copy
 * happens only when its stream is waited for, and calls need the right context to be current.
 */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>

enum standin_flags {
    STANDIN_NO_CONTEXT = 1, /* like memory from a pool or from cuMemMap() */
    STANDIN_PEERMEM = 2,    /* the kernel can pin it by its address, as with nvidia-peermem */
};

struct standin_counts {
    atomic_int streams, pins, retains, contexts_pushed; /* held now */
    atomic_long bytes_copied, bytes_copied_pinned;
    atomic_int copy_error; /* set by a test: what copies fail with */
};

/* Returns a device address. `contents` is a test's own way to the same bytes. */
void *standin_allocate(size_t size, unsigned flags, char **contents);
struct standin_counts *standin_counts(void);
