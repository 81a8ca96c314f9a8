/*
 * process.c - a command, as the agent holds it: one connection to init, whose end is its end.
 */
#include <errno.h>
#include <linux/magic.h>
#include <sys/vfs.h>

#include "providers/runtimes/native/native.h"

struct native_process {
    struct box_process base;
    int connection;
    struct event *event;
    void (*terminal)(void *arg, int master);
    void *arg;
};

static void process_reject(struct native_process *process, const struct error *err)
{
    g_clear_pointer(&process->event, event_free);
    fd_close(&process->connection);
    if (!future_settled(process->base.status))
        future_reject(future_ref(process->base.status), err);
}

static bool box_gone(struct error *err)
{
    return error_set(err, ERR_GONE, "the sandbox is not running");
}

static void process_heard(evutil_socket_t fd, short what, void *arg)
{
    struct native_process *process = arg;
    AUTO_MESSAGE message = { 0 };
    struct error err = { 0 };

    if (!message_receive(process->connection, &message, &err))
        return;
    if (message.kind == MESSAGE_TERMINAL && message.fd_count == 1 && process->terminal) {
        message.fd_count = 0;
        process->terminal(process->arg, message.fds[0]);
    } else if (message.kind == MESSAGE_STATUS) {
        g_clear_pointer(&process->event, event_free);
        future_resolve(future_ref(process->base.status),
                       g_memdup2(&message.value, sizeof message.value), g_free);
    } else {
        if (message.kind != MESSAGE_FAILED)
            box_gone(&err);
        process_reject(process, &err);
    }
}

/* Opening /dev/stdout opens the pipe anew, which only its owner may. */
static bool pipe_give(int fd, const struct id_map *ids)
{
    struct statfs filesystem;

    return !ids_privileged(ids) || fstatfs(fd, &filesystem) != 0 ||
           filesystem.f_type != PIPEFS_MAGIC || fchown(fd, ids->uid, ids->gid) == 0;
}

static bool command_send(struct native_process *process, const struct box_command *command,
                         struct error *err)
{
    const struct box *box = process->base.box;
    AUTO_FD document = command_write(command, err);
    struct message run = { MESSAGE_RUN, command->detached, { document }, 1 };

    if (document < 0)
        return false;
    for (int i = 0; !command->rows && !command->columns && i <= STDERR_FILENO; i++) {
        run.fds[run.fd_count++] = command->fds[i];
        if (!pipe_give(command->fds[i], &box->runtime->site->ids))
            return error_errno(err, "cannot give the sandbox a pipe");
    }
    process->connection = box_connect(box);
    if (process->connection >= 0 && message_send(process->connection, &run))
        return true;
    if (errno == ENOENT || errno == ECONNREFUSED || errno == EPIPE || errno == ECONNRESET)
        return box_gone(err);
    return error_errno(err, "cannot reach the sandbox");
}

struct box_process *native_exec(struct box *box, const struct box_command *command)
{
    struct loop *loop = box->runtime->site->loop;
    struct native_process *process = g_new(struct native_process, 1);
    struct error err = { 0 };

    *process = (struct native_process){
        { box, future_new(loop) }, -1, .terminal = command->terminal, .arg = command->arg
    };
    if (box->pid ? command_send(process, command, &err) : box_gone(&err)) {
        process->event = event_new(loop_events(loop), process->connection, EV_READ | EV_PERSIST,
                                   process_heard, process);
        event_add(process->event, NULL);
    } else {
        process_reject(process, &err);
    }
    return &process->base;
}

void native_signal(struct box_process *base, int number)
{
    struct native_process *process = (struct native_process *)base;

    message_send(process->connection, &(struct message){ MESSAGE_SIGNAL, number });
}

void native_release(struct box_process *base)
{
    struct error err = { 0 };

    error_set(&err, ERR_CANCELLED, "the command was given up");
    process_reject((struct native_process *)base, &err);
    future_free(base->status);
    g_free(base);
}
