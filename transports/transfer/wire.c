#include "transports/transfer/wire.h"

#include <errno.h>
#include <limits.h>
#include <linux/sockios.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "transports/transfer/runtime.h"
#include "transports/transfer/tls.h"

/* Read with a header, in the hope of further frames. Payload that comes with it is copied. */
#define READ_AHEAD_BYTES 8192
#define BOUNCE_BYTES ((size_t)256 << 10)
/* What one wire may read before the others have their turn. */
#define INTAKE_BYTES MIB(2)
/* Far more than a peer that keeps to its windows and credit can cause. */
#define QUEUED_BYTES_MAX ((size_t)64 << 20)

/* Spans */

static void span_hold(const struct span *span)
{
    if (span->buffer)
        buffer_hold(span->buffer);
}

static void spans_release(const struct span *spans, size_t done, size_t count)
{
    for (size_t i = done; i < count; i++) {
        if (spans[i].buffer)
            buffer_release(spans[i].buffer);
    }
}

/* Uses up to `bytes` of the spans from *done on, and returns how many bytes are left over. */
static size_t spans_consume(struct span *spans, size_t *done, size_t count, size_t bytes)
{
    size_t first = *done;

    for (; *done < count && bytes >= spans[*done].length; ++*done)
        bytes -= spans[*done].length;
    spans_release(spans, first, *done);
    if (*done == count)
        return bytes;
    if (spans[*done].memory)
        spans[*done].memory += bytes;
    spans[*done].offset += bytes;
    spans[*done].length -= bytes;
    return 0;
}

static bool spans_hold(const struct span *spans, size_t done, size_t count,
                       const struct buffer *buffer)
{
    while (done < count && spans[done].buffer != buffer)
        done++;
    return done < count;
}

static char *bounce_get(char **bounce)
{
    if (!*bounce)
        *bounce = g_malloc(BOUNCE_BYTES);
    return *bounce;
}

/* The socket */

static size_t parts_bytes(const struct iovec *parts, size_t count)
{
    size_t bytes = 0;

    for (size_t i = 0; i < count; i++)
        bytes += parts[i].iov_len;
    return bytes;
}

size_t wire_socket_read(struct wire *wire, struct iovec *parts, size_t count)
{
    struct msghdr message = { .msg_iov = parts, .msg_iovlen = count };
    ssize_t got;

    if (wire->intake <= 0 || wire->state == WIRE_BROKEN)
        return 0;
    got = recvmsg(wire->fd, &message, MSG_DONTWAIT);
    if (got == 0)
        wire_break(wire, GPT_UNREACHABLE, "the peer closed the connection");
    else if (got < 0 && errno != EAGAIN && errno != EINTR)
        wire_break(wire, GPT_UNREACHABLE, "the connection was lost: %s", g_strerror(errno));
    /* After a short read, another would only find the socket empty. */
    wire->intake = got == (ssize_t)parts_bytes(parts, count) ? wire->intake - got : 0;
    return MAX(got, 0);
}

size_t wire_socket_write(struct wire *wire, struct iovec *parts, size_t count)
{
    struct msghdr message = { .msg_iov = parts, .msg_iovlen = count };
    ssize_t sent;

    if (wire->blocked || wire->mute || wire->state == WIRE_BROKEN)
        return 0;
    sent = sendmsg(wire->fd, &message, MSG_DONTWAIT | MSG_NOSIGNAL);
    if (sent < 0 && (errno == EPIPE || errno == ECONNRESET))
        wire->mute = true;
    else if (sent < 0 && errno != EAGAIN && errno != EINTR)
        wire_break(wire, GPT_UNREACHABLE, "cannot send: %s", g_strerror(errno));
    else
        wire->blocked = sent < (ssize_t)parts_bytes(parts, count);
    return MAX(sent, 0);
}

/* Sending */

struct frame *frame_new(enum frame_type type, size_t body_bytes, size_t spans)
{
    struct frame_header header = { type, body_bytes };
    size_t front = sizeof(struct frame) + (spans + 1) * sizeof(struct span);
    size_t bytes = front + sizeof header + body_bytes;
    struct frame *frame = g_malloc(bytes);
    char *head = (char *)frame + front;

    *frame = (struct frame){ .body = head + sizeof header, .own_bytes = bytes, .count = 1 };
    frame->spans[0] = (struct span){ .memory = head, .length = sizeof header + body_bytes };
    memcpy(head, &header, sizeof header);
    return frame;
}

void frame_add(struct frame *frame, struct span span)
{
    span_hold(&span);
    frame->spans[frame->count++] = span;
}

static void frame_drop(struct wire *wire)
{
    struct frame *frame = wire->first;

    spans_release(frame->spans, frame->done, frame->count);
    wire->queued_bytes -= frame->own_bytes;
    wire->first = frame->next;
    g_free(frame);
}

void wire_queue(struct wire *wire, struct frame *frame)
{
    *(wire->first ? &wire->last->next : &wire->first) = frame;
    wire->last = frame;
    wire->queued_bytes += frame->own_bytes;
    if (wire->state == WIRE_BROKEN)
        frame_drop(wire);
    else if (wire->queued_bytes > QUEUED_BYTES_MAX)
        wire_break(wire, GPT_FAILED, "the peer does not read the answers that it asks for");
}

void wire_send(struct wire *wire, enum frame_type type, const void *body, size_t size)
{
    struct frame *frame = frame_new(type, size, 0);

    if (size > 0)
        memcpy(frame->body, body, size);
    wire_queue(wire, frame);
}

/* The start of a span that has no memory. What the socket does not take is fetched again. */
static struct iovec span_fetch(struct wire *wire, const struct span *span)
{
    struct iovec part = { bounce_get(&wire->out_bounce), MIN(span->length, BOUNCE_BYTES) };
    struct error err;

    if (!buffer_copy_out(span->buffer, span->offset, part.iov_base, part.iov_len, &err)) {
        memset(part.iov_base, 0, part.iov_len);
        *span->status = GPT_FAILED;
    }
    return part;
}

static size_t gather(struct wire *wire, struct iovec *parts)
{
    size_t count = 0;

    for (const struct frame *frame = wire->first; frame; frame = frame->next) {
        for (size_t i = frame->done; i < frame->count; i++) {
            const struct span *span = &frame->spans[i];

            parts[count++] = span->memory ? (struct iovec){ span->memory, span->length }
                                          : span_fetch(wire, span);
            if (count == IOV_MAX || !span->memory)
                return count;
        }
    }
    return count;
}

static void send_some(struct wire *wire)
{
    struct iovec parts[IOV_MAX];
    size_t count = gather(wire, parts);
    size_t bytes = wire->encrypted ? tls_seal(wire->tls, parts, count)
                                   : wire_socket_write(wire, parts, count);

    while (bytes > 0) {
        struct frame *frame = wire->first;

        if (frame->count > 1 && wire->activity)
            ++*wire->activity;
        bytes = spans_consume(frame->spans, &frame->done, frame->count, bytes);
        if (frame->done == frame->count)
            frame_drop(wire);
    }
}

static void wire_ready(void *data, uint32_t events);

void wire_flush(struct wire *wire)
{
    uint32_t events;

    while (tls_drain(wire->tls) && wire->first && !wire->blocked && !wire->mute)
        send_some(wire);
    events = EPOLLIN | (wire->blocked ? EPOLLOUT : 0);
    if (wire->state != WIRE_BROKEN && events != wire->watched)
        engine_watch(wire->engine, wire->fd, events, wire_ready, wire);
    wire->watched = events;
}

/* Receiving */

void wire_expect(struct wire *wire, struct span *spans, size_t count)
{
    if (wire->state == WIRE_BROKEN)
        return;
    for (size_t i = 0; i < count; i++)
        span_hold(&spans[i]);
    wire->expected = spans;
    wire->expected_count = count;
    wire->expected_done = 0;
    if (count == 0)
        wire->carrier->payload(wire);
}

static bool wants_payload(const struct wire *wire)
{
    return wire->expected_done < wire->expected_count;
}

/* Where payload goes next. *whole says whether that is all that is left of it. */
static size_t scatter(struct wire *wire, struct iovec *parts, size_t count_max, bool *whole)
{
    const struct span *spans = wire->expected + wire->expected_done;
    size_t left = wire->expected_count - wire->expected_done, count = 0;

    for (; count < MIN(left, count_max) && spans[count].memory; count++)
        parts[count] = (struct iovec){ spans[count].memory, spans[count].length };
    *whole = count == left;
    if (count > 0 || left == 0)
        return count;
    parts[0] = (struct iovec){ bounce_get(&wire->in_bounce) + wire->in_bounced,
                               MIN(spans->length, BOUNCE_BYTES) - wire->in_bounced };
    return 1;
}

/* Takes note of bytes that were put where scatter() said, and returns how many went beyond. */
static size_t payload_landed(struct wire *wire, size_t bytes)
{
    const struct span *span = &wire->expected[wire->expected_done];
    struct error err;

    if (wire->activity)
        ++*wire->activity;
    if (!span->memory) {
        wire->in_bounced += bytes;
        if (wire->in_bounced < MIN(span->length, BOUNCE_BYTES))
            return 0;
        bytes = wire->in_bounced;
        wire->in_bounced = 0;
        if (span->buffer && !buffer_copy_in(span->buffer, span->offset, wire->in_bounce, bytes, &err))
            *span->status = GPT_FAILED;
    }
    bytes = spans_consume(wire->expected, &wire->expected_done, wire->expected_count, bytes);
    if (!wants_payload(wire))
        wire->carrier->payload(wire);
    return bytes;
}

static void take_buffered_payload(struct wire *wire)
{
    struct iovec part;
    bool whole;
    size_t bytes;

    scatter(wire, &part, 1, &whole);
    bytes = MIN(part.iov_len, wire->in_end - wire->in_start);
    memcpy(part.iov_base, wire->in + wire->in_start, bytes);
    wire->in_start += bytes;
    payload_landed(wire, bytes);
}

/* Acts on all that is buffered. Returns how long the unfinished frame is known to be. */
static size_t take_buffered(struct wire *wire)
{
    struct frame_header header;

    while (wire->state != WIRE_BROKEN && wire->in_start < wire->in_end) {
        const char *start = wire->in + wire->in_start;
        size_t have = wire->in_end - wire->in_start;

        if (wants_payload(wire)) {
            take_buffered_payload(wire);
            continue;
        }
        if (have < sizeof header)
            break;
        memcpy(&header, start, sizeof header);
        if (header.body_bytes <= FRAME_BODY_BYTES_MAX && have < sizeof header + header.body_bytes)
            return sizeof header + header.body_bytes;
        wire->in_start += sizeof header + header.body_bytes;
        if (header.body_bytes > FRAME_BODY_BYTES_MAX ||
            !contact_frame(wire, header.type, start + sizeof header, header.body_bytes))
            wire_break(wire, GPT_FAILED, "the peer sent a malformed frame (type %u, %u bytes)",
                       header.type, header.body_bytes);
    }
    return 0;
}

static struct iovec make_room(struct wire *wire, size_t frame_bytes)
{
    size_t wanted = frame_bytes + READ_AHEAD_BYTES;

    if (wire->in_capacity < wanted) {
        wire->in = g_realloc(wire->in, wanted);
        wire->in_capacity = wanted;
    }
    wire->in_end -= wire->in_start;
    if (wire->in_start > 0)
        memmove(wire->in, wire->in + wire->in_start, wire->in_end);
    wire->in_start = 0;
    return (struct iovec){ wire->in + wire->in_end, wanted - wire->in_end };
}

static bool receive_some(struct wire *wire)
{
    struct iovec parts[IOV_MAX];
    size_t frame_bytes = take_buffered(wire), count = 0, bytes;
    bool whole = true;

    if (wire->state == WIRE_BROKEN)
        return false;
    if (wants_payload(wire))
        count = scatter(wire, parts, IOV_MAX - 1, &whole);
    if (whole)
        parts[count++] = make_room(wire, frame_bytes);
    bytes = wire->encrypted ? tls_read(wire->tls, parts, count)
                            : wire_socket_read(wire, parts, count);
    if (bytes == 0)
        return false;
    wire->in_end += wants_payload(wire) ? payload_landed(wire, bytes) : bytes;
    return true;
}

/* Life */

static void finish_connecting(struct wire *wire)
{
    int failure = 0;

    getsockopt(wire->fd, SOL_SOCKET, SO_ERROR, &failure, &(socklen_t){ sizeof failure });
    if (failure)
        wire_break(wire, GPT_UNREACHABLE, "cannot connect: %s", g_strerror(failure));
    else
        wire->state = WIRE_HANDSHAKE;
}

static void wire_ready(void *data, uint32_t events)
{
    struct wire *wire = data;

    wire->intake = events == EPOLLOUT ? 0 : INTAKE_BYTES;
    if (events & (EPOLLOUT | EPOLLERR | EPOLLHUP))
        wire->blocked = false;
    if (wire->state == WIRE_CONNECTING && !wire->blocked)
        finish_connecting(wire);
    if (wire->state == WIRE_HANDSHAKE && tls_handshake(wire->tls)) {
        wire->state = WIRE_GREETING;
        contact_authenticated(wire);
    }
    if (wire->state == WIRE_GREETING || wire->state == WIRE_OPEN) {
        while (receive_some(wire))
            continue;
    }
    wire_flush(wire);
}

struct wire *wire_new(struct gpt_engine *engine, int fd, struct gpt_peer *peer, bool dials)
{
    struct wire *wire = g_new0(struct wire, 1);

    wire->engine = engine;
    wire->peer = peer;
    wire->fd = fd;
    wire->dials = dials;
    wire->encrypted = true;
    wire->blocked = true; /* until it is seen to be writable, which is when it has connected */
    wire->deadline_us = g_get_monotonic_time() + engine->timeout_us;
    wire->tls = tls_new(engine->tls, wire);
    g_ptr_array_add(engine->wires, wire);
    wire_flush(wire);
    return wire;
}

void wire_open(struct wire *wire, bool encrypted)
{
    while (wire->first)
        send_some(wire);
    if (wire->state == WIRE_BROKEN)
        return;
    wire->state = WIRE_OPEN;
    wire->encrypted = encrypted;
}

void wire_break(struct wire *wire, int status, const char *format, ...)
{
    va_list arguments;

    if (wire->state == WIRE_BROKEN)
        return;
    va_start(arguments, format);
    g_vsnprintf(wire->why, sizeof wire->why, format, arguments);
    va_end(arguments);
    wire->status = status;
    wire->state = WIRE_BROKEN;
    engine_unwatch(wire->engine, wire->fd);
    close(wire->fd);
    while (wire->first)
        frame_drop(wire);
    spans_release(wire->expected, wire->expected_done, wire->expected_count);
    wire->expected_done = wire->expected_count = 0;
    engine_due(wire->engine, 0);
}

void wire_free(struct wire *wire)
{
    wire_break(wire, GPT_CANCELLED, "closed");
    tls_free(wire->tls);
    g_free(wire->in);
    g_free(wire->in_bounce);
    g_free(wire->out_bounce);
    g_free(wire);
}

bool wire_holds(const struct wire *wire, const struct buffer *buffer)
{
    for (const struct frame *frame = wire->first; frame; frame = frame->next) {
        if (spans_hold(frame->spans, frame->done, frame->count, buffer))
            return true;
    }
    return spans_hold(wire->expected, wire->expected_done, wire->expected_count, buffer);
}

bool wire_has_unsent(const struct wire *wire)
{
    int unacknowledged = 0;

    if (wire->state != WIRE_OPEN || wire->mute)
        return false;
    /* What a Unix socket has taken is with the reader already. */
    if (!wire->adopted)
        ioctl(wire->fd, SIOCOUTQ, &unacknowledged);
    return wire->first || wire->blocked || unacknowledged > 0;
}
