/*
 * segment.c - asking a peer about a region, once, so that requests need no further talk.
 *
 * An OPEN frame is an inquiry's number and a name. The answer is JSON.
 */
#include <string.h>

#include "base/text.h"
#include "transports/transfer/runtime.h"

struct inquiry {
    struct gpt_peer *peer;
    uint64_t connections;
    json_object *answer;
};

static void describe_region(json_object *answer, const struct gpt_region *region)
{
    json_object *tags = json_object_new_object(), *declined = json_object_new_object();

    json_set_int(answer, "id", region->buffer.id);
    json_set_int(answer, "kind", region->buffer.kind);
    json_set_int(answer, "rights", region->buffer.rights);
    json_set_int(answer, "size", (int64_t)region->buffer.size);
    for (unsigned i = 0; i < region->engine->slot_count; i++) {
        const char *name = region->engine->slots[i].transport.ops->name;
        g_autofree char *tag = NULL;

        if (region->reach & 1U << i)
            tag = g_base64_encode(region->tags[i]->data, region->tags[i]->len);
        json_set_string(tags, name, tag);
        json_set_string(declined, name, region->declined[i]);
    }
    json_set(answer, "tags", tags);
    json_set(answer, "declined", declined);
}

bool segment_on_open(struct gpt_peer *peer, const char *body, size_t size)
{
    g_autoptr(json_object) answer = json_object_new_object();
    g_autofree char *name = NULL;
    const struct gpt_region *region;
    const char *text;
    uint32_t number;

    if (size <= sizeof number || size > sizeof number + GPT_NAME_BYTES_MAX)
        return false;
    memcpy(&number, body, sizeof number);
    name = g_strndup(body + sizeof number, size - sizeof number);
    region = g_hash_table_lookup(peer->engine->region_names, name);
    json_set_int(answer, "inquiry", number);
    if (region)
        describe_region(answer, region);
    text = json_text(answer);
    cable_send(peer->cable, FRAME_OPENED, text, strlen(text));
    return true;
}

bool segment_on_opened(struct gpt_peer *peer, const char *body, size_t size)
{
    struct error err;
    g_autoptr(json_object) answer = json_parse(body, (gssize)size, &err);
    struct inquiry *inquiry = g_hash_table_lookup(
        peer->engine->inquiries, GUINT_TO_POINTER(json_get_int(answer, "inquiry")));

    if (!answer)
        return false;
    /* The caller may have stopped waiting. */
    if (inquiry && inquiry->peer == peer && inquiry->connections == peer->connections &&
        !inquiry->answer) {
        inquiry->answer = g_steal_pointer(&answer);
        peer->engine->news = true;
    }
    return true;
}

static void note_miss(const struct gpt_segment *segment, unsigned slot)
{
    struct gpt_peer *peer = segment->peer;

    g_snprintf(peer->last_miss, WHY_BYTES, "%s does not reach segment %s: %s",
               peer->engine->slots[slot].transport.ops->name, segment->name,
               segment->declined[slot]);
}

static struct gpt_segment *segment_new(struct gpt_peer *peer, const char *name,
                                       uint64_t incarnation, const json_object *answer)
{
    struct gpt_segment *segment = g_new0(struct gpt_segment, 1);

    segment->buffer = (struct buffer){
        .id = json_get_int(answer, "id"),
        .kind = json_get_int(answer, "kind"),
        .rights = json_get_int(answer, "rights"),
        .size = MAX(json_get_int(answer, "size"), 0),
        .fd = -1,
    };
    segment->peer = peer;
    segment->name = g_strdup(name);
    segment->incarnation = incarnation;
    for (unsigned i = 0; i < peer->engine->slot_count; i++) {
        const struct transport *transport = &peer->engine->slots[i].transport;
        const char *tag = json_get_string(json_get(answer, "tags"), transport->ops->name);
        const char *why = json_get_string(json_get(answer, "declined"), transport->ops->name);
        gsize size;

        if (tag && (segment->buffer.kind & transport->remote_kinds)) {
            guchar *bytes = g_base64_decode(tag, &size);

            segment->tags[i] = g_bytes_new_take(bytes, size);
        } else {
            segment->declined[i] = text_printable(why ? why : "it does not reach this memory");
            if (why && peer->routes[i] && peer->routes[i]->paths_up > 0 &&
                (segment->buffer.kind & transport->remote_kinds))
                note_miss(segment, i);
        }
    }
    g_hash_table_add(peer->engine->segments, segment);
    return segment;
}

static bool inquiry_is_over(void *data)
{
    const struct inquiry *inquiry = data;

    return inquiry->answer || !inquiry->peer->cable ||
           inquiry->peer->connections != inquiry->connections;
}

/* GPT_OK with no answer means that the connection was lost. */
static int inquire(struct inquiry *inquiry, const char *name, int64_t deadline_us)
{
    struct gpt_engine *engine = inquiry->peer->engine;
    uint32_t number = ++engine->last_inquiry_id;
    size_t length = strlen(name);
    struct frame *frame = frame_new(FRAME_OPEN, sizeof number + length, 0);
    int status;

    memcpy(mempcpy(frame->body, &number, sizeof number), name, length);
    cable_queue(inquiry->peer->cable, frame);
    inquiry->connections = inquiry->peer->connections;
    g_hash_table_insert(engine->inquiries, GUINT_TO_POINTER(number), inquiry);
    engine_advance(engine);
    status = progress_wait(engine, inquiry_is_over, inquiry, deadline_us);
    g_hash_table_remove(engine->inquiries, GUINT_TO_POINTER(number));
    if (status == GPT_TIMEOUT)
        refuse(status, "segment %s of %s: no answer in time", name, inquiry->peer->name);
    return status;
}

struct gpt_segment *gpt_segment_open(struct gpt_peer *peer, const char *name, int timeout_ms)
{
    LOCKED(peer->engine);
    int64_t deadline_us = deadline_after(timeout_ms);
    struct inquiry inquiry = { .peer = peer };
    g_autoptr(json_object) answer = NULL;
    uint64_t incarnation = 0;

    if (!name_check("a segment", name))
        return NULL;
    while (!inquiry.answer) {
        if (peer_await(peer, deadline_us) != GPT_OK)
            return NULL;
        incarnation = peer->incarnation;
        if (inquire(&inquiry, name, deadline_us) != GPT_OK)
            return NULL;
    }
    answer = inquiry.answer;
    if (json_get_int(answer, "id") != 0)
        return segment_new(peer, name, incarnation, answer);
    refuse(GPT_NOT_FOUND, "peer %s has no segment named %s", peer->name, name);
    return NULL;
}

bool segment_attach(struct gpt_segment *segment, struct route *route)
{
    const struct transport_ops *ops = route->channel.transport->ops;
    unsigned slot = route->slot;
    struct error err;
    const void *tag;
    gsize size;

    if (segment->declined[slot])
        return false;
    tag = g_bytes_get_data(segment->tags[slot], &size);
    if (ops->attach &&
        !ops->attach(&route->channel, &segment->buffer, tag, size, &segment->handles[slot], &err)) {
        segment->declined[slot] = g_strdup(err.text);
        note_miss(segment, slot);
        return false;
    }
    segment->attached |= 1U << slot;
    return true;
}

uint64_t gpt_segment_size(const struct gpt_segment *segment)
{
    return segment->buffer.size;
}

void segment_destroy(void *data)
{
    struct gpt_segment *segment = data;
    struct gpt_engine *engine = segment->peer->engine;

    for (unsigned i = 0; i < engine->slot_count; i++) {
        struct transport *transport = &engine->slots[i].transport;

        if ((segment->attached & 1U << i) && transport->ops->detach)
            transport->ops->detach(transport, segment->handles[i]);
        g_bytes_unref(segment->tags[i]);
        g_free(segment->declined[i]);
    }
    g_free(segment->name);
    g_free(segment);
}

static bool segment_is_unused(void *data)
{
    return ((const struct gpt_segment *)data)->uses == 0;
}

void gpt_segment_close(struct gpt_segment *segment)
{
    if (segment) {
        struct gpt_engine *engine = segment->peer->engine;
        LOCKED(engine);

        if (segment->uses > 0)
            tasks_stop(engine, segment);
        progress_outwait(engine, segment_is_unused, segment, NEVER);
        g_hash_table_remove(engine->segments, segment);
    }
}
