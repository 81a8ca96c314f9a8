#include "transports/transfer/rdma_memory.h"

#include <errno.h>
#include <linux/capability.h>
#include <linux/mempolicy.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#define LIMIT_FIX                                                                                  \
    "raise it with `ulimit -l unlimited`, memlock in /etc/security/limits.conf, systemd's "        \
    "LimitMEMLOCK=infinity or Docker's --ulimit memlock=-1"

static uint64_t status_field(const char *status, const char *label, unsigned base)
{
    const char *line = status ? strstr(status, label) : NULL;

    return line ? g_ascii_strtoull(line + strlen(label), NULL, base) : 0;
}

bool rdma_may_lock(uint64_t bytes, struct error *err)
{
    g_autofree char *status = NULL;
    struct rlimit limit;
    uint64_t locked;

    if (getrlimit(RLIMIT_MEMLOCK, &limit) != 0 || limit.rlim_cur == RLIM_INFINITY)
        return true;
    g_file_get_contents("/proc/self/status", &status, NULL, NULL);
    locked = status_field(status, "\nVmPin:", 10) * 1024;
    if (locked + bytes <= limit.rlim_cur ||
        status_field(status, "\nCapEff:", 16) & CAP_TO_MASK(CAP_IPC_LOCK))
        return true;
    return error_set(err, ERR_UNAVAILABLE,
                     "the locked-memory limit is %" G_GUINT64_FORMAT " KiB and %" G_GUINT64_FORMAT
                     " KiB are needed: " LIMIT_FIX,
                     (uint64_t)limit.rlim_cur / 1024, (locked + bytes + 1023) / 1024);
}

static uint64_t piece_count(uint64_t size, uint64_t stride)
{
    return size ? (size - 1) / stride + 1 : 0;
}

static size_t keys_size(uint64_t pieces, uint64_t devices)
{
    return sizeof(struct rdma_keys) + pieces * devices * sizeof(uint32_t);
}

struct rdma_keys *rdma_keys_parse(const void *tag, size_t tag_size, uint64_t size,
                                  struct error *err)
{
    g_autofree struct rdma_keys *keys = g_memdup2(tag, tag_size);

    if (tag_size >= sizeof *keys && keys->stride > 0 && keys->devices <= RDMA_PORTS_MAX &&
        keys->pieces == piece_count(size, keys->stride) &&
        tag_size == keys_size(keys->pieces, keys->devices))
        return g_steal_pointer(&keys);
    error_set(err, ERR_INVALID, "the segment's RDMA keys are malformed");
    return NULL;
}

/* Room for the keys of pieces that every device can take. */
static struct rdma_keys *keys_new(const struct rdma_host *host, const struct buffer *buffer,
                                  struct error *err)
{
    uint64_t piece_max = UINT64_MAX, stride, pieces;
    struct rdma_keys *keys;

    for (unsigned i = 0; i < host->count; i++)
        piece_max = MIN(piece_max, host->devices[i].limits.max_mr_size);
    stride =
        buffer->size <= piece_max ? buffer->size : piece_max - MIN(piece_max, RDMA_SLICE_BYTES_MAX);
    pieces = stride ? piece_count(buffer->size, stride) : 0;
    if (pieces == 0 || keys_size(pieces, host->count) > TWIN_MESSAGE_BYTES_MAX) {
        error_set(err, ERR_UNAVAILABLE, "the devices cannot register %" G_GUINT64_FORMAT " bytes",
                  buffer->size);
        return NULL;
    }
    keys = g_malloc0(keys_size(pieces, host->count));
    *keys = (struct rdma_keys){ (uintptr_t)buffer->address, stride, pieces, host->count };
    return keys;
}

static unsigned access_flags(unsigned rights, bool writable)
{
    return (writable ? IBV_ACCESS_LOCAL_WRITE : 0) |
           (rights & GPT_REMOTE_READ ? IBV_ACCESS_REMOTE_READ : 0) |
           (rights & GPT_REMOTE_WRITE ? IBV_ACCESS_REMOTE_WRITE : 0);
}

/* By dma-buf, or else by address, which works where the nvidia-peermem module is loaded. */
static struct ibv_mr *register_gpu(struct ibv_pd *domain, const struct buffer *buffer, char *start,
                                   size_t size)
{
    unsigned access = access_flags(buffer->rights, true);
    struct ibv_mr *region = NULL;
    uint64_t offset = 0;
    int fd = buffer->device->share(buffer->device_handle, start, size, &offset);

    if (fd >= 0) {
        region = ibv_reg_dmabuf_mr(domain, offset, size, (uintptr_t)start, fd, (int)access);
        close(fd);
    }
    return region ? region : ibv_reg_mr(domain, start, size, access);
}

/* A read-only mapping, such as a model's weights, can still be a source. */
static struct ibv_mr *register_host(struct ibv_pd *domain, const struct buffer *buffer, char *start,
                                    size_t size, bool *writable)
{
    struct ibv_mr *region = ibv_reg_mr(domain, start, size, access_flags(buffer->rights, true));

    if (region || errno != EFAULT || buffer->rights & GPT_REMOTE_WRITE)
        return region;
    *writable = false;
    return ibv_reg_mr(domain, start, size, access_flags(buffer->rights, false));
}

static bool register_piece(struct rdma_memory *memory, const struct rdma_device *device,
                           const struct buffer *buffer, uint64_t offset, struct error *err)
{
    size_t size = MIN(buffer->size - offset, memory->keys->stride + RDMA_SLICE_BYTES_MAX);
    const char *name = device->context->device->name;
    char *start = buffer->address + offset;
    struct ibv_mr *region =
        buffer->kind == MEMORY_GPU
            ? register_gpu(device->domain, buffer, start, size)
            : register_host(device->domain, buffer, start, size, &memory->writable);

    if (region) {
        g_ptr_array_add(memory->regions, region);
        return true;
    }
    if (buffer->kind == MEMORY_GPU)
        return error_errno(err, "%s reaches GPU memory by neither dma-buf nor nvidia-peermem",
                           name);
    /* In a user namespace the capability to pass the limit shows, but does not count. */
    if (errno == ENOMEM)
        return error_set(err, ERR_UNAVAILABLE,
                         "%s cannot lock the memory; if the locked-memory limit is low, " LIMIT_FIX,
                         name);
    return error_errno(err, "%s cannot register the memory", name);
}

static int numa_node_of(const struct buffer *buffer)
{
    g_autofree char *folder = NULL;
    int node = -1;

    if (buffer->kind == MEMORY_GPU) {
        folder = buffer->device->sysfs_folder(buffer->device_handle);
        return folder ? rdma_numa_node(folder) : -1;
    }
    syscall(SYS_get_mempolicy, &node, NULL, 0UL, buffer->address,
            (unsigned long)(MPOL_F_NODE | MPOL_F_ADDR));
    return node;
}

static void deregister(void *region)
{
    ibv_dereg_mr(region);
}

struct rdma_memory *rdma_memory_new(const struct rdma_host *host, const struct buffer *buffer,
                                    GByteArray *tag, struct error *err)
{
    AUTO(rdma_memory) memory = g_new0(struct rdma_memory, 1);
    struct rdma_keys *keys = memory->keys = keys_new(host, buffer, err);

    memory->regions = g_ptr_array_new_with_free_func(deregister);
    memory->writable = true;
    memory->on_gpu = buffer->kind == MEMORY_GPU;
    /* The kernel counts the same pages again for each device. */
    if (!keys || (buffer->kind == MEMORY_HOST && !rdma_may_lock(buffer->size * host->count, err)))
        return NULL;
    for (uint64_t offset = 0; offset < buffer->size; offset += keys->stride) {
        for (unsigned i = 0; i < host->count; i++) {
            if (!register_piece(memory, &host->devices[i], buffer, offset, err))
                return NULL;
        }
    }
    g_byte_array_append(tag, (const guint8 *)keys, sizeof *keys);
    EACH(struct ibv_mr, region, memory->regions) {
        keys->each[region_index] = region->lkey;
        g_byte_array_append(tag, (const guint8 *)&region->rkey, sizeof region->rkey);
    }
    memory->numa_node = numa_node_of(buffer);
    return g_steal_pointer(&memory);
}

void rdma_memory_free(struct rdma_memory *memory)
{
    if (!memory)
        return;
    g_ptr_array_unref(memory->regions);
    g_free(memory->keys);
    g_free(memory);
}
