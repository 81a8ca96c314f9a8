#include "transports/control/ssh_wire.h"

#include <errno.h>
#include <event2/event.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <unistd.h>

#define PIECES_MAX 64

static void wire_readable(evutil_socket_t fd, short what, void *arg)
{
    struct ssh_wire *wire = arg;
    char block[65536];
    ssize_t count = recv(fd, block, sizeof block, 0);

    if (count > 0) {
        evbuffer_add(wire->in, block, count);
        wire->heard = true;
        /* sshd holds a short reply back until the last is acknowledged, which can wait 40 ms. */
        setsockopt(fd, IPPROTO_TCP, TCP_QUICKACK, &(int){ 1 }, sizeof(int));
    } else if (count == 0 || errno != EAGAIN) {
        wire->ended = true;
    }
    ssh_wire_flush(wire);
    wire->wake(wire->arg);
}

static bool wire_send_some(struct ssh_wire *wire)
{
    struct iovec pieces[PIECES_MAX];
    int count = evbuffer_peek(wire->out, SSH_BUFFER_FULL, NULL, pieces, PIECES_MAX);
    struct msghdr message = { .msg_iov = pieces, .msg_iovlen = MIN(count, PIECES_MAX) };
    ssize_t sent = sendmsg(wire->fd, &message, MSG_NOSIGNAL);

    if (sent < 0 && errno == EAGAIN)
        return false;
    /* After a failure, reading finds what the peer had still sent, and then the end. */
    evbuffer_drain(wire->out, sent < 0 ? evbuffer_get_length(wire->out) : (size_t)sent);
    return true;
}

static void wire_writable(evutil_socket_t fd, short what, void *arg)
{
    struct ssh_wire *wire = arg;

    ssh_wire_flush(wire);
    wire->wake(wire->arg);
}

void ssh_wire_flush(struct ssh_wire *wire)
{
    size_t before = evbuffer_get_length(wire->out);

    if (wire->ended)
        evbuffer_drain(wire->out, before);
    while (evbuffer_get_length(wire->out) && !event_pending(wire->writable, EV_WRITE, NULL))
        if (!wire_send_some(wire))
            event_add(wire->writable, NULL);
    if (wire->ended || evbuffer_get_length(wire->in) >= SSH_BUFFER_FULL)
        event_del(wire->readable);
    else
        event_add(wire->readable, NULL);
    if (evbuffer_get_length(wire->out) != before)
        wire->wake(wire->arg);
}

struct ssh_wire *ssh_wire_new(struct loop *loop, int fd, void (*wake)(void *arg), void *arg)
{
    struct ssh_wire *wire = g_new(struct ssh_wire, 1);

    *wire = (struct ssh_wire){
        .in = evbuffer_new(),
        .out = evbuffer_new(),
        .fd = fd,
        .readable = event_new(loop_events(loop), fd, EV_READ | EV_PERSIST, wire_readable, wire),
        .writable = event_new(loop_events(loop), fd, EV_WRITE, wire_writable, wire),
        .wake = wake,
        .arg = arg,
    };
    event_add(wire->readable, NULL);
    return wire;
}

void ssh_wire_free(struct ssh_wire *wire)
{
    if (!wire)
        return;
    event_free(wire->readable);
    event_free(wire->writable);
    evbuffer_free(wire->in);
    evbuffer_free(wire->out);
    close(wire->fd);
    g_free(wire);
}
