#include "transports/control/rpc_server.h"

#include <errno.h>
#include <event2/event.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#include "transports/control/rpc_splice.h"

#define ACCEPT_PAUSE_MS 100

struct rpc_server {
    struct loop *loop;
    int fd;
    uid_t owner;
    rpc_dispatch dispatch;
    void *service;
    void (*hung_up)(void *service, const void *caller);
    struct event *acceptable;
    struct timer *pause;
    GQueue connections;
};

struct connection {
    struct rpc_server *server;
    struct wire *wire;
    GHashTable *requests; /* by id */
    GList link;
    bool forwarded;
};

struct rpc_request {
    struct connection *connection;
    uint32_t id;
    bool has_input;
    int64_t credit;
    struct rpc_watcher watcher;
    void *arg;
    struct splice *stream;
};

static void request_free(void *request)
{
    splice_free(((struct rpc_request *)request)->stream);
    g_free(request);
}

static struct rpc_request *request_find(const struct connection *connection, uint32_t id)
{
    return g_hash_table_lookup(connection->requests, GUINT_TO_POINTER(id));
}

static void request_forget(struct rpc_request *request)
{
    g_hash_table_remove(request->connection->requests, GUINT_TO_POINTER(request->id));
}

static void request_abandon(struct rpc_request *request)
{
    struct rpc_request was = *request;

    request_forget(request);
    if (was.watcher.gone)
        was.watcher.gone(was.arg);
}

static void request_drained(struct rpc_request *request)
{
    if (request->watcher.drained)
        request->watcher.drained(request->arg);
}

static void failure_send(struct wire *wire, uint32_t id, const struct error *err)
{
    g_autoptr(json_object) failure = error_to_json(err);
    const char *text = json_text(failure);

    wire_send(wire, FRAME_FAILURE, id, text, strlen(text));
}

void rpc_request_watch(struct rpc_request *request, const struct rpc_watcher *watcher, void *arg)
{
    request->watcher = *watcher;
    request->arg = arg;
}

void rpc_request_reply(struct rpc_request *request, json_object *result)
{
    g_autoptr(json_object) taken = result;
    const char *text = taken ? json_text(taken) : "{}";

    if (strlen(text) > WIRE_PAYLOAD_MAX) {
        rpc_request_fail(request, &(struct error){ ERR_FAILED, "the result is too large to send" });
        return;
    }
    wire_send(request->connection->wire, FRAME_RESULT, request->id, text, strlen(text));
    request_forget(request);
}

void rpc_request_fail(struct rpc_request *request, const struct error *err)
{
    failure_send(request->connection->wire, request->id, err);
    request_forget(request);
}

void rpc_request_write(struct rpc_request *request, int stream, const void *data, size_t length)
{
    g_assert(stream == FRAME_OUTPUT || stream == FRAME_ERRORS);
    for (size_t done = 0; done < length; done += WIRE_CHUNK_BYTES)
        wire_send(request->connection->wire, stream, request->id, (const char *)data + done,
                  MIN(length - done, WIRE_CHUNK_BYTES));
}

bool rpc_request_congested(const struct rpc_request *request)
{
    return wire_congested(request->connection->wire);
}

const void *rpc_request_caller(const struct rpc_request *request)
{
    return request->connection;
}

bool rpc_request_is_forwarded(const struct rpc_request *request)
{
    return request->connection->forwarded;
}

static void request_stream_ended(void *request)
{
    rpc_request_reply(request, NULL);
}

void rpc_request_splice(struct rpc_request *request, int fd, bool alone)
{
    struct connection *connection = request->connection;

    request->stream = splice_new(connection->server->loop, fd, connection->wire, request->id,
                                 FRAME_OUTPUT, alone ? request_stream_ended : NULL, request);
}

bool rpc_request_has_input(const struct rpc_request *request)
{
    return request->has_input;
}

void rpc_request_consumed(struct rpc_request *request, size_t length)
{
    uint32_t credit = g_htonl(length);

    request->credit += (int64_t)length;
    wire_send(request->connection->wire, FRAME_CREDIT, request->id, &credit, sizeof credit);
}

static void connection_call(struct connection *connection, const struct frame *frame)
{
    struct rpc_server *server = connection->server;
    struct error err = { ERR_INVALID, "the call names no method" };
    g_autoptr(json_object) message = json_parse(frame->data, (gssize)frame->length, &err);
    const char *method = json_get_string(message, "method");
    struct rpc_request *request = g_new(struct rpc_request, 1);

    *request = (struct rpc_request){ connection, frame->id, json_get_bool(message, "input"),
                                     WIRE_INPUT_WINDOW };
    g_hash_table_insert(connection->requests, GUINT_TO_POINTER(frame->id), request);
    if (!method ||
        !server->dispatch(server->service, request, method, json_get(message, "params"), &err))
        rpc_request_fail(request, &err);
}

static bool connection_frame(void *arg, const struct frame *frame, struct error *err)
{
    struct connection *connection = arg;
    struct rpc_request *request = request_find(connection, frame->id);

    if (frame->type == FRAME_CALL && frame->id && !request) {
        connection_call(connection, frame);
    } else if (frame->type == FRAME_CANCEL && !frame->id) {
        connection->forwarded = true;
    } else if (request && request->stream &&
               (frame->type == FRAME_INPUT || frame->type == FRAME_CREDIT)) {
        return splice_take(request->stream, frame, err);
    } else if (frame->type == FRAME_CREDIT && !request) {
        return true; /* Its stream ended while this was on its way. */
    } else if (frame->type != FRAME_CANCEL && frame->type != FRAME_INPUT) {
        return error_set(err, ERR_INVALID, "the caller sent a frame that is not its to send");
    } else if (request && frame->type == FRAME_CANCEL) {
        request_abandon(request);
    } else if (request) {
        request->credit -= (int64_t)frame->length;
        if (request->credit < 0 || !request->has_input)
            return error_set(err, ERR_INVALID, "the caller sent more input than it may");
        if (request->watcher.input)
            request->watcher.input(request->arg, frame->data, frame->length);
    }
    return true;
}

/* A visit may end any request. */
static void connection_visit(struct connection *connection, void (*visit)(struct rpc_request *))
{
    g_autoptr(GList) ids = g_hash_table_get_keys(connection->requests);

    for (GList *id = ids; id; id = id->next) {
        struct rpc_request *request = request_find(connection, GPOINTER_TO_UINT(id->data));

        if (request)
            visit(request);
    }
}

static void connection_drained(void *arg)
{
    connection_visit(arg, request_drained);
}

static void connection_end(void *arg, const struct error *why)
{
    struct connection *connection = arg;

    if (why)
        failure_send(connection->wire, 0, why);
    connection_visit(connection, request_abandon);
    if (connection->server->hung_up)
        connection->server->hung_up(connection->server->service, connection);
    g_queue_unlink(&connection->server->connections, &connection->link);
    g_hash_table_unref(connection->requests);
    wire_free(connection->wire);
    g_free(connection);
}

static void connection_open(struct rpc_server *server, int fd)
{
    static const struct wire_handlers handlers = { connection_frame, connection_drained,
                                                   connection_end };
    struct connection *connection = g_new0(struct connection, 1);
    struct ucred peer;

    connection->server = server;
    connection->wire = wire_new(server->loop, fd, WIRE_SERVER, &handlers, connection);
    connection->requests = g_hash_table_new_full(NULL, NULL, NULL, request_free);
    connection->link.data = connection;
    g_queue_push_tail_link(&server->connections, &connection->link);
    if (getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){ sizeof peer }) != 0 ||
        (peer.uid != 0 && peer.uid != server->owner))
        connection_end(connection,
                       &(struct error){ ERR_CREDENTIALS, "the agent belongs to another user" });
}

static void server_resume(void *arg)
{
    struct rpc_server *server = arg;

    server->pause = NULL;
    event_add(server->acceptable, NULL);
}

static void server_accept(evutil_socket_t listener, short what, void *arg)
{
    struct rpc_server *server = arg;
    int fd = accept4(listener, NULL, NULL, SOCK_CLOEXEC);

    if (fd >= 0) {
        connection_open(server, fd);
    } else if (errno != EAGAIN) {
        /* Out of descriptors, the socket stays readable, and the loop would spin. */
        event_del(server->acceptable);
        server->pause = loop_after(server->loop, ACCEPT_PAUSE_MS, server_resume, server);
    }
}

struct rpc_server *rpc_server_new(struct loop *loop, const char *directory, uid_t owner,
                                  rpc_dispatch dispatch, void *service, struct error *err)
{
    int fd = wire_listen(directory, WIRE_SOCKET_NAME, 0600, err);
    struct rpc_server *server;

    if (fd < 0)
        return NULL;
    server = g_new(struct rpc_server, 1);
    *server = (struct rpc_server){ loop, fd, owner, dispatch, service };
    server->acceptable =
        event_new(loop_events(loop), fd, EV_READ | EV_PERSIST, server_accept, server);
    event_add(server->acceptable, NULL);
    return server;
}

struct rpc_server *rpc_server_new_on(struct loop *loop, int fd, rpc_dispatch dispatch,
                                     void *service)
{
    struct rpc_server *server = g_new(struct rpc_server, 1);

    /* A pair of sockets bears the credentials of its maker, who is this user or root. */
    *server = (struct rpc_server){ loop, -1, geteuid(), dispatch, service };
    connection_open(server, fd);
    return server;
}

void rpc_server_on_hangup(struct rpc_server *server,
                          void (*hung_up)(void *service, const void *caller))
{
    server->hung_up = hung_up;
}

void rpc_server_free(struct rpc_server *server)
{
    if (!server)
        return;
    timer_cancel(&server->pause);
    if (server->acceptable) {
        event_free(server->acceptable);
        close(server->fd);
    }
    while (server->connections.head)
        connection_end(server->connections.head->data, NULL);
    g_free(server);
}
