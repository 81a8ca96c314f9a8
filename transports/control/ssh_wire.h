/*
 * ssh_wire.h - a socket between two buffers.
 *
 * Unlike a bufferevent it raises no SIGPIPE, reads more than 4 KiB at a time, and writes without
 * first waiting a turn of the loop.
 */
#pragma once

#include <event2/buffer.h>

#include "base/loop.h"

/* A buffer that holds this much is given no more, which holds its source back. */
#define SSH_BUFFER_FULL ((size_t)256 * 1024)

struct ssh_wire {
    struct evbuffer *in;
    struct evbuffer *out;
    bool heard; /* set whenever bytes arrive */
    bool ended; /* nothing more will arrive, and output is dropped */

    int fd;
    struct event *readable, *writable;
    void (*wake)(void *arg);
    void *arg;
};

/* Takes a non-blocking socket. `wake` is called when a buffer has changed, and must not free it. */
struct ssh_wire *ssh_wire_new(struct loop *loop, int fd, void (*wake)(void *arg), void *arg);
void ssh_wire_free(struct ssh_wire *wire);

/* After its owner has changed a buffer: sends what it can, and waits for what is left. */
void ssh_wire_flush(struct ssh_wire *wire);
