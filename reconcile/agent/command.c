#include "reconcile/agent/command.h"

#include <errno.h>
#include <event2/buffer.h>
#include <event2/event.h>
#include <fcntl.h>
#include <signal.h>
#include <sys/ioctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "reconcile/agent/child.h"
#include "reconcile/agent/home.h"
#include "reconcile/agent/links.h"

#define CHUNK_BYTES 65536
#define STREAM_COUNT 3

struct command {
    struct agent *agent;
    GList link;
    pid_t pid;                               /* 0 once reaped */
    const struct command_handlers *handlers; /* NULL once ended or abandoned */
    void *arg;
    struct event *pipes[STREAM_COUNT]; /* by the command's descriptor; NULL once closed */
    struct evbuffer *input;
    bool input_ended;
};

static void pipe_close(struct command *command, int stream)
{
    struct event *event = g_steal_pointer(&command->pipes[stream]);
    int fd;

    if (!event)
        return;
    fd = event_get_fd(event);
    event_free(event);
    close(fd);
}

static void command_free(struct command *command)
{
    for (int stream = 0; stream < STREAM_COUNT; stream++)
        pipe_close(command, stream);
    g_queue_unlink(&command->agent->commands, &command->link);
    evbuffer_free(command->input);
    g_free(command);
}

static void command_free_if_over(struct command *command)
{
    if (!command->pid && !command->pipes[STDOUT_FILENO] && !command->pipes[STDERR_FILENO])
        command_free(command);
}

/* Returns how much it read. */
static ssize_t output_read(struct command *command, int stream)
{
    char chunk[CHUNK_BYTES];
    ssize_t count = read(event_get_fd(command->pipes[stream]), chunk, sizeof chunk);

    if (count > 0 && command->handlers)
        command->handlers->output(command->arg, stream, chunk, count);
    if (count == 0 || (count < 0 && errno != EAGAIN))
        pipe_close(command, stream);
    return MAX(count, 0);
}

static void output_ready(evutil_socket_t fd, short what, void *arg)
{
    struct command *command = arg;
    struct event *output = command->pipes[STDOUT_FILENO];

    output_read(command, output && event_get_fd(output) == fd ? STDOUT_FILENO : STDERR_FILENO);
    command_free_if_over(command);
}

/* Only what is in the pipe now, since a descendant could keep it full for ever. */
static void output_drain(struct command *command, int stream)
{
    int waiting = 0;

    if (command->pipes[stream])
        ioctl(event_get_fd(command->pipes[stream]), FIONREAD, &waiting);
    for (ssize_t left = waiting, count = 1; left > 0 && count > 0; left -= count)
        count = output_read(command, stream);
}

static void input_ready(evutil_socket_t fd, short what, void *arg)
{
    struct command *command = arg;
    int count = evbuffer_get_length(command->input) ? evbuffer_write(command->input, fd) : 0;
    bool refused = count < 0 && errno != EAGAIN;

    if (count > 0)
        command->handlers->consumed(command->arg, count);
    if (!refused && evbuffer_get_length(command->input))
        event_add(command->pipes[STDIN_FILENO], NULL);
    else if (refused || command->input_ended)
        pipe_close(command, STDIN_FILENO);
}

void command_feed(struct command *command, const void *data, size_t length)
{
    if (!command->pipes[STDIN_FILENO])
        return;
    evbuffer_add(command->input, data, length);
    command->input_ended |= length == 0;
    event_add(command->pipes[STDIN_FILENO], NULL);
}

void command_pause(struct command *command, bool paused)
{
    for (int stream = STDOUT_FILENO; stream < STREAM_COUNT; stream++) {
        if (command->pipes[stream] && paused)
            event_del(command->pipes[stream]);
        else if (command->pipes[stream])
            event_add(command->pipes[stream], NULL);
    }
}

/* Returns the command's end of the pipe, or -1 and errno. */
static int pipe_open(struct command *command, int stream)
{
    bool input = stream == STDIN_FILENO;
    int ends[2];

    if (pipe2(ends, O_CLOEXEC) != 0)
        return -1;
    evutil_make_socket_nonblocking(ends[input]);
    command->pipes[stream] = event_new(loop_events(command->agent->loop), ends[input],
                                       input ? EV_WRITE : EV_READ | EV_PERSIST,
                                       input ? input_ready : output_ready, command);
    return ends[!input];
}

static bool command_spawn(struct command *command, const char *const *argv, struct error *err)
{
    const struct agent *agent = command->agent;
    AUTO_FD input = command->handlers->consumed ? pipe_open(command, STDIN_FILENO) : -1;
    AUTO_FD output = pipe_open(command, STDOUT_FILENO);
    AUTO_FD errors = pipe_open(command, STDERR_FILENO);

    if (output < 0 || errors < 0 || (input < 0 && command->handlers->consumed))
        return error_errno(err, "%s: cannot make a pipe", argv[0]);
    command->pid = child_start(&(struct child){ argv, agent->env, agent->work, agent->account,
                                                input, output, errors, SIGHUP },
                               err);
    return command->pid > 0;
}

struct command *command_start(struct agent *agent, const char *const *argv,
                              const struct command_handlers *handlers, void *arg, struct error *err)
{
    struct command *command = g_new(struct command, 1);

    *command = (struct command){ .agent = agent,
                                 .link.data = command,
                                 .handlers = handlers,
                                 .arg = arg,
                                 .input = evbuffer_new() };
    g_queue_push_head_link(&agent->commands, &command->link);
    if (!command_spawn(command, argv, err)) {
        command_free(command);
        return NULL;
    }
    command_pause(command, false);
    return command;
}

static void command_detach(struct command *command)
{
    command->handlers = NULL;
    pipe_close(command, STDIN_FILENO);
    command_pause(command, false);
}

void command_abandon(struct command *command, int signal_number)
{
    if (command->pid) {
        kill(-command->pid, signal_number);
        kill(-command->pid, SIGCONT);
    }
    command_detach(command);
}

static void command_exited(struct command *command, int status)
{
    command->pid = 0;
    output_drain(command, STDOUT_FILENO);
    output_drain(command, STDERR_FILENO);
    if (command->handlers)
        command->handlers->ended(command->arg, status);
    command_detach(command);
    command_free_if_over(command);
}

static int command_compare_pid(const void *command, const void *pid)
{
    return ((const struct command *)command)->pid != *(const pid_t *)pid;
}

void commands_reap(struct agent *agent)
{
    int status;

    for (pid_t pid; (pid = waitpid(-1, &status, WNOHANG)) > 0;) {
        GList *found = g_queue_find_custom(&agent->commands, &pid, command_compare_pid);

        if (found)
            command_exited(found->data, child_status(status));
        else
            links_reaped(agent, pid, child_status(status));
    }
}

void commands_forget(struct agent *agent)
{
    while (agent->commands.head)
        command_free(agent->commands.head->data);
}
