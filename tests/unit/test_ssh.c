/*
 * Commands over connections to a real sshd. test_ssh_login.c has keys and trust.
 */
#include "tests/support/sshd.h"
#include "tests/support/unit.h"

#include <netinet/in.h>
#include <signal.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include "transports/control/ssh.h"

static time_t skipped_s;

/* The loop's clock and libssh2's, so that a test can pass over their long waits. */
int clock_gettime(clockid_t clock_id, struct timespec *tp)
{
    int result = (int)syscall(SYS_clock_gettime, clock_id, tp);

    tp->tv_sec += clock_id == CLOCK_BOOTTIME ? skipped_s : 0;
    return result;
}

time_t time(time_t *timer)
{
    time_t now = g_get_real_time() / G_USEC_PER_SEC + skipped_s;

    if (timer)
        *timer = now;
    return now;
}

static void count_turn(void *turns)
{
    ++*(int *)turns;
}

static void skip(time_t seconds)
{
    skipped_s += seconds;
    for (int turns = 0; turns < 5;) {
        loop_after(sshd.world->loop, 0, count_turn, &turns);
        loop_turn(sshd.world->loop);
    }
}

static struct future *start_on(const struct ssh_target *target, const char *command)
{
    return sshd.world->ops->shell(sshd.world, target, command, NULL, MINUTES(10));
}

static struct future *start(const char *command)
{
    return start_on(&sshd.target, command);
}

/* Takes the future. */
static void expect(struct future *future, int status, const char *out, const char *err)
{
    const struct shell_result *result = sshd_value(future);

    ASSERT_INT(result->status, status);
    ASSERT_TEXT(result->out->str, out);
    ASSERT_TEXT(result->err->str, err);
    future_free(future);
}

static struct future *start_and_hold(void)
{
    struct future *future =
        start("touch held; while test -e ~ && test ! -e go; do sleep 0.02; done");

    sshd_await("rm $SSHD/home/held 2>/dev/null");
    return future;
}

static GBytes *random_bytes(size_t length)
{
    guint32 *words = g_malloc(length);

    for (size_t i = 0; i < length / sizeof *words; i++)
        words[i] = (guint32)(i * 2654435761U);
    return g_bytes_new_take(words, length);
}

static void test_commands_share_a_connection(void)
{
    g_autofree char *home = NULL;

    sshd_begin(1, "");
    home = g_strconcat(sshd_get("home"), "\n", NULL);
    expect(start("echo out; echo err >&2; exit 7"), 7, "out\n", "err\n");
    expect(start("pwd"), 0, home, "");
    expect(start("cat"), 0, "", "");
    expect(start(""), 0, "", "");
    expect(start("kill -TERM $$"), 128 + SIGTERM, "", "");
    ASSERT_INT(sshd_count_log("Accepted publickey"), 1);
    sshd_end();
}

static void test_any_login_shell_leaves_the_command_alone(void)
{
    static const char *const configs[] = {
        "",
        "ForceCommand exec tcsh -c \"$SSH_ORIGINAL_COMMAND\"",
        "ForceCommand printf 'Welcome'; echo oops >&2; cd /; eval \"$SSH_ORIGINAL_COMMAND\"",
    };

    for (size_t i = 0; i < G_N_ELEMENTS(configs); i++) {
        sshd_begin(1, configs[i]);
        sshd_sh("echo 'echo from cshrc' >$SSHD/home/.cshrc");
        expect(start("cat .cshrc - <<'E'\n !! $x \\n \\c \\0101 \"%s\" `x` \xc3\xa9 \3777\t\nE"), 0,
               "echo from cshrc\n !! $x \\n \\c \\0101 \"%s\" `x` \xc3\xa9 \3777\t\n", "");
        expect(start("grep -c 'secre[t]' /proc/$$/cmdline # secret"), 1, "0\n", "");
        sshd_end();
    }
}

static void test_a_login_that_runs_nothing_says_why(void)
{
    g_autoptr(GBytes) input = g_bytes_new_static("touch ran\n", strlen("touch ran\n"));

    sshd_begin(1, "ForceCommand echo 'Please log in as ubuntu.'; exit 142");
    ASSERT_FAILS(start("true"), ERR_CREDENTIALS, "status 142 and ran no command: Please log in as");
    sshd_call("restart", "\"ForceCommand read line; eval \\\"$SSH_ORIGINAL_COMMAND\\\"\"");
    ASSERT_FAILS(sshd.world->ops->shell(sshd.world, &sshd.target, "cat", input, MINUTES(1)),
                 ERR_CREDENTIALS, "ran no command");
    sshd_sh("test ! -e $SSHD/home/ran");
    sshd_end();
}

static void expect_echo(const struct ssh_target *target, size_t length)
{
    g_autoptr(GBytes) input = random_bytes(length);
    AUTO(future) future =
        sshd.world->ops->shell(sshd.world, target, "tee copy; cat copy >&2", input, MINUTES(2));
    const struct shell_result *result = sshd_value(future);
    g_autoptr(GBytes) out = g_bytes_new_static(result->out->str, result->out->len);
    g_autoptr(GBytes) err = g_bytes_new_static(result->err->str, result->err->len);

    CU_ASSERT(g_bytes_equal(out, input));
    CU_ASSERT(g_bytes_equal(err, input));
}

static void test_large_input_and_output(void)
{
    g_autoptr(GBytes) unread = random_bytes(MIB(8));

    sshd_begin(1, "");
    expect_echo(&sshd.target, MIB(6));
    expect(sshd.world->ops->shell(sshd.world, &sshd.target, "exit 3", unread, MINUTES(1)), 3, "",
           "");
    sshd_end();
}

/* In a child that skips the leak check: each exchange makes libssh2 1.10 leak a copy of a key. */
static void test_a_command_outlasts_new_session_keys(void)
{
    unsigned failures = CU_get_number_of_failures();
    pid_t child = fork();
    int status = -1;

    if (child == 0) {
        sshd_begin(1, "RekeyLimit 1M\nLogLevel DEBUG1");
        expect_echo(&sshd.target, MIB(4));
        CU_ASSERT(sshd_count_log("SSH2_MSG_NEWKEYS received") > 2);
        sshd_end();
        _exit(CU_get_number_of_failures() != failures);
    }
    waitpid(child, &status, 0);
    ASSERT_INT(status, 0);
}

static void test_output_has_a_limit(void)
{
    sshd_begin(1, "");
    ASSERT_FAILS(start("cat /dev/zero"), ERR_FAILED, "more than the limit of 64 MiB");
    expect(start("echo still"), 0, "still\n", "");
    sshd_end();
}

static void test_commands_queue_for_the_servers_sessions(void)
{
    static const char *const configs[] = { "", "MaxSessions 2", "MaxSessions 1" };

    for (size_t i = 0; i < G_N_ELEMENTS(configs); i++) {
        struct future *futures[25];

        sshd_begin(1, configs[i]);
        for (size_t n = 0; n < G_N_ELEMENTS(futures); n++)
            futures[n] = start("echo >>runs; echo done");
        for (size_t n = 0; n < G_N_ELEMENTS(futures); n++)
            expect(futures[n], 0, "done\n", "");
        ASSERT_TEXT(sshd_sh("wc -l <$SSHD/home/runs"), "25");
        sshd_end();
    }
}

static void test_a_long_command_does_not_shut_others_out(void)
{
    struct future *held, *next;

    sshd_begin(1, "MaxSessions 1");
    held = start_and_hold();
    next = start("touch go");
    skip(0);
    skip(1);
    expect(next, 0, "", "");
    expect(held, 0, "", "");
    ASSERT_INT(sshd_count_log("Accepted publickey"), 2);
    sshd_call("restart", "\"MaxSessions 0\"");
    ASSERT_FAILS(start("true"), ERR_UNREACHABLE, "MaxSessions");
    sshd_end();
}

static int connect_to(int port)
{
    struct sockaddr_in address = { AF_INET, htons(port), { htonl(INADDR_LOOPBACK) } };
    int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);

    ASSERT_INT(connect(fd, (struct sockaddr *)&address, sizeof address), 0);
    return fd;
}

/* It accepts nobody. With a backlog of 0, it does not even answer after the first. */
static int listen_silently(int backlog, int64_t *port)
{
    struct sockaddr_in address = { AF_INET, 0, { htonl(INADDR_LOOPBACK) } };
    int fd = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);

    ASSERT_INT(bind(fd, (struct sockaddr *)&address, sizeof address), 0);
    listen(fd, backlog);
    getsockname(fd, (struct sockaddr *)&address, &(socklen_t){ sizeof address });
    *port = ntohs(address.sin_port);
    return fd;
}

static void test_a_busy_server_is_dialled_again(void)
{
    struct future *future;
    int other;

    sshd_begin(1, "MaxStartups 1");
    other = connect_to((int)sshd.target.port);
    future = start("echo in");
    sshd_await("grep -q 'past MaxStartups' $SSHD/log");
    close(other);
    expect(future, 0, "in\n", "");
    sshd_end();
}

static void test_a_dropped_connection_is_made_again(void)
{
    struct future *held;

    sshd_begin(1, "");
    held = start_and_hold();
    sshd_call("stop", "");
    ASSERT_FAILS(held, ERR_TRANSIENT, "the host closed the connection");
    ASSERT_FAILS(start("true"), ERR_UNREACHABLE, "cannot connect: Connection refused");
    sshd_call("start", "");
    expect(start("echo back"), 0, "back\n", "");
    sshd_call("restart", "");
    expect(start("echo again"), 0, "again\n", "");
    sshd_end();
}

static void test_a_timeout_tells_whether_the_command_started(void)
{
    struct ssh_target silent;
    struct future *held;
    int listener;

    sshd_begin(1, "");
    silent = sshd.target;
    listener = listen_silently(8, &silent.port);
    ASSERT_FAILS(sshd.world->ops->shell(sshd.world, &silent, "true", NULL, 50), ERR_UNREACHABLE,
                 "did not start within 50ms");
    held = start_and_hold();
    skip(600);
    ASSERT_FAILS(held, ERR_TRANSIENT, "did not end within 10m");
    expect(start("echo still"), 0, "still\n", "");
    sshd_end();
    close(listener);
}

static void test_a_quiet_host_is_kept_and_a_dead_one_noticed(void)
{
    struct future *held;

    sshd_begin(1, "LogLevel DEBUG1");
    held = start_and_hold();
    for (int asked = 1; asked <= 4; asked++) {
        for (int ticks = 0; ticks < 3 && sshd_count_log("rtype keepalive") < asked; ticks++) {
            skip(10);
            sshd_sh("sleep 0.02");
        }
        sshd_await("test $(grep -c 'rtype keepalive' $SSHD/log) -ge %d", asked);
    }
    CU_ASSERT_FALSE(future_settled(held));
    sshd_call("signal", G_STRINGIFY(SIGSTOP));
    for (int ticks = 0; ticks < 6; ticks++)
        skip(10);
    CU_ASSERT_FATAL(future_settled(held));
    ASSERT_FAILS(held, ERR_TRANSIENT, "the host stopped answering");
    sshd_end();
}

static void test_hosts_behind_a_jump_share_its_connection(void)
{
    struct future *futures[14];
    struct ssh_target inner;

    sshd_begin(G_N_ELEMENTS(futures) + 1, "");
    inner = sshd.target;
    inner.jump = &sshd.target;
    inner.alias = NULL;
    inner.host = "127.0.0.2";
    expect_echo(&inner, MIB(6));
    ASSERT_INT(sshd_count_log("Accepted publickey"), 2);
    for (size_t n = 0; n < G_N_ELEMENTS(futures); n++) {
        g_autofree char *host = g_strdup_printf("127.0.0.%zu", n + 2);

        inner.host = host;
        futures[n] = start_on(&inner, "echo $SSH_CONNECTION | cut -d ' ' -f 3");
    }
    for (size_t n = 0; n < G_N_ELEMENTS(futures); n++) {
        g_autofree char *line = g_strdup_printf("127.0.0.%zu\n", n + 2);

        expect(futures[n], 0, line, "");
    }
    ASSERT_INT(g_hash_table_size(sshd.pins), G_N_ELEMENTS(futures) + 1);
    sshd_end();
}

static void test_a_dead_host_behind_a_jump_holds_up_no_other(void)
{
    struct ssh_target dead, alive;
    struct future *stuck;
    int listener, first;

    sshd_begin(1, "");
    dead = alive = sshd.target;
    dead.jump = alive.jump = &sshd.target;
    listener = listen_silently(0, &dead.port);
    first = connect_to((int)dead.port);
    expect(start("true"), 0, "", "");
    stuck = start_on(&dead, "true");
    skip(0);
    expect(start_on(&alive, "echo alive"), 0, "alive\n", "");
    CU_ASSERT_FALSE(future_settled(stuck));
    skip(10);
    ASSERT_FAILS(stuck, ERR_UNREACHABLE, "could not connect to the host within 10s");
    sshd_end();
    close(first);
    close(listener);
}

static void test_a_jump_hosts_failure_is_named(void)
{
    struct ssh_target inner;
    int listener;

    sshd_begin(1, "");
    inner = sshd.target;
    inner.jump = &sshd.target;
    listener = listen_silently(0, &inner.port);
    shutdown(listener, SHUT_RD);
    ASSERT_FAILS(start_on(&inner, "true"), ERR_UNREACHABLE, "it cannot connect to the host");
    inner.port = sshd.target.port;
    sshd_call("restart", "\"AllowTcpForwarding no\"");
    ASSERT_FAILS(start_on(&inner, "true"), ERR_CREDENTIALS, "AllowTcpForwarding");
    sshd_sh(": >$SSHD/authorized_keys");
    sshd_new_world();
    ASSERT_FAILS(start_on(&inner, "true"), ERR_CREDENTIALS, ": jump host ");
    sshd_end();
    close(listener);
}

static void test_a_stream_goes_no_faster_than_its_reader(void)
{
    AUTO(future) larger = NULL;
    struct ssh_pool *pool;
    struct future *future;
    char block[65536];
    int64_t total = 0;
    int fd;

    sshd_begin(1, "");
    pool = ssh_pool_new(sshd.world);
    future = ssh_stream(pool, &sshd.target,
                        "read size; touch begun; head -c $size /dev/zero; touch sent; "
                        "echo bye >&2; exit 5",
                        &fd);
    ASSERT_INT(write(fd, "6000000\n", 8), 8);
    sshd_await("test -e $SSHD/home/begun");
    larger = ssh_shell(pool, &sshd.target, "head -c 24000000 /dev/zero", NULL, MINUTES(1));
    sshd_value(larger);
    sshd_sh("test ! -e $SSHD/home/sent");
    for (ssize_t count; (count = read(fd, block, sizeof block)) != 0;) {
        total += MAX(count, 0);
        if (count < 0)
            loop_turn(sshd.world->loop);
    }
    ASSERT_INT(total, 6000000);
    CU_ASSERT(future_settled(future));
    expect(future, 5, "", "bye\n");
    close(fd);

    future = ssh_stream(pool, &sshd.target, "touch open; cat; touch closed", &fd);
    sshd_await("test -e $SSHD/home/open");
    close(fd);
    sshd_await("test -e $SSHD/home/closed");
    ASSERT_FAILS(future, ERR_TRANSIENT, "closed");
    ssh_pool_free(pool);
    sshd_end();
}

static void test_closing_cancels_at_every_stage(void)
{
    struct ssh_target inner;
    bool finished = false;

    sshd_begin(1, "");
    inner = sshd.target;
    inner.jump = &sshd.target;
    for (int turns = 0; !finished; turns += 1 + turns / 4) {
        struct future *future = start_on(&inner, "true");

        for (int i = 0; i < turns && !future_settled(future); i++)
            loop_turn(sshd.world->loop);
        finished = future_settled(future);
        sshd.world->ops->close(sshd.world);
        if (finished)
            expect(future, 0, "", "");
        else
            ASSERT_FAILS(future, ERR_CANCELLED, "closing");
        ASSERT_FAILS(start("true"), ERR_CANCELLED, "closing");
        sshd_new_world();
    }
    sshd_end();
}

const struct test tests[] = {
    { TEST(test_commands_share_a_connection) },
    { TEST(test_any_login_shell_leaves_the_command_alone) },
    { TEST(test_a_login_that_runs_nothing_says_why) },
    { TEST(test_large_input_and_output) },
    { TEST(test_a_command_outlasts_new_session_keys) },
    { TEST(test_output_has_a_limit) },
    { TEST(test_commands_queue_for_the_servers_sessions) },
    { TEST(test_a_long_command_does_not_shut_others_out) },
    { TEST(test_a_busy_server_is_dialled_again) },
    { TEST(test_a_dropped_connection_is_made_again) },
    { TEST(test_a_timeout_tells_whether_the_command_started) },
    { TEST(test_a_quiet_host_is_kept_and_a_dead_one_noticed) },
    { TEST(test_hosts_behind_a_jump_share_its_connection) },
    { TEST(test_a_dead_host_behind_a_jump_holds_up_no_other) },
    { TEST(test_a_jump_hosts_failure_is_named) },
    { TEST(test_a_stream_goes_no_faster_than_its_reader) },
    { TEST(test_closing_cancels_at_every_stage) },
    { 0 },
};
