/*
 * transfer_driver.c - one measurement between two processes, pinned to processors 0 and 1.
 *
 *   transfer_driver WAY PATTERN BLOCK_BYTES BLOCKS SECONDS
 *
 * WAY is tcp, tls, shm, cma, or one of the bounds: socket (one spinning connection, a write for
 * each batch and a byte in answer) and memcpy. PATTERN is scattered, overlapped (the same,
 * with two batches under way), repeated (one block again and again) or pingpong. It prints bytes a
 * second, or for pingpong the median microseconds one way, and fails unless the last batch arrived
 * intact. The engines have their default settings.
 */
#include <arpa/inet.h>
#include <errno.h>
#include <netinet/tcp.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>
#include <xxhash.h>

#include "base/base.h"
#include "transports/transfer/gpuprov_transfer.h"

#define GAP_BYTES 4096
#define WAIT_MS 10000
#define LAST_BALL UINT64_MAX

static struct {
    const char *way;
    bool overlapped, repeated, pingpong;
    size_t block, blocks, stride, bytes;
    double seconds;
    int side[2]; /* a socket pair for the port and the digest */
} job;

struct end {
    struct gpt_engine *engine;
    struct gpt_peer *peer;
    struct gpt_region *region;
    struct gpt_batch *batch, *earlier_batch;
    struct gpt_request *requests;
    char *memory, *copy;
    int fd;
};

static void must(bool good, const char *what)
{
    if (good)
        return;
    fprintf(stderr, "%s failed: %s (%s)\n", what, gpt_last_error(), g_strerror(errno));
    _exit(1);
}

static void tell(int fd, uint64_t value)
{
    must(write(fd, &value, sizeof value) == sizeof value, "write");
}

static uint64_t hear(int fd)
{
    uint64_t value = 0;

    must(read(fd, &value, sizeof value) == sizeof value, "read");
    return value;
}

/* On huge pages where there are any, as UCX asks for its own buffers. */
static char *memory_new(void)
{
    size_t bytes = (job.bytes / MIB(2) + 1) * MIB(2);
    char *memory = aligned_alloc(MIB(2), bytes);

    must(memory, "allocating");
    madvise(memory, bytes, MADV_HUGEPAGE);
    return memset(memory, 0, bytes);
}

static uint64_t digest(const char *memory)
{
    uint64_t sum = 0;

    for (size_t i = 0; i < job.blocks; i++)
        sum = XXH3_64bits_withSeed(memory + i * job.stride, job.block, sum);
    return sum;
}

/* The engine */

static void end_open(struct end *end, bool serves)
{
    static const uint8_t key[GPT_KEY_BYTES] = "only for a benchmark on loopback";
    const unsigned rights = GPT_REMOTE_WRITE;
    bool tcp = job.way[0] == 't';

    end->engine = gpt_open(&(struct gpt_settings){
        .name = serves ? "server" : "client",
        .listen = serves ? "127.0.0.1" : NULL,
        .transports = tcp ? "tcp" : "shm",
        .plaintext = str_equal(job.way, "tcp"),
    });
    must(end->engine, "gpt_open");
    end->region = str_equal(job.way, "shm")
                      ? gpt_allocate(end->engine, "data", job.bytes, rights)
                      : gpt_register(end->engine, "data", memory_new(), job.bytes, rights);
    must(end->region, "registering");
    end->memory = gpt_region_address(end->region);
    end->peer = serves
                    ? gpt_peer_add(end->engine, "client", key, NULL, 0)
                    : gpt_peer_add(end->engine, "server", key, "127.0.0.1", (int)hear(job.side[1]));
    if (serves)
        tell(job.side[0], gpt_port(end->engine));
}

static void end_prepare(struct end *end)
{
    struct gpt_segment *segment = gpt_segment_open(end->peer, "data", WAIT_MS);

    must(segment, "gpt_segment_open");
    end->batch = gpt_batch_new(end->engine, job.blocks);
    end->earlier_batch = gpt_batch_new(end->engine, job.blocks);
    end->requests = g_new0(struct gpt_request, job.blocks);
    for (size_t i = 0; i < job.blocks; i++)
        end->requests[i] = (struct gpt_request){ .local = end->region,
                                                 .local_offset = job.pingpong ? 64 : i * job.stride,
                                                 .remote = segment,
                                                 .remote_offset = i * job.stride,
                                                 .length = job.block };
}

static void batch_finish(struct gpt_batch *batch)
{
    must(gpt_wait(batch, WAIT_MS) == GPT_OK, "gpt_wait");
    gpt_batch_reset(batch);
}

static void engine_round(struct end *end)
{
    struct gpt_batch *batch = end->batch;

    must(gpt_submit(batch, end->requests, job.blocks) == GPT_OK, "gpt_submit");
    if (job.overlapped) {
        end->batch = end->earlier_batch;
        end->earlier_batch = batch;
    }
    batch_finish(end->batch);
}

static void ball_throw(struct end *end, uint64_t ball)
{
    memcpy(end->memory + 64, &ball, sizeof ball);
    gpt_batch_reset(end->batch);
    must(gpt_submit(end->batch, end->requests, 1) == GPT_OK, "gpt_submit");
}

static uint64_t ball_catch(struct end *end, uint64_t last)
{
    const volatile uint64_t *ball = (const uint64_t *)end->memory;

    while (*ball == last)
        gpt_progress(end->engine, 0);
    return *ball;
}

static void pingpong_round(struct end *end)
{
    static uint64_t ball;

    ball_throw(end, ++ball);
    must(ball_catch(end, ball - 1) == ball, "the comparison");
}

static void engine_serve(struct end *end)
{
    struct gpt_event *event;

    end_open(end, true);
    if (job.pingpong) {
        end_prepare(end);
        gpt_notify(end->peer, "", 0, WAIT_MS);
        for (uint64_t ball = 0; (ball = ball_catch(end, ball)) != LAST_BALL;)
            ball_throw(end, ball);
        return;
    }
    while ((event = gpt_receive(end->engine, NULL, -1))->kind != GPT_NOTIFICATION)
        gpt_event_free(event);
    gpt_event_free(event);
}

/* The bounds */

static void socket_open(struct end *end, bool serves)
{
    struct sockaddr_in address = { AF_INET, .sin_addr = { htonl(INADDR_LOOPBACK) } };
    socklen_t size = sizeof address;

    end->memory = memory_new();
    end->fd = socket(AF_INET, SOCK_STREAM, 0);
    setsockopt(end->fd, IPPROTO_TCP, TCP_NODELAY, &(int){ 1 }, sizeof(int));
    setsockopt(end->fd, IPPROTO_TCP, TCP_CONGESTION, "cubic", strlen("cubic"));
    if (serves) {
        must(bind(end->fd, (struct sockaddr *)&address, size) == 0 && listen(end->fd, 1) == 0 &&
                 getsockname(end->fd, (struct sockaddr *)&address, &size) == 0,
             "listen");
        tell(job.side[0], address.sin_port);
        end->fd = accept(end->fd, NULL, NULL);
    } else {
        address.sin_port = hear(job.side[1]);
        must(connect(end->fd, (struct sockaddr *)&address, size) == 0, "connect");
    }
}

/* False at the end of the stream. */
static bool socket_move(int fd, char *memory, size_t size, bool sends)
{
    for (size_t done = 0; done < size;) {
        ssize_t moved = sends ? send(fd, memory + done, size - done, MSG_DONTWAIT)
                              : recv(fd, memory + done, size - done, MSG_DONTWAIT);

        if (moved == 0)
            return false;
        must(moved > 0 || errno == EAGAIN, "the socket");
        done += MAX(moved, 0);
    }
    return true;
}

static void socket_round(struct end *end)
{
    socket_move(end->fd, end->memory, job.block * job.blocks, true);
    must(socket_move(end->fd, &(char){ 0 }, 1, false), "the answer");
}

static void socket_serve(struct end *end)
{
    socket_open(end, true);
    while (socket_move(end->fd, end->memory, job.block * job.blocks, false))
        socket_move(end->fd, &(char){ 0 }, 1, true);
}

static void memcpy_round(struct end *end)
{
    for (size_t i = 0; i < job.blocks; i++)
        memcpy(end->copy + i * job.stride, end->memory + i * job.stride, job.block);
}

/* Measuring */

static double now_us(void)
{
    struct timespec now;

    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec * 1e6 + (double)now.tv_nsec / 1e3;
}

static int compare_doubles(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* The mean time of a round, or for pingpong the median. */
static double run_for(struct end *end, void (*round)(struct end *), double seconds)
{
    g_autoptr(GArray) laps = g_array_new(false, false, sizeof(double));
    double start_us = now_us(), last_us = start_us;

    do {
        double lap_us;

        /* So that the digest is of the last round and of no other. */
        for (size_t i = 0; !job.pingpong && i < (job.repeated ? 1 : job.blocks); i++)
            end->memory[i * job.stride]++;
        round(end);
        lap_us = now_us() - last_us;
        last_us += lap_us;
        g_array_append_val(laps, lap_us);
    } while (last_us - start_us < seconds * 1e6);
    g_array_sort(laps, compare_doubles);
    return job.pingpong ? g_array_index(laps, double, laps->len / 2)
                        : (last_us - start_us) / laps->len;
}

static double measure(struct end *end, void (*round)(struct end *))
{
    for (size_t i = 0; !job.pingpong && i + 4 <= job.bytes; i += 4)
        memcpy(end->memory + i, &(uint32_t){ i * 2654435761U }, 4);
    run_for(end, round, job.seconds / 5);
    return run_for(end, round, job.seconds);
}

static void pin(int processor)
{
    cpu_set_t set;

    CPU_ZERO(&set);
    CPU_SET(processor, &set);
    must(sched_setaffinity(0, sizeof set, &set) == 0, "pinning");
}

static void start_server(void (*serve)(struct end *))
{
    struct end end = { 0 };
    pid_t child = fork();

    must(child >= 0, "fork");
    pin(child > 0);
    close(job.side[child == 0]);
    if (child > 0)
        return;
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    serve(&end);
    tell(job.side[0], digest(end.memory));
    gpt_close(end.engine);
    _exit(0);
}

/* Returns the microseconds that a round took. */
static double run(struct end *end)
{
    double round_us;

    if (str_equal(job.way, "memcpy")) {
        pin(1);
        end->memory = memory_new();
        end->copy = memory_new();
        round_us = measure(end, memcpy_round);
        must(digest(end->copy) == digest(end->memory), "the comparison");
        return round_us;
    }
    if (str_equal(job.way, "socket")) {
        job.stride = job.block;
        start_server(socket_serve);
        socket_open(end, false);
        round_us = measure(end, socket_round);
        close(end->fd);
    } else {
        start_server(engine_serve);
        end_open(end, false);
        end_prepare(end);
        for (int i = 0; job.pingpong && i < 2; i++) /* connected, and ready */
            gpt_event_free(gpt_receive(end->engine, NULL, WAIT_MS));
        round_us = measure(end, job.pingpong ? pingpong_round : engine_round);
        batch_finish(end->earlier_batch);
        if (job.pingpong)
            ball_throw(end, LAST_BALL);
        gpt_notify(end->peer, "", 0, WAIT_MS);
    }
    must(hear(job.side[1]) == digest(end->memory + (job.pingpong ? 64 : 0)), "the comparison");
    wait(NULL);
    return round_us;
}

int main(int argc, char **argv)
{
    static struct end end;
    double round_us;

    if (argc != 6) {
        fprintf(stderr, "usage: %s WAY PATTERN BLOCK_BYTES BLOCKS SECONDS\n", argv[0]);
        return 2;
    }
    job.way = argv[1];
    job.overlapped = str_equal(argv[2], "overlapped");
    job.repeated = str_equal(argv[2], "repeated");
    job.pingpong = str_equal(argv[2], "pingpong");
    job.block = g_ascii_strtoull(argv[3], NULL, 10);
    job.blocks = g_ascii_strtoull(argv[4], NULL, 10);
    job.seconds = g_ascii_strtod(argv[5], NULL);
    job.stride = job.repeated ? 0 : job.block + GAP_BYTES;
    job.bytes = job.stride * (job.blocks - 1) + job.block + GAP_BYTES;
    must(socketpair(AF_UNIX, SOCK_STREAM, 0, job.side) == 0, "socketpair");
    round_us = run(&end);
    printf("%f\n", job.pingpong ? round_us / 2
                                : (double)(job.block * job.blocks) * G_USEC_PER_SEC / round_us);
    return 0;
}
