#include "transports/sync/flow.h"

#include <inttypes.h>
#include <string.h>

#define ATTACHED_BYTES_MAX (48 << 10)
#define DATA_BYTES_MIN (64 << 10) /* less room than this is not worth splitting a read for */
#define VERDICT_BYTES_MAX MIB(16)

struct outflow {
    struct sync_session *session;
    struct gpt_region *region;
    unsigned slots;
    uint64_t sent, answered; /* frames */
    uint8_t *frame;          /* being filled; NULL until its slot is free */
    size_t used;
    GByteArray *verdicts;
    size_t verdicts_read;
    struct message *result;
};

char *flow_segment_name(const struct sync_session *session)
{
    return g_strdup_printf("sync-%016" PRIx64, session->id);
}

struct outflow *outflow_new(struct sync_session *session)
{
    g_autofree char *name = flow_segment_name(session);
    unsigned slots = session_share(session, FRAMES_MAX);
    struct gpt_region *region =
        gpt_allocate(session->engine, name, (uint64_t)slots * FRAME_BYTES, GPT_REMOTE_READ);

    if (!region) {
        session_engine_failed(session);
        return NULL;
    }
    struct outflow *out = g_new(struct outflow, 1);

    *out = (struct outflow){ session, region, slots, .verdicts = g_byte_array_new() };
    return out;
}

void outflow_free(struct outflow *out)
{
    if (!out)
        return;
    gpt_unregister(out->region);
    g_byte_array_unref(out->verdicts);
    message_free(out->result);
    g_free(out);
}

/* Takes the message, which is NULL if waiting for one has failed. */
static bool outflow_accept(struct outflow *out, struct message *taken)
{
    AUTO(message) message = taken;
    uint32_t frames;

    if (!message)
        return false;
    if (message->type == MESSAGE_RESULT && !out->result) {
        out->result = g_steal_pointer(&message);
        return true;
    }
    if (message->type != MESSAGE_REPLY || message->size < sizeof frames)
        return session_malformed(out->session, "a reply was expected");
    memcpy(&frames, message->body, sizeof frames);
    if (out->verdicts_read > out->verdicts->len / 2) {
        g_byte_array_remove_range(out->verdicts, 0, out->verdicts_read);
        out->verdicts_read = 0;
    }
    if (frames > out->sent - out->answered ||
        out->verdicts->len - out->verdicts_read > VERDICT_BYTES_MAX)
        return session_malformed(out->session, "it answers more than was sent");
    out->answered += frames;
    g_byte_array_append(out->verdicts, message->body + sizeof frames,
                        message->size - sizeof frames);
    return true;
}

static bool outflow_wait(struct outflow *out)
{
    if (out->result)
        return session_malformed(out->session, "the result came before the end");
    return outflow_accept(out, session_take(out->session));
}

bool outflow_flush(struct outflow *out)
{
    if (out->used == 0)
        return true;
    struct wire_frame frame = { sum_of(out->frame, out->used), out->used, out->sent % out->slots };

    if (!session_send(out->session, MESSAGE_FRAME, &frame, sizeof frame, out->frame,
                      out->used <= ATTACHED_BYTES_MAX ? out->used : 0))
        return false;
    out->sent++;
    out->frame = NULL;
    out->used = 0;
    for (struct message *message; (message = session_poll(out->session));)
        if (!outflow_accept(out, message))
            return false;
    return true;
}

static bool outflow_make_room(struct outflow *out, size_t size)
{
    if (out->used + size > FRAME_BYTES && !outflow_flush(out))
        return false;
    if (out->frame)
        return true;
    while (out->sent - out->answered == out->slots)
        if (!outflow_wait(out))
            return false;
    out->frame = (uint8_t *)gpt_region_address(out->region) + out->sent % out->slots * FRAME_BYTES;
    return true;
}

void *outflow_space(struct outflow *out, size_t *size)
{
    if (!outflow_make_room(out, sizeof(struct wire_record) + MIN(*size, DATA_BYTES_MIN)))
        return NULL;
    size_t start = out->used + sizeof(struct wire_record), room = FRAME_BYTES - start;

    if (*size > room)
        *size = room - room % DATA_BYTES_MIN;
    return out->frame + start;
}

bool outflow_put(struct outflow *out, struct wire_record record, const char *name, const void *data)
{
    record.name_size = name ? strlen(name) : 0;
    size_t size = sizeof record + record.name_size + record.data_size;

    if (!outflow_make_room(out, size))
        return false;
    uint8_t *at = mempcpy(out->frame + out->used, &record, sizeof record);

    if (name)
        at = mempcpy(at, name, record.name_size);
    if (data && data != at)
        memcpy(at, data, record.data_size);
    out->used += size;
    return true;
}

bool outflow_has_verdict(const struct outflow *out)
{
    return out->verdicts_read < out->verdicts->len;
}

bool outflow_read(struct outflow *out, void *data, size_t size)
{
    while (out->verdicts->len - out->verdicts_read < size)
        if (!(out->used > 0 ? outflow_flush(out) : outflow_wait(out)))
            return false;
    memcpy(data, out->verdicts->data + out->verdicts_read, size);
    out->verdicts_read += size;
    return true;
}

struct message *outflow_finish(struct outflow *out, struct wire_record finish)
{
    if (!outflow_put(out, finish, NULL, NULL) || !outflow_flush(out))
        return NULL;
    while (!out->result)
        if (!outflow_wait(out))
            return NULL;
    return g_steal_pointer(&out->result);
}
