/*
 * The fronts of the sandbox API, before a service that only keeps the call for the test to answer.
 */
#include <errno.h>
#include <limits.h>
#include <signal.h>
#include <sys/socket.h>

#include "base/file.h"
#include "reconcile/agent/api/front.h"
#include "reconcile/agent/api/roles.h"
#include "reconcile/agent/api/routes.h"
#include "tests/support/unit.h"
#include "transports/control/rpc.h"
#include "transports/control/rpc_wire.h"

#define LINES "Accept: application/x-ndjson\r\n"

static struct rig {
    struct loop *loop;
    struct http_front *front;
    int fd;
    GString *heard, *input;
    char *method;
    struct call *call;
    bool gone, drained, input_ended;
} rig;

static void watch_gone(void *unused)
{
    rig.gone = true;
    call_reply(g_steal_pointer(&rig.call), NULL);
}

static void watch_drained(void *unused)
{
    rig.drained = true;
}

static void watch_input(void *unused, const void *data, size_t length)
{
    g_string_append_len(rig.input, length ? data : "", (gssize)length);
    rig.input_ended = !length;
}

static void service_call(void *self, const char *method, struct call *call)
{
    static const struct call_watcher watcher = { watch_gone, watch_drained, watch_input };

    str_set(&rig.method, method);
    rig.call = call;
    call->watcher = &watcher;
}

static enum role service_role(void *self, int fd)
{
    return ROLE_CONTROLLER;
}

static const struct service service = { service_call, service_role };

static void nothing(void *unused)
{
}

static void turn(void)
{
    char chunk[65536];

    loop_after(rig.loop, 1, nothing, NULL);
    loop_turn(rig.loop);
    for (ssize_t count; rig.fd >= 0 && (count = read(rig.fd, chunk, sizeof chunk)) > 0;)
        g_string_append_len(rig.heard, chunk, count);
}

#define AWAIT(condition)                                                                           \
    do {                                                                                           \
        for (int turns = 0; turns < 30000 && !(condition); turns++)                                \
            turn();                                                                                \
        CU_ASSERT_FATAL((condition) != 0);                                                         \
    } while (0)

static void rig_open(void)
{
    struct error err = { 0 };

    signal(SIGPIPE, SIG_IGN);
    rig = (struct rig){ loop_new(), .heard = g_string_new(NULL), .input = g_string_new(NULL) };
    rig.front = http_front_new(rig.loop, wire_listen(".", "api.sock", 0600, &err), &service);
    rig.fd = wire_socket(".", "api.sock", false);
}

static void rig_close(void)
{
    http_front_free(rig.front);
    loop_free(rig.loop);
    fd_close(&rig.fd);
    g_string_free(rig.heard, true);
    g_string_free(rig.input, true);
    g_free(rig.method);
}

static void send_text(const char *text)
{
    for (size_t left = strlen(text); left; turn()) {
        ssize_t count = write(rig.fd, text, left);

        CU_ASSERT_FATAL(count >= 0 || errno == EAGAIN);
        text += MAX(count, 0);
        left -= MAX(count, 0);
    }
}

/* Returns once it has become a call, or has been answered. */
static void ask(const char *line, const char *headers, const char *body)
{
    g_autofree char *text = g_strdup_printf("%s HTTP/1.1\r\n%sContent-Length: %zu\r\n\r\n%s", line,
                                            headers, strlen(body), body);

    g_string_truncate(rig.heard, 0);
    send_text(text);
    AWAIT(rig.call || g_str_has_suffix(rig.heard->str, "}\n"));
}

static void answer(const char *ending)
{
    call_reply(g_steal_pointer(&rig.call), NULL);
    AWAIT(g_str_has_suffix(rig.heard->str, ending));
}

static void test_path_query_and_body_become_params_on_one_connection(void)
{
    static const char *const cases[][4] = {
        { "GET /v1/sandboxes/a%2Fb", "", "get", "{\"id\":\"a/b\"}" },
        { "DELETE /v1/sandboxes/a?blocking=false", "", "delete",
          "{\"ids\":[\"a\"],\"blocking\":false}" },
        { "GET /v1/sandboxes/7/file?path=true+%26", "", "read",
          "{\"id\":\"7\",\"path\":\"true &\"}" },
        { "POST /v1/sandboxes/a/processes/p/resize?rows=3", "{\"columns\": 4}\n", "resize",
          "{\"id\":\"a\",\"process\":\"p\",\"rows\":3,\"columns\":4}" },
    };

    rig_open();
    for (size_t i = 0; i < G_N_ELEMENTS(cases); i++) {
        ask(cases[i][0], "", cases[i][1]);
        ASSERT_TEXT(rig.method, cases[i][2]);
        ASSERT_TEXT(json_text(rig.call->params), cases[i][3]);
        ASSERT_INT(rig.call->role, ROLE_CONTROLLER);
        answer(str_equal(rig.method, "read") ? "0\r\n\r\n" : "{}\n");
        ASSERT_CONTAINS(rig.heard->str, "HTTP/1.1 200");
    }
    rig_close();
}

static void test_a_bad_request_makes_no_call(void)
{
    g_autofree char *huge = g_strnfill(MIB(16) + 1, ' ');
    const char *const cases[][4] = {
        { "GET /v1/sandboxes/", "", " 404 ", "no route /v1/sandboxes/" },
        { "GET /v1/sandboxes/a%00b", "", " 404 ", "no route" },
        { "PUT /v1/sandboxes/a", "", " 501 ", "takes GET, DELETE, and not PUT" },
        { "POST /v1/run", "a=b", " 400 ", "the body: not JSON" },
        { "POST /v1/run", "{} {}", " 400 ", "the body: not JSON" },
        { "POST /v1/run", "[]", " 400 ", "must be a JSON object" },
        { "POST /v1/run", huge, " 400 ", "16 MiB" },
        { "DELETE /v1/sandboxes/a", "{\"ids\":[\"b\"]}", " 400 ", "ids is given twice" },
        { "GET /v1/sandboxes?clones", "", " 400 ", "the query" },
        { "GET /v1/sandboxes?template=a%00b", "", " 400 ", "the query" },
    };

    rig_open();
    for (size_t i = 0; i < G_N_ELEMENTS(cases); i++) {
        ask(cases[i][0], "", cases[i][1]);
        CU_ASSERT_PTR_NULL_FATAL(rig.call);
        ASSERT_CONTAINS(rig.heard->str, cases[i][2]);
        ASSERT_CONTAINS(rig.heard->str, cases[i][3]);
    }
    send_text("PUT /v1/sandboxes/a/file HTTP/1.1\r\nContent-Length: 268435457\r\n\r\n");
    AWAIT(strstr(rig.heard->str, " 413 "));
    CU_ASSERT_PTR_NULL(rig.method);
    rig_close();
}

static void test_a_refusal_has_grpcs_code(void)
{
    static const int codes[] = { 200, 400, 504, 404, 409, 403, 429, 400, 409, 501, 500, 503, 401 };

    rig_open();
    for (enum status status = STATUS_OK + 1; status < G_N_ELEMENTS(codes); status++) {
        g_autofree char *body = g_strdup_printf(
            "{\"error\":{\"status\":\"%s\",\"message\":\"\xef\xbf\xbd\",\"metadata\":{}}}\n",
            status_name(status));

        ask("POST /v1/run", LINES, "");
        call_refuse(g_steal_pointer(&rig.call), status, NULL, "\xff");
        AWAIT(g_str_has_suffix(rig.heard->str, body));
        ASSERT_INT(g_ascii_strtoll(rig.heard->str + strlen("HTTP/1.1"), NULL, 10), codes[status]);
    }
    rig_close();
}

static void test_lines_keep_characters_whole_and_lose_no_byte(void)
{
    rig_open();
    ask("POST /v1/run", LINES, "");
    call_write(rig.call, 1, "a\xe2\x82", 3);
    call_write(rig.call, 2, "\xff", 1);
    call_write(rig.call, 1, "\xac\xe2", 2);
    answer("{}\n\r\n0\r\n\r\n");
    ASSERT_CONTAINS(rig.heard->str, "{\"stdout\":\"a\"}\n");
    ASSERT_CONTAINS(rig.heard->str, "{\"stderr\":\"\xef\xbf\xbd\",\"stderr_base64\":\"/w==\"}\n");
    ASSERT_CONTAINS(rig.heard->str, "{\"stdout\":\"\xe2\x82\xac\"}\n");
    ASSERT_CONTAINS(rig.heard->str, "\"stdout_base64\":\"4g==\"}\n");
    rig_close();
}

static void test_a_download_waits_for_its_reader_and_a_failure_cuts_it_off(void)
{
    g_autofree char *block = g_strnfill(MIB(1), 'x');
    char byte;

    rig_open();
    ask("GET /v1/sandboxes/a/file", "", "");
    call_write(rig.call, 1, block, MIB(1));
    CU_ASSERT(call_congested(rig.call));
    AWAIT(rig.drained);
    CU_ASSERT_FALSE(call_congested(rig.call));
    call_refuse(g_steal_pointer(&rig.call), STATUS_ABORTED, NULL, "no");
    AWAIT(recv(rig.fd, &byte, 1, MSG_PEEK) == 0);
    CU_ASSERT(g_str_has_suffix(rig.heard->str, "x\r\n"));
    rig_close();
}

static void test_an_upload_comes_no_faster_than_it_is_used(void)
{
    g_autofree char *body = g_strnfill(MIB(1) + 10, 'x');

    rig_open();
    ask("PUT /v1/sandboxes/a/file", "", body);
    ASSERT_INT(rig.input->len, MIB(1));
    rig.call->ops->consumed(rig.call, 4);
    ASSERT_INT(rig.input->len, MIB(1) + 4);
    CU_ASSERT_FALSE(rig.input_ended);
    rig.call->ops->consumed(rig.call, 100);
    ASSERT_TEXT(rig.input->str, body);
    CU_ASSERT(rig.input_ended);
    answer("{}\n");
    rig_close();
}

static void test_a_method_hears_that_its_caller_has_gone(void)
{
    enum {
        QUIET,
        WRITING,
        CLOSING
    };

    for (int how = QUIET; how <= CLOSING; how++) {
        rig_open();
        ask("POST /v1/run", LINES, "");
        if (how == CLOSING)
            g_clear_pointer(&rig.front, http_front_free);
        fd_close(&rig.fd);
        if (how == WRITING)
            call_write(rig.call, 1, "a", 1);
        AWAIT(rig.gone);
        rig_close();
    }
}

static void test_a_request_that_is_sent_early_waits_its_turn(void)
{
    rig_open();
    ask("POST /v1/run", LINES, "");
    call_write(rig.call, 1, "a", 1);
    send_text("GET /v1/outbox HTTP/1.1\r\n\r\n");
    AWAIT(strstr(rig.heard->str, "stdout"));
    CU_ASSERT_FALSE_FATAL(rig.gone);
    call_reply(g_steal_pointer(&rig.call), NULL);
    AWAIT(rig.call);
    ASSERT_TEXT(rig.method, "outbox");
    answer("\r\n\r\n{}\n");
    rig_close();
}

static bool wire_dispatch(void *unused, struct rpc_request *request, const char *method,
                          json_object *params, struct error *err)
{
    wire_front_call(&service, request, method, params);
    return true;
}

static void test_a_forwarded_connection_is_a_controllers_and_a_refusal_is_a_result(void)
{
    for (int forwarded = 0; forwarded < 2; forwarded++) {
        struct error err = { 0 };
        struct rpc_server *server;
        struct rpc_client *client;
        struct future *answered;

        rig_open();
        server = rpc_server_new(rig.loop, ".", geteuid(), wire_dispatch, NULL, &err);
        client =
            rpc_client_new(rig.loop, (forwarded ? rpc_connect_forwarded : rpc_connect)(".", &err));
        answered = rpc_client_call(client, &(struct agent_call){ "get" });
        AWAIT(rig.call);
        ASSERT_INT(rig.call->role, forwarded ? ROLE_CONTROLLER : ROLE_OPERATOR);
        call_refuse(g_steal_pointer(&rig.call), STATUS_NOT_FOUND, NULL, "no");
        CU_ASSERT(future_wait(answered, &err));
        CU_ASSERT_FALSE(answer_check(future_value(answered), &err));
        ASSERT_INT(err.kind, ERR_GONE);
        future_free(answered);
        rpc_client_free(client);
        rpc_server_free(server);
        rig_close();
    }
}

static enum role grant(const char *table, uid_t uid, gid_t group, gid_t other_group)
{
    g_autoptr(GArray) groups = g_array_new(false, false, sizeof(gid_t));
    struct error err = { 0 };

    g_array_append_vals(groups, (gid_t[]){ group, other_group }, 2);
    CU_ASSERT(file_write("roles", table, -1, 0600, &err));
    return roles_grant("roles", 1000, &(struct peer){ uid, groups });
}

static void test_the_table_of_roles(void)
{
    static const char table[] =
        "[users]\n1000=observer\n5=observer\n6=lifecycle\nno such=operator\n"
        "[groups]\n7=controller\n8=observer\nroot=template_manager\n";

    ASSERT_INT(grant(table, 0, 9, 9), ROLE_OPERATOR);
    ASSERT_INT(grant(table, 1000, 9, 9), ROLE_OPERATOR);
    ASSERT_INT(grant(table, 5, 7, 7), ROLE_OBSERVER);
    ASSERT_INT(grant(table, 6, 7, 7), ROLE_STRANGER);
    ASSERT_INT(grant(table, 4, 8, 7), ROLE_CONTROLLER);
    ASSERT_INT(grant(table, 4, 9, 0), ROLE_TEMPLATE_MANAGER);
    ASSERT_INT(grant(table, 7, 5, 9), ROLE_STRANGER);
    ASSERT_INT(grant("[users]\n5=operator\ngarbled\n", 5, 9, 9), ROLE_STRANGER);
    ASSERT_INT(roles_grant_socket("roles", 1000, -1), ROLE_NONE);
}

/* The suites start in the repository, which each test then leaves. */
static char repository[PATH_MAX];

__attribute__((constructor)) static void repository_note(void)
{
    g_assert(getcwd(repository, sizeof repository));
}

static void test_openapi_has_exactly_the_routes(void)
{
    g_autofree char *file = g_build_filename(repository, "docs/openapi.yaml", NULL);
    g_autoptr(GHashTable) described = g_hash_table_new_full(g_str_hash, g_str_equal, g_free, NULL);
    g_autofree char *text = NULL;
    g_auto(GStrv) lines = NULL;
    char path[100] = "", verb[10] = "", method[30];

    CU_ASSERT_FATAL(g_file_get_contents(file, &text, NULL, NULL));
    lines = g_strsplit(text, "\n", -1);
    for (char **line = lines; *line; line++) {
        if (strspn(*line, " ") == 2)
            sscanf(*line, " %99[^:]", path);
        else if (strspn(*line, " ") == 4)
            sscanf(*line, " %9[^:]", verb);
        else if (sscanf(*line, " x-call: %29s", method) == 1)
            g_hash_table_add(described, g_strjoin(" ", verb, path, method, NULL));
    }
    for (const struct route *route = routes; route->verb; route++) {
        g_autofree char *lower = g_ascii_strdown(route->verb, -1);
        g_autoptr(GString) wanted = g_string_new(NULL);

        g_string_printf(wanted, "%s %s %s", lower, route->path, route->method);
        g_string_replace(wanted, "{ids}", "{id}", 0);
        ASSERT_TEXT(g_hash_table_remove(described, wanted->str) ? wanted->str : NULL, wanted->str);
    }
    ASSERT_INT(g_hash_table_size(described), 0);
}

const struct test tests[] = {
    { TEST(test_path_query_and_body_become_params_on_one_connection) },
    { TEST(test_a_bad_request_makes_no_call) },
    { TEST(test_a_refusal_has_grpcs_code) },
    { TEST(test_lines_keep_characters_whole_and_lose_no_byte) },
    { TEST(test_a_download_waits_for_its_reader_and_a_failure_cuts_it_off) },
    { TEST(test_an_upload_comes_no_faster_than_it_is_used) },
    { TEST(test_a_method_hears_that_its_caller_has_gone) },
    { TEST(test_a_request_that_is_sent_early_waits_its_turn) },
    { TEST(test_a_forwarded_connection_is_a_controllers_and_a_refusal_is_a_result) },
    { TEST(test_the_table_of_roles) },
    { TEST(test_openapi_has_exactly_the_routes) },
    { 0 },
};
