/*
 * http.c - an HTTP request, as a call.
 *
 * 1. An answer's head is sent with its first bytes, so a refusal before that has its proper code.
 * 2. A download that fails after that is cut off before its last chunk, which a client notices.
 * 3. The server reads a body whole before the call begins, and so a body has a limit. A peer
 *    whose role lets it upload nothing has a small one.
 */
#include <event2/buffer.h>
#include <event2/bufferevent.h>
#include <event2/event.h>
#include <event2/http.h>
#include <event2/listener.h>
#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>

#include "reconcile/agent/api/front.h"
#include "reconcile/agent/api/routes.h"

#define HEAD_BYTES_MAX 65536
#define JSON_BYTES_MAX MIB(16)
#define UPLOAD_BYTES_MAX MIB(256)
#define ONLOOKER_BYTES_MAX MIB(1)
#define KEPT_BYTES_MAX MIB(4) /* of each stream, in an answer that is one document */
#define BACKLOG_CONGESTED (256 << 10)
#define UPLOAD_WINDOW MIB(1)
#define ACCEPT_PAUSE_US 10000
#define MEDIA_JSON "application/json"
#define MEDIA_LINES "application/x-ndjson"

struct http_front {
    struct loop *loop;
    const struct service *service;
    struct evhttp *server;
};

struct exchange {
    struct call call;
    struct evhttp_request *request; /* NULL once its caller has gone */
    const struct route *route;
    struct event *hangup;
    bool as_lines;
    bool begun;       /* the answer's head has been sent */
    GString *held[3]; /* by stream: all of it, or as lines the start of a character */
    bool truncated[3];
    bool uploaded;
    bool *answered; /* while the call is being made */
};

/* By server, which has no room for its own. NULL while empty. */
static GHashTable *services;

static const int status_codes[] = {
    [STATUS_OK] = 200,
    [STATUS_INVALID_ARGUMENT] = 400,
    [STATUS_DEADLINE_EXCEEDED] = 504,
    [STATUS_NOT_FOUND] = 404,
    [STATUS_ALREADY_EXISTS] = 409,
    [STATUS_PERMISSION_DENIED] = 403,
    [STATUS_RESOURCE_EXHAUSTED] = 429,
    [STATUS_FAILED_PRECONDITION] = 400,
    [STATUS_ABORTED] = 409,
    [STATUS_UNIMPLEMENTED] = 501,
    [STATUS_INTERNAL] = 500,
    [STATUS_UNAVAILABLE] = 503,
    [STATUS_UNAUTHENTICATED] = 401,
};

static const char *const stream_names[] = { NULL, "stdout", "stderr" };

static struct bufferevent *exchange_channel(const struct exchange *exchange)
{
    return evhttp_connection_get_bufferevent(evhttp_request_get_connection(exchange->request));
}

static void header_set(struct exchange *exchange, const char *name, const char *value)
{
    evhttp_add_header(evhttp_request_get_output_headers(exchange->request), name, value);
}

/* Bytes in JSON */

/* How many bytes at the end are the start of a character. */
static size_t unfinished_length(const GString *bytes)
{
    for (size_t length = 1; length < 4 && length <= bytes->len; length++)
        if (bytes->str[bytes->len - length] & 0x80 &&
            g_utf8_get_char_validated(bytes->str + bytes->len - length, (gssize)length) ==
                (gunichar)-2)
            return length;
    return 0;
}

/* Moves the first so many bytes: as text always, and in base64 too if that has changed them. */
static void held_move(struct exchange *exchange, int stream, size_t length, json_object *to)
{
    GString *held = exchange->held[stream];
    g_autofree char *text = g_utf8_make_valid(held->str, (gssize)length);

    json_set_string(to, stream_names[stream], text);
    if (!g_utf8_validate_len(held->str, length, NULL)) {
        g_autofree char *name = g_strconcat(stream_names[stream], "_base64", NULL);
        g_autofree char *encoded = g_base64_encode((const guchar *)held->str, length);

        json_set_string(to, name, encoded);
    }
    g_string_erase(held, 0, (gssize)length);
}

/* A message may quote a path or a process's words, which can be any bytes. */
static void document_append(struct evbuffer *buffer, json_object *document)
{
    g_autofree char *text = g_utf8_make_valid(json_text(document), -1);

    evbuffer_add(buffer, text, strlen(text));
    evbuffer_add(buffer, "\n", 1);
}

/* Answers in parts */

static void exchange_drained(struct evhttp_connection *connection, void *call)
{
    call_drained(call);
}

static struct evbuffer *chunk_begin(struct exchange *exchange)
{
    if (!exchange->begun) {
        header_set(exchange, "Content-Type",
                   exchange->as_lines ? MEDIA_LINES : exchange->route->media_type);
        evhttp_send_reply_start(exchange->request, HTTP_OK, NULL);
        exchange->begun = true;
    }
    return evhttp_request_get_output_buffer(exchange->request);
}

static void chunk_send(struct exchange *exchange, struct evbuffer *chunk)
{
    evhttp_send_reply_chunk_with_cb(exchange->request, chunk, exchange_drained, exchange);
}

static void line_send(struct exchange *exchange, json_object *line)
{
    struct evbuffer *chunk = chunk_begin(exchange);

    document_append(chunk, line);
    chunk_send(exchange, chunk);
}

static void line_send_held(struct exchange *exchange, int stream, size_t length)
{
    g_autoptr(json_object) line = json_object_new_object();

    if (!length)
        return;
    held_move(exchange, stream, length, line);
    line_send(exchange, line);
}

static void lines_write(struct exchange *exchange, int stream, const void *data, size_t length)
{
    GString *held = exchange->held[stream];

    if (!exchange->begun) {
        g_autoptr(json_object) line = json_object_new_object();

        json_set_bool(line, "started", true);
        line_send(exchange, line);
    }
    g_string_append_len(held, data, (gssize)length);
    line_send_held(exchange, stream, held->len - unfinished_length(held));
}

static void exchange_write(struct call *call, int stream, const void *data, size_t length)
{
    struct exchange *exchange = (struct exchange *)call;

    if (!exchange->request)
        return;
    if (exchange->as_lines) {
        lines_write(exchange, stream, data, length);
    } else if (exchange->route->flow == FLOW_COMMAND) {
        size_t room = KEPT_BYTES_MAX - exchange->held[stream]->len;

        g_string_append_len(exchange->held[stream], data, (gssize)MIN(length, room));
        exchange->truncated[stream] |= length > room;
    } else if (exchange->route->flow == FLOW_DOWNLOAD && stream == STDOUT_FILENO) {
        struct evbuffer *chunk = chunk_begin(exchange);

        if (length)
            evbuffer_add(chunk, data, length);
        chunk_send(exchange, chunk);
    }
}

static bool exchange_congested(const struct call *call)
{
    const struct exchange *exchange = (const struct exchange *)call;

    return exchange->request &&
           evbuffer_get_length(bufferevent_get_output(exchange_channel(exchange))) >=
               BACKLOG_CONGESTED;
}

/* Uploads */

static void exchange_upload(struct call *call, size_t allowed)
{
    struct exchange *exchange = (struct exchange *)call;
    struct evbuffer *body;
    char chunk[65536];

    if (!exchange->request || exchange->uploaded)
        return;
    body = evhttp_request_get_input_buffer(exchange->request);
    while (allowed && evbuffer_get_length(body)) {
        int count = evbuffer_remove(body, chunk, MIN(allowed, sizeof chunk));

        call_input(call, chunk, count);
        allowed -= count;
    }
    exchange->uploaded = !evbuffer_get_length(body);
    if (exchange->uploaded)
        call_input(call, NULL, 0);
}

/* Endings */

static void exchange_unwatch(struct exchange *exchange)
{
    int fd;

    if (!exchange->hangup)
        return;
    fd = event_get_fd(exchange->hangup);
    g_clear_pointer(&exchange->hangup, event_free);
    close(fd);
}

static void exchange_closed(struct evhttp_connection *connection, void *arg)
{
    struct exchange *exchange = arg;
    struct evhttp_request *request = g_steal_pointer(&exchange->request);

    /* After a failed write, the server leaves the request to whoever was answering it. */
    if (!evhttp_request_get_connection(request))
        evhttp_request_free(request);
    exchange_unwatch(exchange);
    call_gone(&exchange->call);
}

static void exchange_stirred(evutil_socket_t fd, short what, void *arg)
{
    struct exchange *exchange = arg;

    if (poll(&(struct pollfd){ fd, POLLRDHUP }, 1, 0) == 1)
        evhttp_connection_free(evhttp_request_get_connection(exchange->request));
}

/* The server does not read while a request is open, so it would not see a quiet caller go. */
static void exchange_watch(struct exchange *exchange, struct loop *loop)
{
    int fd = fcntl(bufferevent_getfd(exchange_channel(exchange)), F_DUPFD_CLOEXEC, 0);

    if (fd < 0)
        return;
    exchange->hangup =
        event_new(loop_events(loop), fd, EV_READ | EV_ET | EV_PERSIST, exchange_stirred, exchange);
    event_add(exchange->hangup, NULL);
}

static void streams_attach(struct exchange *exchange, json_object *result)
{
    for (int stream = STDOUT_FILENO; stream <= STDERR_FILENO; stream++) {
        const GString *held = exchange->held[stream];
        bool truncated = exchange->truncated[stream];
        g_autofree char *name = g_strconcat(stream_names[stream], "_truncated", NULL);

        held_move(exchange, stream, held->len - (truncated ? unfinished_length(held) : 0), result);
        if (truncated)
            json_set_bool(result, name, true);
    }
}

static void reply_whole(struct exchange *exchange, enum status status, json_object *body)
{
    if (exchange->held[STDOUT_FILENO] && !status)
        streams_attach(exchange, body);
    header_set(exchange, "Content-Type", MEDIA_JSON);
    document_append(evhttp_request_get_output_buffer(exchange->request), body);
    evhttp_send_reply(exchange->request, status_codes[status], NULL, NULL);
}

static void reply_send(struct exchange *exchange, enum status status, json_object *body)
{
    struct evhttp_connection *connection = evhttp_request_get_connection(exchange->request);
    bool download = exchange->route && exchange->route->flow == FLOW_DOWNLOAD;

    evhttp_connection_set_closecb(connection, NULL, NULL);
    if (!exchange->begun && (status || !(download || exchange->as_lines))) {
        reply_whole(exchange, status, body);
        return;
    }
    if (download && status) {
        evhttp_connection_free(connection);
        return;
    }
    chunk_begin(exchange);
    if (exchange->as_lines) {
        for (int stream = STDOUT_FILENO; stream <= STDERR_FILENO; stream++)
            line_send_held(exchange, stream, exchange->held[stream]->len);
        line_send(exchange, body);
    }
    evhttp_send_reply_end(exchange->request);
}

static void exchange_answer(struct call *call, enum status status, json_object *body)
{
    g_autofree struct exchange *exchange = (struct exchange *)call;

    exchange_unwatch(exchange);
    if (exchange->request)
        reply_send(exchange, status, body);
    if (exchange->answered)
        *exchange->answered = true;
    for (int stream = STDOUT_FILENO; stream <= STDERR_FILENO; stream++)
        if (exchange->held[stream])
            g_string_free(exchange->held[stream], true);
    json_object_put(call->params);
    json_object_put(body);
}

/* Requests */

static const char *verb_name(enum evhttp_cmd_type verb)
{
    switch (verb) {
    case EVHTTP_REQ_GET:
        return "GET";
    case EVHTTP_REQ_POST:
        return "POST";
    case EVHTTP_REQ_PUT:
        return "PUT";
    case EVHTTP_REQ_DELETE:
        return "DELETE";
    default:
        return "PATCH";
    }
}

static bool exchange_read_params(struct exchange *exchange, struct error *err)
{
    const char *query = evhttp_uri_get_query(evhttp_request_get_evhttp_uri(exchange->request));
    struct evbuffer *body = evhttp_request_get_input_buffer(exchange->request);
    size_t length = exchange->route->flow == FLOW_UPLOAD ? 0 : evbuffer_get_length(body);

    if (length > JSON_BYTES_MAX)
        return error_set(err, ERR_INVALID, "the body is larger than the limit of 16 MiB for JSON");
    return route_read_query(query, exchange->call.params, err) &&
           route_read_body(length ? (const char *)evbuffer_pullup(body, -1) : NULL, length,
                           exchange->call.params, err);
}

/* False means that the call has been refused. */
static bool exchange_route(struct exchange *exchange)
{
    const char *verb = verb_name(evhttp_request_get_command(exchange->request));
    const char *path = evhttp_uri_get_path(evhttp_request_get_evhttp_uri(exchange->request));
    g_autoptr(GString) allowed = g_string_new(NULL);
    struct call *call = &exchange->call;
    struct error err = { 0 };

    exchange->route = route_find(verb, path, call->params, allowed);
    if (!exchange->route && allowed->len)
        call_refuse(call, STATUS_UNIMPLEMENTED, NULL, "%s takes %s, and not %s", path, allowed->str,
                    verb);
    else if (!exchange->route)
        call_refuse(call, STATUS_NOT_FOUND, NULL, "there is no route %s; try GET /v1/sandboxes",
                    path ? path : "");
    else if (!exchange_read_params(exchange, &err))
        call_fail(call, &err);
    else
        return true;
    return false;
}

static void exchange_prepare(struct exchange *exchange)
{
    const char *accepted =
        evhttp_find_header(evhttp_request_get_input_headers(exchange->request), "Accept");

    exchange->call.has_input = exchange->route->flow == FLOW_UPLOAD;
    exchange->uploaded = !exchange->call.has_input;
    if (exchange->route->flow == FLOW_COMMAND) {
        exchange->as_lines = accepted && strstr(accepted, MEDIA_LINES);
        exchange->held[STDOUT_FILENO] = g_string_new(NULL);
        exchange->held[STDERR_FILENO] = g_string_new(NULL);
    }
    bufferevent_set_max_single_write(exchange_channel(exchange), BACKLOG_CONGESTED);
    evhttp_connection_set_closecb(evhttp_request_get_connection(exchange->request), exchange_closed,
                                  exchange);
}

static void connection_bound(struct evhttp_connection *connection, enum role role)
{
    bool uploads = role == ROLE_OPERATOR || role == ROLE_CONTROLLER;

    evhttp_connection_set_max_body_size(connection,
                                        uploads ? UPLOAD_BYTES_MAX : ONLOOKER_BYTES_MAX);
}

static void front_request(struct evhttp_request *request, void *arg)
{
    static const struct call_ops ops = { exchange_answer, exchange_write, exchange_congested,
                                         exchange_upload };
    struct http_front *front = arg;
    const struct service *service = front->service;
    struct exchange *exchange = g_new(struct exchange, 1);
    bool answered = false;

    *exchange = (struct exchange){ { &ops, .params = json_object_new_object() }, request };
    if (!exchange_route(exchange))
        return;
    exchange_prepare(exchange);
    exchange->call.role =
        service->role(service->self, bufferevent_getfd(exchange_channel(exchange)));
    connection_bound(evhttp_request_get_connection(request), exchange->call.role);
    exchange->answered = &answered;
    service->call(service->self, exchange->route->method, &exchange->call);
    if (answered)
        return;
    exchange->answered = NULL;
    exchange_watch(exchange, front->loop);
    exchange_upload(&exchange->call, UPLOAD_WINDOW);
}

/*
 * This version of libevent tells of a connection only with a whole request. Its first bytes come
 * sooner, and by then its channel has it as the argument of its callbacks.
 */
static void channel_spoke(struct evbuffer *input, const struct evbuffer_cb_info *info,
                          void *channel)
{
    const struct service *service;
    void *connection;

    bufferevent_getcb(channel, NULL, NULL, NULL, &connection);
    service = g_hash_table_lookup(services, evhttp_connection_get_server(connection));
    connection_bound(connection, service->role(service->self, bufferevent_getfd(channel)));
    evbuffer_remove_cb(input, channel_spoke, channel);
}

static struct bufferevent *channel_new(struct event_base *events, void *unused)
{
    struct bufferevent *channel = bufferevent_socket_new(events, -1, 0);

    evbuffer_add_cb(bufferevent_get_input(channel), channel_spoke, channel);
    return channel;
}

/* Out of descriptors, the socket stays readable, and the loop would spin. */
static void listener_failed(struct evconnlistener *listener, void *server)
{
    g_usleep(ACCEPT_PAUSE_US);
}

struct http_front *http_front_new(struct loop *loop, int fd, const struct service *service)
{
    struct http_front *front = g_new(struct http_front, 1);
    struct evconnlistener *listener = evconnlistener_new(
        loop_events(loop), NULL, NULL, LEV_OPT_CLOSE_ON_FREE | LEV_OPT_CLOSE_ON_EXEC, 0, fd);

    *front = (struct http_front){ loop, service, evhttp_new(loop_events(loop)) };
    evhttp_set_allowed_methods(front->server, EVHTTP_REQ_GET | EVHTTP_REQ_POST | EVHTTP_REQ_PUT |
                                                  EVHTTP_REQ_DELETE | EVHTTP_REQ_PATCH);
    evhttp_set_max_headers_size(front->server, HEAD_BYTES_MAX);
    evhttp_set_max_body_size(front->server, ONLOOKER_BYTES_MAX);
    evhttp_set_bevcb(front->server, channel_new, NULL);
    evhttp_set_gencb(front->server, front_request, front);
    evhttp_bind_listener(front->server, listener);
    evconnlistener_set_error_cb(listener, listener_failed);
    if (!services)
        services = g_hash_table_new(NULL, NULL);
    g_hash_table_insert(services, front->server, (void *)service);
    return front;
}

void http_front_free(struct http_front *front)
{
    if (!front)
        return;
    g_hash_table_remove(services, front->server);
    if (!g_hash_table_size(services))
        g_clear_pointer(&services, g_hash_table_unref);
    evhttp_free(front->server);
    g_free(front);
}
