/*
 * tcp.c - slices over the control connection, and over further streams where there is an address.
 *
 *   WRITE  ranges, then their bytes    ->    <-  DONE  a status for each
 *   READ   ranges                      ->    <-  DATA  a status for each, then the bytes of those
 *                                                      that were allowed; and DONE
 *
 * One frame carries a run of slices, and answers come in order. The owner checks every range. It
 * passes files and GPU memory through the cable's bounce buffers.
 */
#include <errno.h>
#include <string.h>

#include "transports/transfer/runtime.h"

#define STREAMS_DEFAULT 4
#define DEPTH 2048
#define RANGES_MAX 512
/* A frame is answered as a whole, so several must fit the window to keep the pipe full. */
#define FRAME_PAYLOAD_BYTES MIB(2)
#define SLICE_BYTES_MAX MIB(1)
/* For less, pinning the pages and the further system calls cost more than a copy. */
#define LEND_FRAME_BYTES_MIN (256 << 10)
#define LEND_SLICE_BYTES_MIN (16 << 10)

struct range {
    uint32_t region;
    uint32_t length;
    uint64_t offset;
};

struct stream {
    struct cable *cable;
    struct slice *unanswered[DEPTH]; /* a ring */
    size_t answered, asked;
    size_t fetched; /* how many of the oldest a DATA frame has been seen for */
    /* Of the payload that is arriving. */
    struct span spans[RANGES_MAX];
    int8_t statuses[RANGES_MAX];
    size_t serving; /* how many ranges, if it is the peer's write */
};

struct tcp {
    struct stream *streams[RAILS_MAX];
    unsigned dialling; /* the first streams that have yet to join or fail, as a mask */
};

static const struct carrier tcp_carrier;

static struct stream *stream_of(const struct cable *cable)
{
    return ((struct tcp *)cable->channel->state)->streams[cable->stream];
}

static struct slice *unanswered(const struct stream *stream, size_t index)
{
    return stream->unanswered[(stream->answered + index) % DEPTH];
}

/* Asking */

static size_t frame_extent(struct slice *const *slices, size_t count)
{
    size_t taken = 0;

    for (int64_t bytes = 0; taken < MIN(count, RANGES_MAX) && bytes < FRAME_PAYLOAD_BYTES &&
                            slices[taken]->op == slices[0]->op;
         taken++)
        bytes += slices[taken]->length;
    return taken;
}

static struct span local_span(const struct slice *slice)
{
    return (struct span){ slice->local, slice->local_buffer, .length = slice->length };
}

static void ask(struct stream *stream, struct slice *const *slices, size_t count)
{
    bool writes = slices[0]->op == GPT_WRITE;
    struct frame *frame = frame_new(writes ? FRAME_WRITE : FRAME_READ, count * sizeof(struct range),
                                    writes ? count : 0);

    size_t bytes = 0;

    for (size_t i = 0; i < count; i++) {
        struct slice *slice = slices[i];
        struct range range = { slice->remote_buffer->id, slice->length, slice->remote_offset };

        memcpy(frame->body + i * sizeof range, &range, sizeof range);
        if (writes)
            frame_add(frame, local_span(slice));
        stream->unanswered[stream->asked++ % DEPTH] = slice;
        bytes += slice->length;
    }
    frame->lends = writes && bytes >= MAX(LEND_FRAME_BYTES_MIN, count * LEND_SLICE_BYTES_MIN);
    cable_queue(stream->cable, frame);
}

static void tcp_submit(struct channel *channel, unsigned rail, struct slice *const *slices,
                       size_t count)
{
    struct stream *stream = ((struct tcp *)channel->state)->streams[rail];

    for (size_t taken; count > 0; slices += taken, count -= taken) {
        taken = frame_extent(slices, count);
        ask(stream, slices, taken);
    }
    cable_flush(stream->cable);
}

static bool on_data(struct stream *stream, const int8_t *statuses, size_t count)
{
    size_t spans = 0;

    if (stream->fetched > 0)
        return false;
    for (size_t i = 0; i < count; i++) {
        if (unanswered(stream, i)->op != GPT_READ)
            return false;
        if (statuses[i] == GPT_OK)
            stream->spans[spans++] = local_span(unanswered(stream, i));
    }
    stream->fetched = count;
    stream->serving = 0;
    cable_expect(stream->cable, stream->spans, spans);
    return true;
}

static bool on_done(struct stream *stream, const int8_t *statuses, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        if (!refusal_is_valid(statuses[i]) ||
            (unanswered(stream, i)->op == GPT_READ) != (i < stream->fetched))
            return false;
    }
    for (size_t i = 0; i < count; i++) {
        unanswered(stream, i)->status = statuses[i] == GPT_OK ? SLICE_COMPLETED : SLICE_REFUSED;
        unanswered(stream, i)->refusal = (int)statuses[i];
    }
    stream->answered += count;
    stream->fetched = 0;
    return true;
}

/* Serving */

/* Where a range is. One that is refused is nowhere. False if it is malformed. */
static bool resolve(struct cable *cable, const char *body, size_t index, enum gpt_op op,
                    int8_t *status, struct span *span)
{
    struct range range;
    struct buffer *buffer;
    int refusal = GPT_OK;

    memcpy(&range, body + index * sizeof range, sizeof range);
    buffer = buffer_check(cable->engine, range.region, op, range.offset, range.length, &refusal);
    *status = (int8_t)refusal;
    *span = (struct span){ NULL, buffer, range.offset, range.length, status };
    if (buffer && buffer->kind == MEMORY_HOST)
        span->memory = buffer->address + range.offset;
    return range.length > 0 && range.length <= SLICE_BYTES_MAX;
}

static bool on_write(struct stream *stream, const char *body, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        if (!resolve(stream->cable, body, i, GPT_WRITE, &stream->statuses[i], &stream->spans[i]))
            return false;
    }
    stream->serving = count;
    cable_expect(stream->cable, stream->spans, count);
    return true;
}

static void tcp_payload(struct cable *cable)
{
    const struct stream *stream = stream_of(cable);

    if (stream->serving > 0)
        cable_send(cable, FRAME_DONE, stream->statuses, stream->serving);
}

static bool on_read(struct stream *stream, const char *body, size_t count)
{
    struct frame *data, *done;

    for (size_t i = 0; i < count; i++) {
        if (!resolve(stream->cable, body, i, GPT_READ, &stream->statuses[i], &stream->spans[i]))
            return false;
    }
    data = frame_new(FRAME_DATA, count, count);
    done = frame_new(FRAME_DONE, count, 0);
    memcpy(data->body, stream->statuses, count);
    memcpy(done->body, stream->statuses, count);
    for (size_t i = 0; i < count; i++) {
        /* A file that cannot be read is found out after DATA has begun, but before DONE goes. */
        stream->spans[i].status = (int8_t *)&done->body[i];
        if (stream->statuses[i] == GPT_OK)
            frame_add(data, stream->spans[i]);
    }
    cable_queue(stream->cable, data);
    cable_queue(stream->cable, done);
    return true;
}

static bool tcp_frame(struct cable *cable, uint32_t type, const char *body, size_t size)
{
    struct stream *stream = stream_of(cable);
    size_t ranges = size / sizeof(struct range);
    bool is_request = ranges > 0 && ranges <= RANGES_MAX && size % sizeof(struct range) == 0;
    bool is_answer = size > 0 && size <= MIN(RANGES_MAX, stream->asked - stream->answered);

    switch (type) {
    case FRAME_WRITE:
        return is_request && on_write(stream, body, ranges);
    case FRAME_READ:
        return is_request && on_read(stream, body, ranges);
    case FRAME_DATA:
        return is_answer && on_data(stream, (const int8_t *)body, size);
    case FRAME_DONE:
        return is_answer && on_done(stream, (const int8_t *)body, size);
    default:
        return false;
    }
}

/* Streams */

static void stream_new(struct channel *channel, struct cable *cable)
{
    struct stream *stream = g_new0(struct stream, 1);
    struct rail *rail = &channel->rails[cable->stream];

    stream->cable = cable;
    ((struct tcp *)channel->state)->streams[cable->stream] = stream;
    cable->carrier = &tcp_carrier;
    cable->channel = channel;
    cable->activity = &rail->activity;
    rail->depth = DEPTH;
    rail->slice_bytes_max = SLICE_BYTES_MAX;
}

static void tcp_reset(struct channel *channel, unsigned rail)
{
    struct tcp *tcp = channel->state;
    g_autofree struct stream *stream = g_steal_pointer(&tcp->streams[rail]);

    if (!stream)
        return;
    cable_break(stream->cable, GPT_UNREACHABLE, "the connection stalled, and was given up");
    stream->cable->carrier = NULL;
}

static void dial_ended(struct channel *channel, unsigned rail)
{
    struct tcp *tcp = channel->state;

    if (tcp->dialling == 1U << rail)
        channel_settle(channel, NULL);
    tcp->dialling &= ~(1U << rail);
}

static bool tcp_join(struct channel *channel, struct cable *cable)
{
    const struct stream *stream = ((struct tcp *)channel->state)->streams[cable->stream];

    if (stream && stream->cable != cable)
        return false;
    if (!stream)
        stream_new(channel, cable);
    rail_up(channel, cable->stream);
    dial_ended(channel, cable->stream);
    return true;
}

static void tcp_broken(struct cable *cable)
{
    struct channel *channel = cable->channel;

    rail_down(channel, cable->stream, cable->why);
    dial_ended(channel, cable->stream);
    tcp_reset(channel, cable->stream);
}

static void tcp_revive(struct channel *channel, unsigned rail)
{
    struct cable *cable;

    /* The control connection comes back by itself, and a dial has a deadline of its own. */
    if (rail == 0 || ((struct tcp *)channel->state)->streams[rail])
        return;
    cable = contact_dial_stream(channel->peer, rail);
    if (cable) {
        stream_new(channel, cable);
    } else {
        rail_down(channel, rail, g_strerror(errno));
        dial_ended(channel, rail);
    }
}

/* Networks limit and spread traffic by the flow, but loopback has nothing to gain from more. */
static unsigned streams_to_dial(const struct channel *channel)
{
    if (!channel->leads || channel->peer->cable->adopted)
        return 1;
    if (channel->transport->settings->streams > 0)
        return channel->transport->settings->streams;
    return address_is_loopback(&channel->peer->address) ? 1 : STREAMS_DEFAULT;
}

static void tcp_connect(struct channel *channel)
{
    struct tcp *tcp = channel->state = g_new0(struct tcp, 1);
    unsigned count = streams_to_dial(channel);

    tcp->dialling = (1U << count) - 1;
    tcp_join(channel, channel->peer->cable);
    for (unsigned rail = 1; rail < count; rail++)
        tcp_revive(channel, rail);
}

static void tcp_disconnect(struct channel *channel)
{
    for (unsigned rail = 0; rail < RAILS_MAX; rail++)
        tcp_reset(channel, rail);
    g_free(channel->state);
}

static bool tcp_install(struct transport *transport, struct error *err)
{
    transport->local_kinds = MEMORY_HOST;
    transport->remote_kinds = MEMORY_HOST | MEMORY_GPU | MEMORY_FILE;
    return true;
}

static const struct carrier tcp_carrier = {
    .frame = tcp_frame,
    .payload = tcp_payload,
    .join = tcp_join,
    .broken = tcp_broken,
};

const struct transport_ops tcp_transport = {
    .name = "tcp",
    .install = tcp_install,
    .connect = tcp_connect,
    .disconnect = tcp_disconnect,
    .submit = tcp_submit,
    .reset = tcp_reset,
    .revive = tcp_revive,
};
