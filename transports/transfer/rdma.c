/*
 * rdma.c - the rdma transport: its devices' events, its buffers and its data path.
 *
 * 1. The target's processor takes no part in a transfer. Its device checks bounds and rights.
 * 2. An idle transport polls nothing. A completion channel wakes the engine.
 * 3. A failure that the device reports fails the rail here. Silence is left to the runtime.
 */
#include "transports/transfer/rdma.h"

#include <sys/epoll.h>

#include "transports/transfer/rdma_rails.h"

/* A device on another NUMA node still helps with host memory. With a GPU's it slows the near ones
 * down, so it stands by until they fail. */
#define FAR_FROM_HOST 4
#define FAR_FROM_GPU 1000000

static void check_port(struct rdma *rdma, unsigned place)
{
    rdma_host_refresh(rdma->host, place);
    EACH(struct channel, channel, rdma->channels)
        rdma_rails_check_port(channel, place);
}

/* The events of a queue pair need no answer, since its work fails too. */
static bool concerns_ports(enum ibv_event_type type)
{
    return type == IBV_EVENT_PORT_ERR || type == IBV_EVENT_GID_CHANGE ||
           type == IBV_EVENT_LID_CHANGE || type == IBV_EVENT_DEVICE_FATAL;
}

static void on_device_event(void *data, uint32_t events)
{
    struct transport *transport = data;
    struct rdma *rdma = transport->state;
    const struct rdma_ports *ports = &rdma->host->ports;

    for (unsigned device = 0; device < rdma->host->count; device++) {
        struct ibv_context *context = rdma->host->devices[device].context;
        struct ibv_async_event event;
        bool changed = false;

        while (ibv_get_async_event(context, &event) == 0) {
            changed |= concerns_ports(event.event_type);
            /* A device that has been unplugged would be readable for ever. */
            if (event.event_type == IBV_EVENT_DEVICE_FATAL)
                engine_unwatch(transport->engine, context->async_fd);
            ibv_ack_async_event(&event);
        }
        for (unsigned place = 0; changed && place < ports->count; place++) {
            if (ports->each[place].device == device)
                check_port(rdma, place);
        }
    }
}

static void free_queue(void *queue, void *unused)
{
    rdma_queue_free(queue);
}

static bool rdma_install(struct transport *transport, struct error *err)
{
    struct rdma_host *host = rdma_host_new(err);
    struct rdma *rdma;

    if (!host || !rdma_may_lock((uint64_t)RDMA_QUEUE_LOCKED_BYTES * host->ports.count, err)) {
        rdma_host_free(host);
        return false;
    }
    rdma = transport->state = g_new0(struct rdma, 1);
    rdma->host = host;
    rdma->channels = g_ptr_array_new();
    rdma->retired = g_thread_pool_new(free_queue, NULL, RAILS_MAX, false, NULL);
    for (unsigned i = 0; i < host->count; i++)
        engine_watch(transport->engine, host->devices[i].context->async_fd, EPOLLIN,
                     on_device_event, transport);
    transport->local_kinds = transport->remote_kinds = MEMORY_HOST | MEMORY_GPU;
    return true;
}

static void rdma_uninstall(struct transport *transport)
{
    struct rdma *rdma = transport->state;

    for (unsigned i = 0; i < rdma->host->count; i++)
        engine_unwatch(transport->engine, rdma->host->devices[i].context->async_fd);
    g_thread_pool_free(rdma->retired, false, true);
    g_ptr_array_unref(rdma->channels);
    rdma_host_free(rdma->host);
    g_free(rdma);
}

static bool rdma_add_buffer(struct transport *transport, struct buffer *buffer, void **handle,
                            GByteArray *tag, struct error *err)
{
    const struct rdma *rdma = transport->state;

    *handle = rdma_memory_new(rdma->host, buffer, tag, err);
    return *handle != NULL;
}

static void rdma_remove_buffer(struct transport *transport, struct buffer *buffer, void *handle)
{
    rdma_memory_free(handle);
}

static bool rdma_attach(struct channel *channel, const struct buffer *remote, const void *tag,
                        size_t tag_size, void **handle, struct error *err)
{
    *handle = rdma_keys_parse(tag, tag_size, remote->size, err);
    return *handle != NULL;
}

static void rdma_detach(struct transport *transport, void *handle)
{
    g_free(handle);
}

static unsigned rdma_distance(struct channel *channel, unsigned number, const void *local_handle)
{
    const struct rdma *rdma = channel->transport->state;
    const struct rdma_memory *memory = local_handle;
    int node = rdma->host->devices[rdma_rail_of(channel, number)->port.device].numa_node;

    if (node < 0 || memory->numa_node < 0 || node == memory->numa_node)
        return 1;
    return memory->on_gpu ? FAR_FROM_GPU : FAR_FROM_HOST;
}

/* A rail that has just failed has no queue. The runtime takes its slices back. */
static void rdma_submit(struct channel *channel, unsigned number, struct slice *const *slices,
                        size_t count)
{
    struct rdma_rail *rail = rdma_rail_of(channel, number);
    struct error err;

    if (rail->queue && !rdma_queue_post(rail->queue, slices, count, &err))
        rdma_rail_fail(rail, err.text);
}

static bool rdma_arm(struct channel *channel, unsigned number)
{
    const struct rdma_rail *rail = rdma_rail_of(channel, number);

    return !rail->queue || rdma_queue_arm(rail->queue);
}

const struct transport_ops rdma_transport = {
    .name = "rdma",
    .install = rdma_install,
    .uninstall = rdma_uninstall,
    .add_buffer = rdma_add_buffer,
    .remove_buffer = rdma_remove_buffer,
    .attach = rdma_attach,
    .detach = rdma_detach,
    .connect = rdma_rails_connect,
    .disconnect = rdma_rails_disconnect,
    .message = rdma_rails_message,
    .distance = rdma_distance,
    .submit = rdma_submit,
    .poll = rdma_rails_poll,
    .arm = rdma_arm,
    .reset = rdma_rails_reset,
    .revive = rdma_rails_revive,
};
