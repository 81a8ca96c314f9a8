#include "tests/support/unit.h"

#include <arpa/inet.h>
#include <event2/buffer.h>
#include <event2/bufferevent.h>
#include <event2/listener.h>
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/file.h"
#include "transports/control/http.h"

static struct world *world;

static struct {
    struct evconnlistener *listener;
    int port;
    int requests;
    GPtrArray *connections;
    char *head; /* of the last request */
} server;

static void reply(struct bufferevent *peer, int status, const char *headers, const char *body)
{
    evbuffer_add_printf(bufferevent_get_output(peer),
                        "HTTP/1.1 %d X\r\n%sContent-Length: %zu\r\n\r\n%s", status, headers,
                        strlen(body), body);
}

static void reply_huge(struct bufferevent *peer)
{
    static char block[MIB(1)];
    struct evbuffer *out = bufferevent_get_output(peer);

    evbuffer_add_printf(out, "HTTP/1.1 200 X\r\n\r\n");
    for (int64_t size = 0; size <= HTTP_REPLY_BYTES_MAX; size += sizeof block)
        evbuffer_add_reference(out, block, sizeof block, NULL, NULL);
}

static void server_answer(struct bufferevent *peer, const char *body)
{
    server.requests++;
    if (strstr(server.head, " /busy "))
        reply(peer, 429, "Retry-After: 7\r\n", "");
    else if (strstr(server.head, " /moved "))
        reply(peer, 307, "Location: /echo\r\n", "");
    else if (strstr(server.head, " /huge "))
        reply_huge(peer);
    else if (strstr(server.head, " /die ") && server.requests == 2)
        shutdown(bufferevent_getfd(peer), SHUT_RDWR);
    else if (!strstr(server.head, " /hold "))
        reply(peer, 200, "", body);
}

static void server_read(struct bufferevent *peer, void *arg)
{
    struct evbuffer *in = bufferevent_get_input(peer);
    g_autofree char *text = g_strndup((char *)evbuffer_pullup(in, -1), evbuffer_get_length(in));
    const char *gap = strstr(text, "\r\n\r\n"), *length = strstr(text, "Content-Length:");

    if (!gap || (length && strlen(gap + 4) < strtoul(strchr(length, ' '), NULL, 10)))
        return;
    evbuffer_drain(in, strlen(text));
    str_set(&server.head, text);
    server_answer(peer, gap + 4);
}

static void server_accept(struct evconnlistener *listener, int fd, struct sockaddr *from,
                          int length, void *arg)
{
    struct bufferevent *peer =
        bufferevent_socket_new(loop_events(world->loop), fd, BEV_OPT_CLOSE_ON_FREE);

    bufferevent_setcb(peer, server_read, NULL, NULL, NULL);
    bufferevent_enable(peer, EV_READ);
    g_ptr_array_add(server.connections, peer);
}

static int port_of(int fd)
{
    struct sockaddr_in address = { 0 };

    getsockname(fd, (struct sockaddr *)&address, &(socklen_t){ sizeof address });
    return ntohs(address.sin_port);
}

static void begin(void)
{
    struct sockaddr_in address = { AF_INET, 0, { htonl(INADDR_LOOPBACK) } };

    world = world_new(unit_directory());
    server.requests = 0;
    server.connections = g_ptr_array_new_with_free_func((GDestroyNotify)bufferevent_free);
    server.listener =
        evconnlistener_new_bind(loop_events(world->loop), server_accept, NULL,
                                LEV_OPT_CLOSE_ON_FREE, -1, (void *)&address, sizeof address);
    server.port = port_of(evconnlistener_get_fd(server.listener));
}

static void end(void)
{
    world->ops->close(world);
    loop_close(world->loop);
    evconnlistener_free(server.listener);
    g_ptr_array_unref(server.connections);
    g_clear_pointer(&server.head, g_free);
    world->ops->free(world);
}

/* Bound and not listening, so that it refuses. */
static int dead_socket(void)
{
    struct sockaddr_in address = { AF_INET, 0, { htonl(INADDR_LOOPBACK) } };
    int fd = socket(AF_INET, SOCK_STREAM, 0);

    ASSERT_INT(bind(fd, (struct sockaddr *)&address, sizeof address), 0);
    return fd;
}

/* A URL that starts with a slash is the server's. */
static struct future *start(struct http_request request)
{
    g_autofree char *url = g_strdup_printf("http://127.0.0.1:%d%s", server.port, request.url);

    if (*request.url == '/')
        request.url = url;
    return world->ops->http(world, &request);
}

static const struct http_response *response_of(struct future *future)
{
    struct error err = { 0 };

    if (!future_wait(future, &err))
        g_error("%s", err.text);
    return future_value(future);
}

static void expect_reply(struct http_request request, long status, const char *body)
{
    AUTO(future) future = start(request);

    ASSERT_INT(response_of(future)->status, status);
    ASSERT_TEXT(response_of(future)->body->str, body);
}

static void expect_error(struct http_request request, enum error_kind kind, const char *text)
{
    AUTO(future) future = start(request);
    struct error err = { 0 };

    future_wait(future, &err);
    ASSERT_TEXT(error_kind_name(err.kind), error_kind_name(kind));
    ASSERT_CONTAINS(err.text, text);
    CU_ASSERT_PTR_NULL(strstr(err.text, "secret"));
}

static void test_requests_share_a_connection(void)
{
    const char *const headers[] = { "X-Word: hello", NULL };

    begin();
    expect_reply((struct http_request){ "GET", "/echo" }, 200, "");
    expect_reply((struct http_request){ "POST", "/echo", headers, "a=1" }, 200, "a=1");
    ASSERT_CONTAINS(server.head, "\r\nX-Word: hello\r\n");
    expect_reply((struct http_request){ "PUT", "/echo" }, 200, "");
    ASSERT_CONTAINS(server.head, "PUT /echo ");
    ASSERT_CONTAINS(server.head, "\r\nContent-Length: 0\r\n");
    ASSERT_INT(server.connections->len, 1);
    end();
}

static void test_any_status_is_a_response(void)
{
    AUTO(future) busy = NULL;

    begin();
    busy = start((struct http_request){ "GET", "/busy" });
    ASSERT_INT(response_of(busy)->status, 429);
    ASSERT_INT(response_of(busy)->retry_after_ms, SECONDS(7));
    expect_reply((struct http_request){ "POST", "/moved", .body = "x" }, 307, "");
    ASSERT_INT(server.requests, 2);
    end();
}

static void test_a_post_is_never_sent_twice(void)
{
    const char *const bodies[] = { "Action=RunInstances", NULL };

    for (size_t i = 0; i < G_N_ELEMENTS(bodies); i++) {
        begin();
        expect_reply((struct http_request){ "GET", "/echo" }, 200, "");
        expect_error((struct http_request){ "POST", "/die", .body = bodies[i] }, ERR_TRANSIENT,
                     "closed with no reply");
        expect_reply((struct http_request){ "GET", "/echo" }, 200, "");
        ASSERT_INT(server.requests, 3);
        end();
    }
}

static void test_a_get_outlives_a_kept_connection(void)
{
    begin();
    expect_reply((struct http_request){ "GET", "/echo" }, 200, "");
    expect_reply((struct http_request){ "GET", "/die" }, 200, "");
    ASSERT_INT(server.requests, 3);
    end();
}

static void test_a_dead_port_is_unreachable(void)
{
    int dead = dead_socket();

    begin();
    server.port = port_of(dead);
    expect_error((struct http_request){ "POST", "/echo?key=secret", .body = "secret" },
                 ERR_UNREACHABLE, "POST http://127.0.0.1:");
    end();
    close(dead);
}

static void test_a_timeout_tells_whether_anything_was_sent(void)
{
    g_autoptr(GPtrArray) futures = g_ptr_array_new_with_free_func((GDestroyNotify)future_free);

    begin();
    expect_reply((struct http_request){ "GET", "/echo" }, 200, "");
    expect_error((struct http_request){ "POST", "/hold", .timeout_ms = 300 }, ERR_TRANSIENT,
                 "no reply within 300ms");
    for (int i = 0; i < HTTP_HOST_CONNECTIONS_MAX; i++)
        g_ptr_array_add(futures, start((struct http_request){ "GET", "/hold" }));
    while (server.requests < 2 + HTTP_HOST_CONNECTIONS_MAX && !future_settled(futures->pdata[0]))
        loop_turn(world->loop);
    expect_error((struct http_request){ "POST", "/echo", .timeout_ms = 50 }, ERR_UNREACHABLE,
                 "no reply within 50ms");
    ASSERT_INT(server.requests, 2 + HTTP_HOST_CONNECTIONS_MAX);
    end();
    EACH(struct future, future, futures)
        ASSERT_INT(future_error(future)->kind, ERR_CANCELLED);
}

static void test_many_requests_take_turns(void)
{
    g_autoptr(GPtrArray) futures = g_ptr_array_new_with_free_func((GDestroyNotify)future_free);

    begin();
    for (int i = 0; i < 200; i++)
        g_ptr_array_add(futures, start((struct http_request){ "POST", "/echo", .body = "x" }));
    EACH(struct future, future, futures)
        ASSERT_TEXT(response_of(future)->body->str, "x");
    ASSERT_INT(server.requests, 200);
    CU_ASSERT(server.connections->len <= HTTP_HOST_CONNECTIONS_MAX);
    end();
}

static void test_a_reply_has_a_limit(void)
{
    begin();
    expect_error((struct http_request){ "GET", "/huge" }, ERR_TRANSIENT, "limit of 64 MiB");
    end();
}

static void test_bad_requests_are_not_sent(void)
{
    const char *const broken[] = { "Authorization: secret\r\nX-Word: x", NULL };

    begin();
    expect_error((struct http_request){ "GET", "/echo", broken }, ERR_INVALID,
                 "the Authorization header holds a line break");
    expect_error((struct http_request){ "POST", "/echo", .aws_sigv4 = "aws:amz:r:ec2",
                                        .user = "id\n", .password = "secret" },
                 ERR_INVALID, "line break");
    expect_error((struct http_request){ "GET", "file:///dev/null" }, ERR_INVALID, "http or https");
    expect_error((struct http_request){ "GET", "/a b" }, ERR_INVALID, "http or https");
    world->ops->close(world);
    expect_error((struct http_request){ "GET", "/echo" }, ERR_CANCELLED, "closing");
    ASSERT_INT(server.requests, 0);
    end();
}

static void test_direct_passes_by_the_proxy(void)
{
    int dead = dead_socket();
    g_autofree char *proxy = g_strdup_printf("http://127.0.0.1:%d", port_of(dead));

    g_setenv("http_proxy", proxy, true);
    begin();
    expect_error((struct http_request){ "GET", "/echo" }, ERR_UNREACHABLE, "connect");
    expect_reply((struct http_request){ "GET", "/echo", .direct = true }, 200, "");
    end();
    close(dead);
}

static void test_a_signed_request_is_logged_without_secrets(void)
{
    const char *const headers[] = { "X-Word: secret", NULL };
    g_autoptr(GString) log = g_string_new(NULL);
    int saved = dup(STDERR_FILENO), fd = creat("log", 0600);
    struct error err = { 0 };

    g_setenv("GPUPROV_LOG", "debug", true);
    dup2(fd, STDERR_FILENO);
    begin();
    expect_reply((struct http_request){ "POST", "/echo?key=secret", headers, "secret", "Describe",
                                        "aws:amz:us-east-1:ec2", "AKID", "secret" },
                 200, "secret");
    ASSERT_CONTAINS(server.head, "Authorization: AWS4-HMAC-SHA256 Credential=AKID/");
    end();
    dup2(saved, STDERR_FILENO);
    close(saved);
    close(fd);
    file_read("log", MIB(1), log, &err);
    ASSERT_CONTAINS(log->str, "/echo Describe: HTTP 200, 6 bytes");
    CU_ASSERT_PTR_NULL(strstr(log->str, "secret"));
}

static void test_certificates_are_verified(void)
{
    static const char script[] =
        "openssl req -x509 -newkey ed25519 -nodes -keyout key -out cert -subj /CN=test "
        "-addext subjectAltName=IP:127.0.0.1 && "
        "exec timeout 60 openssl s_server -www -no_dhe -accept 127.0.0.1:0 -key key -cert cert";
    const char *argv[] = { "/bin/sh", "-c", script, NULL };
    AUTO(future) trusted = NULL;
    g_autofree char *url = NULL;
    char line[256] = "";
    FILE *output;
    GPid pid;
    int fd;

    CU_ASSERT_FATAL(g_spawn_async_with_pipes(NULL, (char **)argv, NULL,
                                             G_SPAWN_DO_NOT_REAP_CHILD | G_SPAWN_STDERR_TO_DEV_NULL,
                                             NULL, NULL, &pid, NULL, &fd, NULL, NULL));
    output = fdopen(fd, "r");
    while (!g_str_has_prefix(line, "ACCEPT ") && fgets(line, sizeof line, output))
        continue;
    CU_ASSERT_FATAL(g_str_has_prefix(line, "ACCEPT 127.0.0.1:"));
    url = g_strdup_printf("https://%s/", g_strchomp(line) + strlen("ACCEPT "));
    begin();
    expect_error((struct http_request){ "GET", url }, ERR_CREDENTIALS, "SSL_CERT_FILE");
    g_setenv("SSL_CERT_FILE", "cert", true);
    trusted = start((struct http_request){ "GET", url });
    ASSERT_INT(response_of(trusted)->status, 200);
    end();
    kill(pid, SIGTERM);
    waitpid(pid, NULL, 0);
    fclose(output);
}

const struct test tests[] = {
    { TEST(test_requests_share_a_connection) },
    { TEST(test_any_status_is_a_response) },
    { TEST(test_a_post_is_never_sent_twice) },
    { TEST(test_a_get_outlives_a_kept_connection) },
    { TEST(test_a_dead_port_is_unreachable) },
    { TEST(test_a_timeout_tells_whether_anything_was_sent) },
    { TEST(test_many_requests_take_turns) },
    { TEST(test_a_reply_has_a_limit) },
    { TEST(test_bad_requests_are_not_sent) },
    { TEST(test_direct_passes_by_the_proxy) },
    { TEST(test_a_signed_request_is_logged_without_secrets) },
    { TEST(test_certificates_are_verified) },
    { 0 },
};
