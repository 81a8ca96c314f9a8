/*
 * An allocation is one memfd, mapped twice. The same descriptor stands in for its dma-buf.
 */
#include "tests/cuda/libcuda.h"

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

/* Programs find these by name. */
#pragma GCC diagnostic ignored "-Wmissing-prototypes"

#define ALLOCATIONS_MAX 64
#define PINS_MAX 256
#define CONTEXTS_MAX 8
#define ORDINAL 1
#define DEVICE 71

enum {
    SUCCESS = 0,
    INVALID_VALUE = 1,
    NOT_INITIALIZED = 3,
    INVALID_DEVICE = 101,
    INVALID_CONTEXT = 201,
    ILLEGAL_ADDRESS = 700,
    HOST_MEMORY_ALREADY_REGISTERED = 712,
    HOST_MEMORY_NOT_REGISTERED = 713,
};

typedef unsigned long long device_address;

struct stream {
    void *to;
    const void *from;
    size_t size;
};

static struct allocation {
    device_address address;
    size_t size;
    char *contents;
    unsigned flags;
    int fd;
} allocations[ALLOCATIONS_MAX];

static struct pin {
    const char *start;
    size_t size;
} pins[PINS_MAX];

static struct standin_counts counts;
static atomic_int allocation_count;
static bool initialized;
static char primary_context;
static _Thread_local void *contexts[CONTEXTS_MAX];
static _Thread_local int depth;

struct standin_counts *standin_counts(void)
{
    return &counts;
}

void *standin_allocate(size_t size, unsigned flags, char **contents)
{
    int fd = memfd_create("gpu", MFD_CLOEXEC), both = PROT_READ | PROT_WRITE;
    void *address;

    if (allocation_count == ALLOCATIONS_MAX || ftruncate(fd, (off_t)size) != 0)
        abort();
    *contents = mmap(NULL, size, both, MAP_SHARED, fd, 0);
    address = mmap(NULL, size, flags & STANDIN_PEERMEM ? both : PROT_NONE, MAP_SHARED, fd, 0);
    allocations[allocation_count] =
        (struct allocation){ (uintptr_t)address, size, *contents, flags, fd };
    allocation_count++;
    return address;
}

static const struct allocation *find(device_address address, size_t size)
{
    for (const struct allocation *a = allocations; a < allocations + allocation_count; a++) {
        if (address >= a->address && address + size <= a->address + a->size)
            return a;
    }
    return NULL;
}

static struct pin *find_pin(const char *host, size_t size)
{
    for (struct pin *pin = pins; pin < pins + PINS_MAX; pin++) {
        if (pin->start && host >= pin->start && host + size <= pin->start + pin->size)
            return pin;
    }
    return NULL;
}

static bool in_context(void)
{
    return depth > 0 && contexts[depth - 1] == &primary_context;
}

int cuInit(unsigned flags)
{
    initialized = flags == 0;
    return initialized ? SUCCESS : INVALID_VALUE;
}

int cuGetErrorString(int error, const char **text)
{
    *text = error == ILLEGAL_ADDRESS ? "an illegal memory access was encountered" : NULL;
    return *text ? SUCCESS : INVALID_VALUE;
}

int cuDeviceGet(int *device, int ordinal)
{
    *device = DEVICE;
    return ordinal == ORDINAL ? SUCCESS : INVALID_DEVICE;
}

int cuDeviceGetPCIBusId(char *id, int size, int device)
{
    snprintf(id, size, "0000:3B:00.0");
    return device == DEVICE ? SUCCESS : INVALID_DEVICE;
}

int cuDevicePrimaryCtxRetain(void **context, int device)
{
    if (device != DEVICE)
        return INVALID_DEVICE;
    counts.retains++;
    *context = &primary_context;
    return SUCCESS;
}

int cuDevicePrimaryCtxRelease_v2(int device)
{
    if (device != DEVICE)
        return INVALID_DEVICE;
    counts.retains--;
    return SUCCESS;
}

int cuCtxPushCurrent_v2(void *context)
{
    if (!context || depth == CONTEXTS_MAX)
        return INVALID_CONTEXT;
    contexts[depth++] = context;
    counts.contexts_pushed++;
    return SUCCESS;
}

int cuCtxPopCurrent_v2(void **context)
{
    if (depth == 0)
        return INVALID_CONTEXT;
    *context = contexts[--depth];
    counts.contexts_pushed--;
    return SUCCESS;
}

/* An address that the driver does not know has zero for everything. */
int cuPointerGetAttributes(unsigned count, int *attributes, void **values, device_address address)
{
    const struct allocation *found = find(address, 1);

    if (!initialized)
        return NOT_INITIALIZED;
    for (unsigned i = 0; i < count; i++) {
        switch (attributes[i]) {
        case 1: /* CONTEXT */
            *(void **)values[i] =
                found && !(found->flags & STANDIN_NO_CONTEXT) ? &primary_context : NULL;
            break;
        case 2: /* MEMORY_TYPE */
            *(unsigned *)values[i] = found ? 2 : 0;
            break;
        case 9: /* DEVICE_ORDINAL */
            *(int *)values[i] = found ? ORDINAL : 0;
            break;
        case 11: /* RANGE_START_ADDR */
            *(device_address *)values[i] = found ? found->address : 0;
            break;
        case 12: /* RANGE_SIZE */
            *(size_t *)values[i] = found ? found->size : 0;
            break;
        default:
            return INVALID_VALUE;
        }
    }
    return SUCCESS;
}

int cuPointerSetAttribute(const void *value, int attribute, device_address address)
{
    return attribute == 6 /* SYNC_MEMOPS */ && find(address, 1) ? SUCCESS : INVALID_VALUE;
}

int cuStreamCreate(struct stream **stream, unsigned flags)
{
    if (!in_context())
        return INVALID_CONTEXT;
    *stream = calloc(1, sizeof **stream);
    counts.streams++;
    return SUCCESS;
}

int cuStreamSynchronize(struct stream *stream)
{
    int error = counts.copy_error;

    if (!error && stream->size)
        memcpy(stream->to, stream->from, stream->size);
    stream->size = 0;
    return error;
}

int cuStreamDestroy_v2(struct stream *stream)
{
    free(stream);
    counts.streams--;
    return SUCCESS;
}

static int enqueue(struct stream *stream, void *host, device_address device, size_t size,
                   bool to_host)
{
    const struct allocation *found = find(device, size);
    char *contents;

    if (!in_context())
        return INVALID_CONTEXT;
    if (!found)
        return INVALID_VALUE;
    cuStreamSynchronize(stream);
    contents = found->contents + (device - found->address);
    *stream = (struct stream){ to_host ? host : contents, to_host ? contents : host, size };
    counts.bytes_copied += (long)size;
    counts.bytes_copied_pinned += find_pin(host, size) ? (long)size : 0;
    return SUCCESS;
}

int cuMemcpyDtoHAsync_v2(void *to, device_address from, size_t size, struct stream *stream)
{
    return enqueue(stream, to, from, size, true);
}

int cuMemcpyHtoDAsync_v2(device_address to, const void *from, size_t size, struct stream *stream)
{
    return enqueue(stream, (void *)from, to, size, false);
}

int cuMemHostRegister_v2(void *host, size_t size, unsigned flags)
{
    if (!in_context())
        return INVALID_CONTEXT;
    if (find_pin(host, 1))
        return HOST_MEMORY_ALREADY_REGISTERED;
    for (struct pin *pin = pins; pin < pins + PINS_MAX; pin++) {
        if (!pin->start) {
            *pin = (struct pin){ host, size };
            counts.pins++;
            return SUCCESS;
        }
    }
    return INVALID_VALUE;
}

int cuMemHostUnregister(void *host)
{
    struct pin *pin = find_pin(host, 1);

    if (!in_context())
        return INVALID_CONTEXT;
    if (!pin || pin->start != host)
        return HOST_MEMORY_NOT_REGISTERED;
    pin->start = NULL;
    counts.pins--;
    return SUCCESS;
}

/* The descriptor's position says where in the allocation the range starts. */
int cuMemGetHandleForAddressRange(void *handle, device_address address, size_t size, int type,
                                  unsigned long long flags)
{
    const struct allocation *found = find(address, size);
    size_t page = (size_t)sysconf(_SC_PAGESIZE);

    if (!in_context())
        return INVALID_CONTEXT;
    if (!found || address % page || size % page || type != 1 /* DMA_BUF_FD */ || flags)
        return INVALID_VALUE;
    lseek(found->fd, (off_t)(address - found->address), SEEK_SET);
    *(int *)handle = dup(found->fd);
    return SUCCESS;
}
