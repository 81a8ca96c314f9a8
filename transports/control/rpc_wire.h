/*
 * rpc_wire.h - the frames that rpc.c and rpc_server.c exchange. docs/agent.md has the format.
 *
 * Handlers run from the loop, never from inside wire_send(), and only `ended` may free the wire.
 */
#pragma once

#include "base/json.h"
#include "base/loop.h"

#define WIRE_GREETING "\x01gpuprov-rpc 1\n"
#define WIRE_SOCKET_NAME "agent.sock"
#define WIRE_PAYLOAD_MAX MIB(16)
#define WIRE_CHUNK_BYTES 65536
/* How much of a call's input may be on its way, unconsumed. */
#define WIRE_INPUT_WINDOW MIB(1)

enum frame_type {
    FRAME_INPUT, /* the three streams, under their descriptors' numbers */
    FRAME_OUTPUT,
    FRAME_ERRORS,
    FRAME_CALL,
    FRAME_RESULT,
    FRAME_FAILURE,
    FRAME_CANCEL,
    FRAME_CREDIT,
    FRAME_TYPE_COUNT,
};

struct frame {
    enum frame_type type;
    uint32_t id;
    const char *data;
    size_t length;
};

struct wire_handlers {
    /* Returning false ends the wire. */
    bool (*frame)(void *arg, const struct frame *frame, struct error *err);
    /* Optional: all that had to wait has been sent. */
    void (*drained)(void *arg);
    /* The last to be called. The kind is ERR_TRANSIENT unless `frame` chose another. */
    void (*ended)(void *arg, const struct error *why);
};

enum wire_side {
    WIRE_CLIENT, /* skips what comes before the greeting */
    WIRE_SERVER, /* greets, and stops reading from a client that does not read */
};

/* Takes the socket. */
struct wire *wire_new(struct loop *loop, int fd, enum wire_side side,
                      const struct wire_handlers *handlers, void *arg);
void wire_free(struct wire *wire);

void wire_send(struct wire *wire, enum frame_type type, uint32_t id, const void *data,
               size_t length);
/* Whether a producer should wait for `drained`. */
bool wire_congested(const struct wire *wire);

/* Runs bind() or connect() on a socket in a directory of any length; -1 and errno. */
int wire_socket(const char *directory, const char *name, bool bind_it);
/* Listens there, in place of any file of that name; -1 and err. */
int wire_listen(const char *directory, const char *name, int mode, struct error *err);
/* Before any frame: tells the agent that the calls are gpuprov's. False and errno. */
bool wire_declare_forwarded(int fd);
