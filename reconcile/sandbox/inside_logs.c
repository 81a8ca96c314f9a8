/*
 * inside_logs.c - the log of a sandbox's own command.
 *
 * A follower is a visitor, which is how it learns that there will be no more.
 */
#include <errno.h>
#include <fcntl.h>
#include <sys/stat.h>

#include "reconcile/sandbox/inside_calls.h"
#include "reconcile/sandbox/param_table.h"

#define CHUNK_BYTES 65536
#define FOLLOW_PAUSE_MS 50
/* A full log drops at most so much of its start, and the rest moves down. */
#define TRIMMED_BYTES MIB(4)

struct reader {
    struct loop *loop;
    struct call *call;
    struct visit *visit; /* while there may be more to come */
    int fd;
    off_t offset;
    struct timer *timer;
};

static void reader_evict(void *arg)
{
    g_clear_pointer(&((struct reader *)arg)->visit, visit_end);
}

static void reader_end(void *arg)
{
    g_autofree struct reader *reader = arg;

    reader_evict(reader);
    timer_cancel(&reader->timer);
    close(reader->fd);
    call_reply(reader->call, NULL);
}

/* Returns false at the end of what there is. */
static bool reader_advance(struct reader *reader)
{
    char chunk[CHUNK_BYTES];
    struct stat status;
    ssize_t count;

    if (fstat(reader->fd, &status) == 0 && status.st_size < reader->offset)
        reader->offset = MAX(reader->offset - TRIMMED_BYTES, 0);
    count = pread(reader->fd, chunk, sizeof chunk, reader->offset);
    if (count <= 0)
        return false;
    reader->offset += count;
    call_write(reader->call, STDOUT_FILENO, chunk, count);
    return true;
}

/* A chunk a turn, so that a log that grows fast holds up no other call. */
static void reader_run(void *arg)
{
    struct reader *reader = arg;

    reader->timer = NULL;
    if (call_congested(reader->call))
        return;
    if (reader_advance(reader))
        reader->timer = loop_after(reader->loop, 0, reader_run, reader);
    else if (reader->visit && !loop_closing(reader->loop))
        reader->timer = loop_after(reader->loop, FOLLOW_PAUSE_MS, reader_run, reader);
    else
        reader_end(reader);
}

static void reader_drained(void *arg)
{
    struct reader *reader = arg;

    if (!reader->timer)
        reader->timer = loop_after(reader->loop, 0, reader_run, reader);
}

static void reader_start(struct manager *manager, struct call *call, int fd, bool follow)
{
    static const struct call_watcher watcher = { reader_end, reader_drained };
    struct visit *visit = follow ? visit_begin(manager, call) : NULL;
    struct reader *reader;

    if (follow && !visit) {
        close(fd);
        return;
    }
    reader = g_new(struct reader, 1);
    *reader = (struct reader){ manager_loop(manager), call, visit, fd };
    if (visit) {
        visit->evict = reader_evict;
        visit->arg = reader;
    }
    call->watcher = &watcher;
    call->watcher_arg = reader;
    call_write(call, STDOUT_FILENO, NULL, 0);
    reader_run(reader);
}

void inside_logs(struct manager *manager, struct call *call)
{
    static const struct param params[] = {
        { "id", json_type_string, true },
        { "follow", json_type_boolean },
        { 0 },
    };
    bool running = false;
    g_autofree char *path =
        params_check(call, call->params, params) ? manager_log_path(manager, call, &running) : NULL;
    int fd;

    if (!path)
        return;
    fd = open(path, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
    if (fd >= 0)
        reader_start(manager, call, fd, running && json_get_bool(call->params, "follow"));
    else if (errno == ENOENT)
        call_reply(call, NULL); /* It has no command. */
    else
        call_refuse(call, STATUS_INTERNAL, NULL, "%s: %s", path, g_strerror(errno));
}
