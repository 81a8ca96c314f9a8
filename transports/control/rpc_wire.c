#include "transports/control/rpc_wire.h"

#include <errno.h>
#include <event2/buffer.h>
#include <event2/event.h>
#include <fcntl.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#define BACKLOG_CONGESTED (4 * WIRE_CHUNK_BYTES)
#define BACKLOG_MAX MIB(8)
#define PREAMBLE_KEPT_BYTES 300

/* In network order. */
struct header {
    uint32_t length;
    uint32_t id;
    uint32_t type;
};

struct wire {
    int fd;
    enum wire_side side;
    const struct wire_handlers *handlers;
    void *arg;
    struct event *readable, *writable;
    struct evbuffer *in, *out;
    GString *preamble; /* the start of what came instead of the greeting; NULL once greeted */
};

static void wire_flush(struct wire *wire)
{
    while (evbuffer_get_length(wire->out)) {
        struct iovec parts[16];
        int count = evbuffer_peek(wire->out, -1, NULL, parts, G_N_ELEMENTS(parts));
        struct msghdr message = { .msg_iov = parts,
                                  .msg_iovlen = MIN((size_t)count, G_N_ELEMENTS(parts)) };
        ssize_t sent = TEMP_FAILURE_RETRY(sendmsg(wire->fd, &message, MSG_NOSIGNAL));

        if (sent < 0 && errno == EAGAIN) {
            event_add(wire->writable, NULL);
            return;
        }
        /* What the peer said before it left is still read, and then the wire ends. */
        if (sent < 0)
            shutdown(wire->fd, SHUT_RDWR);
        evbuffer_drain(wire->out, sent < 0 ? evbuffer_get_length(wire->out) : (size_t)sent);
    }
}

static void wire_writable(evutil_socket_t fd, short what, void *arg)
{
    struct wire *wire = arg;

    wire_flush(wire);
    if (evbuffer_get_length(wire->out))
        return;
    event_add(wire->readable, NULL);
    if (wire->handlers->drained)
        wire->handlers->drained(wire->arg);
}

static void wire_skip_preamble(struct wire *wire)
{
    size_t marker = strlen(WIRE_GREETING), length = evbuffer_get_length(wire->in);
    struct evbuffer_ptr found = evbuffer_search(wire->in, WIRE_GREETING, marker, NULL);

    if (found.pos < 0) {
        evbuffer_drain(wire->in, length - MIN(length, marker));
        return;
    }
    evbuffer_drain(wire->in, found.pos + marker);
    g_string_free(g_steal_pointer(&wire->preamble), true);
}

static bool wire_receive(struct wire *wire, struct error *err)
{
    struct iovec space;
    ssize_t count;

    evbuffer_reserve_space(wire->in, 2 * WIRE_CHUNK_BYTES, &space, 1);
    count = TEMP_FAILURE_RETRY(read(wire->fd, space.iov_base, space.iov_len));
    if (count < 0 && errno == EAGAIN)
        return true;
    if (count <= 0 && wire->preamble && wire->preamble->len)
        return error_set(err, ERR_TRANSIENT, "the agent did not answer; the login printed: %s",
                         g_strstrip(wire->preamble->str));
    if (count <= 0)
        return error_set(err, ERR_TRANSIENT, "the connection to the agent ended");
    if (wire->preamble)
        g_string_append_len(wire->preamble, space.iov_base,
                            MIN(count, PREAMBLE_KEPT_BYTES - (ssize_t)wire->preamble->len));
    space.iov_len = count;
    evbuffer_commit_space(wire->in, &space, 1);
    if (wire->preamble)
        wire_skip_preamble(wire);
    return true;
}

static bool wire_deliver(struct wire *wire, struct error *err)
{
    struct header header;

    while (!wire->preamble && evbuffer_copyout(wire->in, &header, sizeof header) == sizeof header) {
        struct frame frame = { .id = g_ntohl(header.id), .length = g_ntohl(header.length) };
        size_t whole = sizeof header + frame.length;

        if (frame.length > WIRE_PAYLOAD_MAX || g_ntohl(header.type) >= FRAME_TYPE_COUNT)
            return error_set(err, ERR_TRANSIENT, "the connection to the agent is garbled");
        if (evbuffer_get_length(wire->in) < whole)
            break;
        frame.type = g_ntohl(header.type);
        frame.data = (const char *)evbuffer_pullup(wire->in, (ssize_t)whole) + sizeof header;
        if (!wire->handlers->frame(wire->arg, &frame, err))
            return false;
        evbuffer_drain(wire->in, whole);
    }
    return true;
}

static void wire_readable(evutil_socket_t fd, short what, void *arg)
{
    struct wire *wire = arg;
    struct error err = { 0 };

    if (wire->side == WIRE_SERVER && evbuffer_get_length(wire->out) > BACKLOG_MAX) {
        event_del(wire->readable);
    } else if (!wire_receive(wire, &err) || !wire_deliver(wire, &err)) {
        event_del(wire->readable);
        event_del(wire->writable);
        wire->handlers->ended(wire->arg, &err);
    }
}

struct wire *wire_new(struct loop *loop, int fd, enum wire_side side,
                      const struct wire_handlers *handlers, void *arg)
{
    struct wire *wire = g_new(struct wire, 1);

    *wire = (struct wire){
        .fd = fd,
        .side = side,
        .handlers = handlers,
        .arg = arg,
        .readable = event_new(loop_events(loop), fd, EV_READ | EV_PERSIST, wire_readable, wire),
        .writable = event_new(loop_events(loop), fd, EV_WRITE, wire_writable, wire),
        .in = evbuffer_new(),
        .out = evbuffer_new(),
        .preamble = side == WIRE_CLIENT ? g_string_new(NULL) : NULL,
    };
    evutil_make_socket_nonblocking(fd);
    event_add(wire->readable, NULL);
    if (side == WIRE_SERVER) {
        evbuffer_add(wire->out, WIRE_GREETING, strlen(WIRE_GREETING));
        wire_flush(wire);
    }
    return wire;
}

void wire_free(struct wire *wire)
{
    if (!wire)
        return;
    event_free(wire->readable);
    event_free(wire->writable);
    evbuffer_free(wire->in);
    evbuffer_free(wire->out);
    if (wire->preamble)
        g_string_free(wire->preamble, true);
    close(wire->fd);
    g_free(wire);
}

void wire_send(struct wire *wire, enum frame_type type, uint32_t id, const void *data,
               size_t length)
{
    struct header header = { g_htonl(length), g_htonl(id), g_htonl(type) };
    bool waiting = evbuffer_get_length(wire->out) > 0;

    g_assert(length <= WIRE_PAYLOAD_MAX);
    evbuffer_add(wire->out, &header, sizeof header);
    if (length)
        evbuffer_add(wire->out, data, length);
    if (!waiting)
        wire_flush(wire);
}

bool wire_congested(const struct wire *wire)
{
    return evbuffer_get_length(wire->out) >= BACKLOG_CONGESTED;
}

int wire_socket(const char *directory, const char *name, bool bind_it)
{
    struct sockaddr_un address = { .sun_family = AF_UNIX };
    const struct sockaddr *generic = (const struct sockaddr *)&address;
    int place = open(directory, O_PATH | O_DIRECTORY | O_CLOEXEC);
    int fd = -1, code;

    if (place < 0)
        return -1;
    /* sun_path holds 107 bytes, which a descriptor's name always fits. */
    errno = ENAMETOOLONG;
    if (g_snprintf(address.sun_path, sizeof address.sun_path, "/proc/self/fd/%d/%s", place, name) <
        (int)sizeof address.sun_path)
        fd = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    code = errno;
    if (fd >= 0 &&
        (bind_it ? bind(fd, generic, sizeof address) : connect(fd, generic, sizeof address)) != 0) {
        code = errno;
        close(fd);
        fd = -1;
    }
    close(place);
    errno = code;
    return fd;
}

int wire_listen(const char *directory, const char *name, int mode, struct error *err)
{
    g_autofree char *path = g_build_filename(directory, name, NULL);
    AUTO_FD fd = -1;

    unlink(path);
    fd = wire_socket(directory, name, true);
    if (fd >= 0 && chmod(path, mode) == 0 && listen(fd, SOMAXCONN) == 0)
        return g_steal_fd(&fd);
    error_errno(err, "cannot listen on %s", path);
    return -1;
}

bool wire_declare_forwarded(int fd)
{
    struct header header = { .type = g_htonl(FRAME_CANCEL) };

    return send(fd, &header, sizeof header, MSG_NOSIGNAL) == sizeof header;
}
