/*
 * sync_driver.c - one push between two processes, over TLS on loopback, with no SSH around it.
 *
 *   sync_driver SOURCE DEST [delete]
 *
 * Prints the time from the connection to the result, and each end's CPU time and peak memory.
 */
#include <inttypes.h>
#include <stdio.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include "transports/sync/sync.h"

static const uint8_t key[GPT_KEY_BYTES] = { 1 };

static char *admit(void *data, const struct sync_request *request, struct error *err)
{
    return str_equal(request->dest, data) ? g_strdup(data) : NULL;
}

/* Says its port, and serves until the sender hangs up. */
static int receive(int sender, char *dest)
{
    struct gpt_engine *engine = gpt_open(
        &(struct gpt_settings){ .name = "receiver", .listen = "127.0.0.1", .transports = "tcp" });

    if (!engine || !gpt_peer_add(engine, "sender", key, NULL, 0))
        return 1;
    struct sync_service *service =
        sync_service_new(engine, &(struct sync_hooks){ .admit = admit, .data = dest });
    int port = gpt_port(engine);
    bool served = write(sender, &port, sizeof port) > 0 && read(sender, &port, sizeof port) == 0;

    sync_service_free(service);
    gpt_close(engine);
    return !served;
}

static bool send_to(int port, const struct sync_options *options)
{
    struct gpt_engine *engine =
        gpt_open(&(struct gpt_settings){ .name = "sender", .transports = "tcp" });

    if (!engine)
        return false;
    struct sync_service *service = sync_service_new(engine, NULL);
    int64_t start_us = g_get_monotonic_time();
    struct gpt_peer *peer = gpt_peer_add(engine, "receiver", key, "127.0.0.1", port);
    struct sync_stats stats;
    struct error err = { 0 };
    bool pushed = sync_push(service, peer, options, &stats, &err);

    printf("%.3f s; changed %" PRId64 " of %" PRId64 " files, %" PRId64 " of %" PRId64 " bytes%s%s",
           (double)(g_get_monotonic_time() - start_us) / 1e6, stats.files_changed, stats.files,
           stats.bytes_changed, stats.bytes, pushed ? "" : "; ", err.text);
    sync_service_free(service);
    gpt_close(engine);
    return pushed;
}

static double seconds(struct timeval time)
{
    return (double)time.tv_sec + (double)time.tv_usec / 1e6;
}

static void print_usage(const char *end, int who)
{
    struct rusage usage;

    getrusage(who, &usage);
    printf("; %s %.2f s of CPU, %ld MiB", end, seconds(usage.ru_utime) + seconds(usage.ru_stime),
           usage.ru_maxrss >> 10);
}

int main(int argc, char **argv)
{
    int ends[2], port = 0;

    if (argc < 3 || socketpair(AF_UNIX, SOCK_STREAM, 0, ends) != 0) {
        fprintf(stderr, "usage: %s SOURCE DEST [delete]\n", argv[0]);
        return 2;
    }
    pid_t child = fork();

    close(ends[child == 0]);
    if (child == 0)
        return receive(ends[0], argv[2]);
    bool pushed =
        read(ends[1], &port, sizeof port) > 0 &&
        send_to(port, &(struct sync_options){ argv[1], argv[2], .delete_extra = argc > 3 });

    close(ends[1]);
    waitpid(child, NULL, 0);
    print_usage("sender", RUSAGE_SELF);
    print_usage("receiver", RUSAGE_CHILDREN);
    printf("\n");
    return !pushed;
}
