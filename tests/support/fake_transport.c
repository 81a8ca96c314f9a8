#include "tests/support/fake_transport.h"

#include <string.h>
#include <sys/mman.h>

static struct fake_transport *fake_of(const struct transport *transport)
{
    return (struct fake_transport *)transport->state;
}

static bool fake_add_buffer(struct transport *transport, struct buffer *buffer, void **handle,
                            GByteArray *tag, struct error *err)
{
    fake_of(transport)->buffers++;
    return true;
}

static void fake_remove_buffer(struct transport *transport, struct buffer *buffer, void *handle)
{
    fake_of(transport)->buffers--;
}

static void fake_connect(struct channel *channel)
{
    const struct fake_transport *fake = fake_of(channel->transport);

    for (unsigned i = 0; i < fake->rails; i++) {
        channel->rails[i].depth = fake->depth;
        channel->rails[i].window_bytes = GIB(1);
        if (fake->bytes_per_second[i])
            channel->rails[i].bytes_per_second = fake->bytes_per_second[i];
        rail_up(channel, i);
    }
    channel_settle(channel, NULL);
}

static void set_status(struct channel *channel, unsigned rail, struct slice *slice,
                       enum slice_status status, const char *why)
{
    slice->status = status;
    slice->refusal = GPT_DENIED;
    if (status == SLICE_FAILED)
        slice_fail(channel, rail, slice, why);
}

static void fake_submit(struct channel *channel, unsigned rail, struct slice *const *slices,
                        size_t count)
{
    struct fake_transport *fake = fake_of(channel->transport);

    fake->submits++;
    for (size_t i = 0; i < count; i++, fake->slices++) {
        if (fake->slices < FAKE_LOG_MAX)
            fake->log[fake->slices] =
                (struct fake_slice){ rail, slices[i]->remote_offset, slices[i]->length,
                                     slices[i]->local_buffer->kind };
        fake->rail_bytes[rail] += slices[i]->length;
        set_status(channel, rail, slices[i], fake->at_submit, "failed at submit");
    }
}

static void fake_poll(struct channel *channel, unsigned rail)
{
    struct fake_transport *fake = fake_of(channel->transport);

    if (fake->polls_needed == 0 || ++fake->polls % fake->polls_needed != 0)
        return;
    for (struct slice *slice = channel->rails[rail].oldest; slice; slice = slice->next) {
        if (slice->status == SLICE_PENDING)
            set_status(channel, rail, slice, fake->at_poll, "failed at completion");
    }
}

static bool fake_arm(struct channel *channel, unsigned rail)
{
    return fake_of(channel->transport)->polls_needed == 0;
}

static void fake_reset(struct channel *channel, unsigned rail)
{
    fake_of(channel->transport)->resets++;
}

static void fake_revive(struct channel *channel, unsigned rail)
{
    struct fake_transport *fake = fake_of(channel->transport);

    fake->revives++;
    if (fake->stays_down)
        return;
    rail_up(channel, rail);
    channel_send(channel, &(uint8_t){ rail }, 1);
}

static bool fake_message(struct channel *channel, const void *data, size_t size)
{
    rail_up(channel, *(const uint8_t *)data);
    return true;
}

static bool fake_install(struct transport *transport, struct error *err)
{
    transport->state = transport->ops->context;
    transport->local_kinds = fake_of(transport)->kinds;
    transport->remote_kinds = MEMORY_HOST | MEMORY_GPU | MEMORY_FILE;
    return true;
}

void fake_transport_init(struct fake_transport *fake, const char *name)
{
    *fake = (struct fake_transport){
        .ops = {
            .name = name,
            .context = fake,
            .install = fake_install,
            .add_buffer = fake_add_buffer,
            .remove_buffer = fake_remove_buffer,
            .connect = fake_connect,
            .message = fake_message,
            .submit = fake_submit,
            .poll = fake_poll,
            .arm = fake_arm,
            .reset = fake_reset,
            .revive = fake_revive,
        },
        .rails = 1,
        .kinds = MEMORY_HOST,
        .depth = 1024,
        .at_submit = SLICE_COMPLETED,
        .at_poll = SLICE_COMPLETED,
    };
}

/* The device. Its memory is followed by the backing, and a handle is the distance between them. */

void *fake_device_new(size_t size)
{
    char *memory = mmap(NULL, 2 * size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

    g_assert(memory != MAP_FAILED);
    mprotect(memory, size, PROT_NONE);
    return memory;
}

char *fake_device_backing(void *device, size_t size)
{
    return (char *)device + size;
}

void fake_device_free(void *device, size_t size)
{
    munmap(device, 2 * size);
}

static bool device_claim(void *address, uint64_t size, void **handle, struct error *err)
{
    *handle = GSIZE_TO_POINTER(size);
    return true;
}

static void device_release(void *handle)
{
}

static bool device_to_host(void *handle, void *host, const void *device, size_t size,
                           struct error *err)
{
    memcpy(host, (const char *)device + GPOINTER_TO_SIZE(handle), size);
    return true;
}

static bool device_from_host(void *handle, void *device, const void *host, size_t size,
                             struct error *err)
{
    memcpy((char *)device + GPOINTER_TO_SIZE(handle), host, size);
    return true;
}

const struct device_ops fake_device = {
    .claim = device_claim,
    .release = device_release,
    .to_host = device_to_host,
    .from_host = device_from_host,
};
