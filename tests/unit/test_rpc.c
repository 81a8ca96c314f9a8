#include <fcntl.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/file.h"
#include "tests/support/unit.h"
#include "transports/control/rpc.h"
#include "transports/control/rpc_server.h"
#include "transports/control/rpc_wire.h"

#define BOUND_MS SECONDS(30)

/* A service of two calls: `echo` answers with its params, and `hold` leaves it to the test. */
static struct {
    struct loop *loop;
    struct rpc_server *server;
    struct rpc_client *client;
    struct rpc_request *held;
    int64_t calls, gone, drained, input_bytes, input_ended, output_bytes;
    int input_before;
} rig;

static void held_gone(void *arg)
{
    rig.gone++;
}

static void held_drained(void *arg)
{
    rig.drained++;
}

static void held_input(void *arg, const void *data, size_t length)
{
    rig.input_bytes += (int64_t)length;
    rig.input_ended += !length;
}

static bool dispatch(void *service, struct rpc_request *request, const char *method,
                     json_object *params, struct error *err)
{
    rig.calls++;
    if (str_equal(method, "echo")) {
        rpc_request_reply(request, json_object_get(params));
        return true;
    }
    if (!str_equal(method, "hold"))
        return error_set(err, ERR_QUOTA, "no %s here", method);
    rig.held = request;
    rpc_request_watch(request, &(struct rpc_watcher){ held_gone, held_drained, held_input }, NULL);
    return true;
}

static void rig_listen(const char *directory, uid_t owner)
{
    struct error err = { 0 };

    memset(&rig, 0, sizeof rig);
    rig.input_before = dup(STDIN_FILENO);
    rig.loop = loop_new();
    rig.server = rpc_server_new(rig.loop, directory, owner, dispatch, NULL, &err);
    ASSERT_TEXT(err.text, "");
}

static int rig_connect(const char *directory)
{
    struct error err = { 0 };
    int fd = rpc_connect(directory, &err);

    ASSERT_TEXT(err.text, "");
    return fd;
}

static void rig_open(void)
{
    rig_listen(".", geteuid());
    rig.client = rpc_client_new(rig.loop, rig_connect("."));
}

/* A client whose agent is the test, at the end that is returned. */
static int rig_open_bare(void)
{
    int ends[2];

    rig_listen(".", geteuid());
    ASSERT_INT(socketpair(AF_UNIX, SOCK_STREAM, 0, ends), 0);
    rig.client = rpc_client_new(rig.loop, ends[0]);
    return ends[1];
}

static void rig_close(void)
{
    rpc_client_free(rig.client);
    rpc_server_free(rig.server);
    loop_free(rig.loop);
    dup2(rig.input_before, STDIN_FILENO);
    close(rig.input_before);
}

static void flag_raise(void *flag)
{
    *(bool *)flag = true;
}

static void turn_until(const int64_t *counter, int64_t value)
{
    bool late = false;
    struct timer *bound = loop_after(rig.loop, BOUND_MS, flag_raise, &late);

    while (*counter < value && !late)
        loop_turn(rig.loop);
    if (!late)
        timer_cancel(&bound);
    ASSERT_INT(*counter, value);
}

static void turn_once(void)
{
    bool turned = false;

    loop_after(rig.loop, 0, flag_raise, &turned);
    loop_turn(rig.loop);
}

static void output_count(void *arg, int stream, const void *data, size_t length)
{
    rig.output_bytes += (int64_t)length;
    if (arg)
        g_string_append_printf(arg, "%d:%.*s ", stream, (int)length, (const char *)data);
}

#define CALL(...)                                                                                  \
    rpc_client_call(rig.client,                                                                    \
                    &(struct agent_call){ .timeout_ms = BOUND_MS, .method = __VA_ARGS__ })

static void assert_result(struct future *taken, const char *expected)
{
    AUTO(future) future = taken;
    struct error err = { 0 };

    ASSERT_TEXT(future_wait(future, &err) ? json_text(future_value(future)) : err.text, expected);
}

static void assert_failure(struct future *taken, enum error_kind kind, const char *part)
{
    AUTO(future) future = taken;
    struct error err = { 0 };

    future_wait(future, &err);
    ASSERT_INT(err.kind, kind);
    ASSERT_CONTAINS(err.text, part);
}

static void put(int fd, const void *data, size_t length)
{
    ASSERT_INT(write(fd, data, length), (int64_t)length);
}

static void put_frame(int fd, uint32_t type, uint32_t id, const char *text)
{
    put(fd, (uint32_t[]){ g_htonl(strlen(text)), g_htonl(id), g_htonl(type) }, 12);
    put(fd, text, strlen(text));
}

static void input_from(int fd)
{
    dup2(fd, STDIN_FILENO);
    close(fd);
}

static void test_calls_overtake_each_other_and_errors_keep_their_kind(void)
{
    g_autoptr(json_object) params = json_tokener_parse("{\"text\":\"a\\n\\u0001\\\"\xff\"}");
    g_autoptr(GString) output = g_string_new(NULL);
    struct future *slow;

    rig_open();
    slow = CALL("hold", .on_output = output_count, .arg = output);
    assert_result(CALL("echo", .params = params), json_text(params));
    assert_failure(CALL("other"), ERR_QUOTA, "no other here");
    CU_ASSERT(!future_settled(slow));
    rpc_request_write(rig.held, 1, "out", 3);
    rpc_request_write(rig.held, 2, "err", 3);
    rpc_request_reply(rig.held, NULL);
    assert_result(slow, "{}");
    ASSERT_TEXT(output->str, "1:out 2:err ");
    rig_close();
}

static void test_a_call_that_runs_out_of_time_is_cancelled_alone(void)
{
    rig_open();
    assert_failure(rpc_client_call(rig.client, &(struct agent_call){ "hold", .timeout_ms = 5 }),
                   ERR_TRANSIENT, "did not answer within 5ms");
    assert_result(CALL("echo"), "{}");
    ASSERT_INT(rig.gone, 1);
    rig_close();
}

static void test_either_side_learns_that_the_other_left(void)
{
    struct future *pending;

    rig_open();
    pending = CALL("hold");
    turn_until(&rig.calls, 1);
    g_clear_pointer(&rig.client, rpc_client_free);
    assert_failure(pending, ERR_CANCELLED, "closed");
    turn_until(&rig.gone, 1);

    rig.client = rpc_client_new(rig.loop, rig_connect("."));
    pending = CALL("hold");
    turn_until(&rig.calls, 2);
    CU_ASSERT(rpc_client_alive(rig.client));
    g_clear_pointer(&rig.server, rpc_server_free);
    assert_failure(pending, ERR_TRANSIENT, "ended");
    CU_ASSERT(!rpc_client_alive(rig.client));
    assert_failure(CALL("echo"), ERR_TRANSIENT, "ended");
    rig_close();
}

static void test_a_closing_loop_cancels(void)
{
    struct future *pending;

    rig_open();
    pending = CALL("hold");
    loop_close(rig.loop);
    assert_failure(pending, ERR_CANCELLED, "closing");
    rig_close();
}

static void test_what_a_login_prints_before_the_greeting_is_passed_over(void)
{
    int agent = rig_open_bare();
    struct future *future = CALL("echo");
    char sent[64] = "";

    CU_ASSERT(recv(agent, sent, sizeof sent - 1, MSG_DONTWAIT) > 12);
    ASSERT_TEXT(sent + 12, "{\"method\":\"echo\"}");
    for (const char *byte = "Welcome!\n\x01gpuprov-" WIRE_GREETING; *byte; byte++) {
        put(agent, byte, 1);
        turn_once();
    }
    put_frame(agent, FRAME_RESULT, 1, "{\"a\":1}");
    assert_result(future, "{\"a\":1}");
    close(agent);
    rig_close();
}

static void test_a_login_that_never_reaches_the_agent_is_quoted(void)
{
    int agent = rig_open_bare();

    put(agent, "Please log in as ubuntu.\n", 25);
    close(agent);
    assert_failure(CALL("echo"), ERR_TRANSIENT, "printed: Please log in as ubuntu.");
    rig_close();
}

static void test_a_garbled_stream_ends(void)
{
    int agent = rig_open_bare();

    put(agent, WIRE_GREETING "a late line of text\n", strlen(WIRE_GREETING) + 20);
    assert_failure(CALL("echo"), ERR_TRANSIENT, "garbled");
    close(agent);
    rig_close();
}

static void test_a_call_past_the_limit_is_not_sent(void)
{
    g_autoptr(json_object) params = json_object_new_object();
    g_autofree char *text = g_strnfill(WIRE_PAYLOAD_MAX, 'x');

    rig_open();
    json_set_string(params, "text", text);
    assert_failure(CALL("echo", .params = params), ERR_INVALID, "limit of 16 MiB");
    json_set_string(params, "text", text + 100);
    assert_result(CALL("echo", .params = params), json_text(params));
    ASSERT_INT(rig.calls, 1);
    rig_close();
}

static void test_a_caller_that_breaks_the_rules_is_told_and_dropped(void)
{
    int fd;

    rig_listen(".", geteuid());
    fd = rig_connect(".");
    put_frame(fd, FRAME_CALL, 7, "not json");
    put_frame(fd, FRAME_CALL, 8, "{\"method\":\"hold\"}");
    put_frame(fd, FRAME_INPUT, 8, "never announced");
    rig.client = rpc_client_new(rig.loop, fd);
    assert_failure(CALL("echo"), ERR_INVALID, "more input than it may");
    ASSERT_INT(rig.calls, 1);
    ASSERT_INT(rig.gone, 1);
    ASSERT_INT(rig.input_bytes, 0);
    rig_close();
}

static void test_output_waits_for_its_reader(void)
{
    static const char chunk[10000];
    struct future *future;
    int64_t written = 0;

    rig_open();
    future = CALL("hold", .on_output = output_count);
    turn_until(&rig.calls, 1);
    for (; !rpc_request_congested(rig.held) && written < MIB(8); written += sizeof chunk)
        rpc_request_write(rig.held, 1, chunk, sizeof chunk);
    CU_ASSERT(written < MIB(8));
    turn_until(&rig.drained, 1);
    CU_ASSERT(!rpc_request_congested(rig.held));
    rpc_request_reply(rig.held, NULL);
    assert_result(future, "{}");
    ASSERT_INT(rig.output_bytes, written);
    rig_close();
}

static void test_input_waits_for_its_reader_and_holds_up_no_other_call(void)
{
    int file = open("input", O_RDWR | O_CREAT, 0600);

    rig_open();
    ASSERT_INT(ftruncate(file, WIRE_INPUT_WINDOW + 1000), 0);
    input_from(file);
    future_free(CALL("hold", .forward_input = true));
    assert_result(CALL("echo"), "{}");
    ASSERT_INT(rig.input_bytes, WIRE_INPUT_WINDOW);
    ASSERT_INT(lseek(STDIN_FILENO, 0, SEEK_CUR), WIRE_INPUT_WINDOW);
    rpc_request_consumed(rig.held, 5000);
    turn_until(&rig.input_ended, 1);
    ASSERT_INT(rig.input_bytes, WIRE_INPUT_WINDOW + 1000);
    rig_close();
}

static void test_input_may_be_a_pipe_a_terminal_or_nothing(void)
{
    int terminal = posix_openpt(O_RDWR | O_NOCTTY), ends[2];

    rig_open();
    ASSERT_INT(pipe(ends), 0);
    input_from(ends[0]);
    future_free(CALL("hold", .forward_input = true));
    put(ends[1], "abc", 3);
    turn_until(&rig.input_bytes, 3);
    ASSERT_INT(fcntl(STDIN_FILENO, F_GETFL) & O_NONBLOCK, 0);
    close(ends[1]);
    turn_until(&rig.input_ended, 1);

    ASSERT_INT(unlockpt(terminal), 0);
    input_from(open(ptsname(terminal), O_RDWR | O_NOCTTY));
    future_free(CALL("hold", .forward_input = true));
    put(terminal, "line\n\x04", 6);
    turn_until(&rig.input_ended, 2);
    ASSERT_INT(rig.input_bytes, 8);

    input_from(open("/dev/null", O_RDONLY));
    future_free(CALL("hold", .forward_input = true));
    turn_until(&rig.input_ended, 3);
    close(terminal);
    rig_close();
}

static void test_a_long_directory_is_reached_and_a_dead_one_is_gone(void)
{
    g_autofree char *directory = g_strnfill(200, 'd');
    struct error err = { 0 };

    ASSERT_INT(rpc_connect(directory, &err), -1);
    ASSERT_INT(err.kind, ERR_GONE);
    CU_ASSERT(file_make_directory(directory, &err));
    rig_listen(directory, geteuid());
    rig.client = rpc_client_new(rig.loop, rig_connect(directory));
    assert_result(CALL("echo"), "{}");
    rig_close();
    err = (struct error){ 0 };
    ASSERT_INT(rpc_connect(directory, &err), -1);
    ASSERT_INT(err.kind, ERR_GONE);
    ASSERT_CONTAINS(err.text, "no agent is running in ddd");
}

static void test_another_user_is_refused_whatever_the_modes(void)
{
    uid_t self = geteuid();
    struct stat status;

    rig_listen(".", self + 1);
    CU_ASSERT(stat(WIRE_SOCKET_NAME, &status) == 0 && (status.st_mode & 0777) == 0600);
    CU_ASSERT(chmod(".", 0755) == 0 && chmod(WIRE_SOCKET_NAME, 0666) == 0);
    ASSERT_INT(seteuid(self ? self : 54321), 0);
    rig.client = rpc_client_new(rig.loop, rig_connect("."));
    ASSERT_INT(seteuid(self), 0);
    assert_failure(CALL("echo"), ERR_CREDENTIALS, "belongs to another user");
    ASSERT_INT(rig.calls, 0);
    rig_close();
}

/* Returns how much it could write before the way was full. */
static int64_t stream_fill(int fd)
{
    static const char chunk[65536];
    int64_t total = 0;

    for (int stalls = 0; stalls < 200 && total < MIB(64); stalls++) {
        ssize_t count = write(fd, chunk, sizeof chunk);

        total += MAX(count, 0);
        stalls = count > 0 ? 0 : stalls;
        turn_once();
    }
    return total;
}

/* Returns how much came before the end. */
static int64_t stream_drain(int fd)
{
    int64_t total = 0, deadline_ms = loop_now_ms(rig.loop) + BOUND_MS;
    char chunk[65536];

    for (ssize_t count; (count = read(fd, chunk, sizeof chunk)) != 0; turn_once()) {
        CU_ASSERT_FATAL(loop_now_ms(rig.loop) < deadline_ms);
        total += MAX(count, 0);
    }
    return total;
}

static void test_a_socket_is_carried_both_ways_and_holds_up_no_other_call(void)
{
    int near[2], far[2];
    struct future *call;
    int64_t out, back;

    rig_open();
    ASSERT_INT(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, near), 0);
    ASSERT_INT(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, far), 0);
    call = CALL("hold", .socket = near[1]);
    close(near[1]);
    turn_until(&rig.calls, 1);
    rpc_request_splice(rig.held, far[1], true);
    out = stream_fill(near[0]);
    back = stream_fill(far[0]);
    CU_ASSERT(out >= MIB(4) && out < MIB(16) && back >= MIB(4) && back < MIB(16));
    assert_result(CALL("echo"), "{}");
    shutdown(near[0], SHUT_WR);
    shutdown(far[0], SHUT_WR);
    ASSERT_INT(stream_drain(far[0]), out);
    CU_ASSERT(!future_settled(call));
    ASSERT_INT(stream_drain(near[0]), back);
    assert_result(call, "{}");
    close(near[0]);
    close(far[0]);
    rig_close();
}

const struct test tests[] = {
    { TEST(test_calls_overtake_each_other_and_errors_keep_their_kind) },
    { TEST(test_a_call_that_runs_out_of_time_is_cancelled_alone) },
    { TEST(test_either_side_learns_that_the_other_left) },
    { TEST(test_a_closing_loop_cancels) },
    { TEST(test_what_a_login_prints_before_the_greeting_is_passed_over) },
    { TEST(test_a_login_that_never_reaches_the_agent_is_quoted) },
    { TEST(test_a_garbled_stream_ends) },
    { TEST(test_a_call_past_the_limit_is_not_sent) },
    { TEST(test_a_caller_that_breaks_the_rules_is_told_and_dropped) },
    { TEST(test_output_waits_for_its_reader) },
    { TEST(test_input_waits_for_its_reader_and_holds_up_no_other_call) },
    { TEST(test_a_socket_is_carried_both_ways_and_holds_up_no_other_call) },
    { TEST(test_input_may_be_a_pipe_a_terminal_or_nothing) },
    { TEST(test_a_long_directory_is_reached_and_a_dead_one_is_gone) },
    { TEST(test_another_user_is_refused_whatever_the_modes) },
    { 0 },
};
