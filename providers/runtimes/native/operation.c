/*
 * operation.c - start, stop and destroy, as steps on the loop.
 *
 *   start     the lock -> the spawner -> born -> (ids mapped) -> ready
 *   stop      SIGTERM -> the grace -> SIGKILL -> init ends -> the lock -> cgroups -> sync
 *   destroy                           SIGKILL -> init ends -> the lock -> cgroups -> remove
 *
 * The box's lock goes with the request to the spawner and then to init. So whoever gets it knows
 * that nothing of an earlier start is left, not even a request that a killed agent had sent.
 */
#include <errno.h>
#include <signal.h>
#include <sys/file.h>
#include <sys/socket.h>

#include "base/log.h"
#include "providers/runtimes/kernel.h"
#include "providers/runtimes/native/native.h"

#define PATIENCE_MS MINUTES(2)
#define RETRY_FIRST_MS 1
#define RETRY_MOST_MS 50

static const struct site *site_of(const struct native_box *box)
{
    return box->base.runtime->site;
}

/* A NULL error is success. */
static void future_settle(struct future *future, const struct error *err)
{
    if (future_settled(future))
        return;
    if (err)
        future_reject(future_ref(future), err);
    else
        future_resolve(future_ref(future), NULL, NULL);
}

static void link_close(struct native_box *box)
{
    g_clear_pointer(&box->watch, event_free);
    fd_close(&box->link);
}

static void operation_end(struct native_box *box, const struct error *err)
{
    if (box->link >= 0) {
        link_close(box);
        process_handle_signal(box->pidfd, SIGKILL);
        fd_close(&box->pidfd);
    }
    timer_cancel(&box->timer);
    box->step = NULL;
    future_settle(box->operation, err);
}

static void operation_fail(struct native_box *box, enum error_kind kind, const char *text)
{
    struct error err = { 0 };

    error_set(&err, kind, "%s", text);
    operation_end(box, &err);
}

void operation_cancel(struct native_box *box)
{
    if (box->operation)
        operation_fail(box, ERR_CANCELLED, "the sandbox was closed");
    g_clear_pointer(&box->operation, future_free);
}

static void operation_begin(struct native_box *box)
{
    operation_cancel(box);
    box->operation = future_new(site_of(box)->loop);
    box->deadline_ms = loop_now_ms(site_of(box)->loop) + PATIENCE_MS;
    box->tries = 0;
    box->destroying = false;
}

static void step_due(void *arg)
{
    struct native_box *box = arg;

    box->timer = NULL;
    if (loop_closing(site_of(box)->loop))
        operation_cancel(box);
    else
        box->step(box);
}

static void step_after(struct native_box *box, int64_t delay_ms, step_fn *step)
{
    box->step = step;
    box->timer = loop_after(site_of(box)->loop, delay_ms, step_due, box);
}

/* It is tried again for as long as it is only busy. */
static void step_failed(struct native_box *box, step_fn *step, const struct error *err)
{
    struct loop *loop = site_of(box)->loop;

    if (err->kind == ERR_BUSY && loop_now_ms(loop) < box->deadline_ms)
        step_after(box, loop_backoff_ms(loop, ++box->tries, RETRY_FIRST_MS, RETRY_MOST_MS), step);
    else
        operation_end(box, err);
}

static int lock_open(const struct native_box *box, int flags)
{
    g_autofree char *path = box_path(site_of(box), box->base.uid, LOCK_FILE);

    return open(path, flags | O_CLOEXEC, 0600);
}

static bool lock_take(const struct native_box *box, int lock, struct error *err)
{
    g_autofree char *path = NULL;
    g_autofree char *why = NULL;

    if (lock < 0)
        return error_errno(err, "cannot lock the sandbox");
    if (flock(lock, LOCK_EX | LOCK_NB) == 0)
        return true;
    path = box_path(site_of(box), box->base.uid, UNSAVED_FILE);
    if (!box->destroying && g_file_get_contents(path, &why, NULL, NULL))
        return error_set(err, ERR_TRANSIENT,
                         "the sandbox's files are only in memory, and saving them will be tried "
                         "again: %s",
                         why);
    return error_set(err, ERR_BUSY, "the sandbox is still ending");
}

static bool ids_map(const struct native_box *box, struct error *err)
{
    const struct id_map *ids = &site_of(box)->ids;
    g_autofree char *path = g_strdup_printf("/proc/%d", box->born);
    g_autofree char *uids = g_strdup_printf("0 %u %u", ids->uid, ids->count);
    g_autofree char *gids = g_strdup_printf("0 %u %u", ids->gid, ids->count);
    AUTO_FD proc = open(path, O_PATH | O_CLOEXEC);

    return (process_handle_signal(box->pidfd, 0) == 0 && kernel_file_set(proc, "uid_map", uids) &&
            kernel_file_set(proc, "gid_map", gids) &&
            message_send(box->link, &(struct message){ MESSAGE_MAP })) ||
           error_errno(err, "cannot map the sandbox's ids");
}

static void link_heard(evutil_socket_t fd, short what, void *arg)
{
    struct native_box *box = arg;
    AUTO_MESSAGE message = { 0 };
    struct error err = { 0 };

    if (!message_receive(box->link, &message, &err))
        return;
    switch (message.kind) {
    case MESSAGE_BORN:
        box->pidfd = message.fds[0];
        box->born = message.sender;
        message.fd_count = 0;
        break;
    case MESSAGE_MAP:
        if (!ids_map(box, &err))
            operation_end(box, &err);
        break;
    case MESSAGE_READY:
        link_close(box);
        box_watch(box, box->born);
        operation_end(box, NULL);
        break;
    case MESSAGE_FAILED:
        operation_end(box, &err);
        break;
    default:
        operation_fail(box, ERR_FAILED, "the sandbox ended as it started; `memory` may be too low");
    }
}

static void start_overdue(struct native_box *box)
{
    operation_fail(box, ERR_TRANSIENT, "the sandbox did not start in time");
}

static void start_describe(const struct native_box *box, const struct cgroup_door *door,
                           struct message *start)
{
    struct layer layer = { .disk = box->config->disk, .ids = site_of(box)->ids };

    start->value = (ids_privileged(&layer.ids) ? START_PRIVILEGED : 0) |
                   (storage_in_memory(&layer) ? START_SAVED : 0) |
                   (door->directory >= 0 ? START_UNIFIED : 0);
    if (door->directory >= 0)
        start->fds[start->fd_count++] = door->directory;
    for (int i = 0; i < door->file_count; i++)
        start->fds[start->fd_count++] = door->files[i];
}

/* The message owns each descriptor from when it is opened. */
static bool start_prepare(struct native_box *box, struct message *start, struct error *err)
{
    struct box_config limits = cgroup_limits(native_of(box), box->config);
    struct cgroup_door door;

    *start = (struct message){ MESSAGE_START, .fds = { -1, -1, -1 }, .fd_count = START_FD_DOOR };
    if (!storage_make(site_of(box), box->base.uid, err))
        return false;
    start->fds[START_FD_LOCK] = lock_open(box, O_RDONLY | O_CREAT);
    if (!lock_take(box, start->fds[START_FD_LOCK], err))
        return false;
    start->fds[START_FD_PLAN] = plan_write(&box->base, box->config, err);
    if (start->fds[START_FD_PLAN] < 0 ||
        !cgroup_make(native_of(box)->cgroups, box->base.uid, &limits, &door, err))
        return false;
    start_describe(box, &door, start);
    return true;
}

static bool start_send(struct native_box *box, struct message *start, struct error *err)
{
    int ends[2], on = 1;

    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) != 0)
        return error_errno(err, "cannot start the sandbox");
    start->fds[START_FD_LINK] = ends[1];
    if (setsockopt(ends[0], SOL_SOCKET, SO_PASSCRED, &on, sizeof on) != 0 ||
        !message_send(native_of(box)->spawner, start)) {
        close(ends[0]);
        return error_set(err, ERR_BUSY, "cannot reach the spawner: %s", g_strerror(errno));
    }
    box->link = ends[0];
    return true;
}

static void start_ask(struct native_box *box)
{
    struct loop *loop = site_of(box)->loop;
    AUTO_MESSAGE start = { 0 };
    struct error err = { 0 };

    if (!spawner_ready(native_of(box), &err) || !start_prepare(box, &start, &err) ||
        !start_send(box, &start, &err)) {
        step_failed(box, start_ask, &err);
        return;
    }
    box->watch = event_new(loop_events(loop), box->link, EV_READ | EV_PERSIST, link_heard, box);
    event_add(box->watch, NULL);
    step_after(box, PATIENCE_MS, start_overdue);
}

struct future *native_start(struct box *base, const struct box_config *config)
{
    struct native_box *box = (struct native_box *)base;
    struct error err = { 0 };

    operation_begin(box);
    box->config = config;
    if (base->pid)
        operation_end(box, NULL);
    else if (base->runtime->ops->check(base->runtime, config, &err))
        start_ask(box);
    else
        operation_end(box, &err);
    return future_ref(box->operation);
}

/* It knows only the future, since the box may have been closed. */
static void files_finished(struct future *work, void *arg)
{
    AUTO(future) operation = arg;

    future_settle(operation, future_error(work));
}

static void remains_clear(struct native_box *box)
{
    const struct site *site = site_of(box);
    g_autofree char *directory = box_path(site, box->base.uid, NULL);
    AUTO(future) work = NULL;
    struct error err = { 0 };
    AUTO_FD lock = lock_open(box, O_RDONLY);

    if (((lock >= 0 || errno != ENOENT) && !lock_take(box, lock, &err)) ||
        !cgroup_remove(native_of(box)->cgroups, box->base.uid, &err)) {
        step_failed(box, remains_clear, &err);
        return;
    }
    box->step = NULL;
    work = box->destroying ? storage_remove(site, directory) : storage_sync(site, box->base.uid);
    future_then(work, files_finished, future_ref(box->operation));
}

bool operation_resume(struct native_box *box)
{
    if (!box->step)
        return false;
    timer_cancel(&box->timer);
    box->deadline_ms = loop_now_ms(site_of(box)->loop) + PATIENCE_MS;
    remains_clear(box);
    return true;
}

static void end_overdue(struct native_box *box)
{
    operation_fail(box, ERR_BUSY, "a process of the sandbox is stuck in the kernel");
}

static void init_kill(struct native_box *box)
{
    process_handle_signal(box->pidfd, SIGKILL);
    step_after(box, PATIENCE_MS, end_overdue);
}

static struct future *box_end(struct native_box *box, bool destroying, int64_t grace_ms)
{
    operation_begin(box);
    box->destroying = destroying;
    /* It may have been out of reach when it was opened, as for want of a descriptor. */
    if (!box->base.pid)
        box_adopt(box);
    if (!box->base.pid) {
        remains_clear(box);
    } else if (grace_ms <= 0) {
        init_kill(box);
        if (destroying)
            storage_thin(site_of(box), box->base.uid);
    } else {
        process_handle_signal(box->pidfd, SIGTERM);
        step_after(box, grace_ms, init_kill);
    }
    return future_ref(box->operation);
}

struct future *native_stop(struct box *box, int64_t grace_ms)
{
    return box_end((struct native_box *)box, false, grace_ms);
}

struct future *native_destroy(struct box *base)
{
    struct native_box *box = (struct native_box *)base;
    AUTO_FD lock = lock_open(box, O_WRONLY);

    /* A saver need not keep the files. This takes no room, even on a full disk. */
    if (lock >= 0 && ftruncate(lock, 1) != 0)
        log_debug("cannot mark sandbox %s: %s", base->uid, g_strerror(errno));
    return box_end(box, true, 0);
}
