/*
 * gpu_edits.h - what a GPU needs in a box, as CDI files or the driver's layout tell it.
 */
#pragma once

#include "providers/runtimes/gpu.h"

/* Outside /usr, which `host` cannot write to. */
#define GPU_LIBRARIES "/run/nvidia/lib"
#define GPU_PROGRAMS "/run/nvidia/bin"

struct edits {
    char *name;
    GPtrArray *binds;     /* of struct bind */
    GPtrArray *libraries; /* paths on the node */
    GPtrArray *env;
    struct error problem; /* why it cannot be given, which matters only once it is asked for */
};

struct gpus {
    char *prefix;
    struct edits *shared;
    GPtrArray *each; /* of struct edits */
    GPtrArray *names;
};

struct edits *edits_new(const char *name);
void edits_free(void *pointer);
DEFINE_AUTO(edits)
/* The source is under the prefix. */
struct bind *edits_bind(struct edits *edits, const char *prefix, const char *source,
                        const char *dest);
void edits_device(struct edits *edits, const char *prefix, const char *source, const char *dest);
void edits_program(struct edits *edits, const char *prefix, const char *source);

/* Both add the GPUs that they find, which may be none. */
bool gpus_read_cdi(struct gpus *gpus, struct error *err);
void gpus_read_driver(struct gpus *gpus);

/* The PCI address of the GPU behind /dev/nvidiaN, or NULL. The caller frees it. */
char *gpu_address(const char *prefix, const char *device);
/* The paths in a directory whose names match a pattern of * and ?, sorted. It may be missing. */
GPtrArray *paths_matching(const char *prefix, const char *directory, const char *pattern);
