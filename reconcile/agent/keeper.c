#include "reconcile/agent/keeper.h"

#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/log.h"
#include "reconcile/agent/child.h"
#include "reconcile/agent/home.h"
#include "reconcile/agent/mask.h"

#define LOG_BYTES_MAX MIB(4)
#define CHUNK_BYTES 65536
#define STATUS_FD STDIN_FILENO

struct keeper {
    const struct agent *agent;
    struct mask *mask;
    char *log_path;
    int log;
    int output;   /* the script's; -1 once all who hold it have closed it */
    pid_t script; /* 0 once it has ended */
};

static void log_open(struct keeper *keeper)
{
    fd_close(&keeper->log);
    keeper->log = open(keeper->log_path, O_WRONLY | O_APPEND | O_CREAT | O_CLOEXEC, 0600);
}

/* No data flushes. A log that cannot be written does not stop the script. */
static void log_append(struct keeper *keeper, const char *data, size_t length)
{
    g_autofree char *older = home_path(keeper->agent->home, HOME_SETUP_OLDER_LOG);
    g_autoptr(GString) shown = g_string_new(NULL);

    if (data)
        mask_feed(keeper->mask, data, length, shown);
    else
        mask_flush(keeper->mask, shown);
    /* What a daemon prints once a later setup has the log is dropped. */
    if (path_moved_on(keeper->log_path, keeper->log))
        return;
    if (lseek(keeper->log, 0, SEEK_END) >= LOG_BYTES_MAX && rename(keeper->log_path, older) == 0)
        log_open(keeper);
    descriptor_write(keeper->log, shown->str, shown->len);
}

static ssize_t output_read(struct keeper *keeper)
{
    char chunk[CHUNK_BYTES];
    ssize_t count = read(keeper->output, chunk, sizeof chunk);

    if (count > 0)
        log_append(keeper, chunk, count);
    else
        fd_close(&keeper->output);
    return count;
}

static void keeper_record(struct keeper *keeper, int status)
{
    char text[sizeof KEEPER_NO_STATUS];
    int waiting = 0;

    ioctl(keeper->output, FIONREAD, &waiting);
    for (ssize_t left = waiting, count = 1; left > 0 && count > 0; left -= count)
        count = output_read(keeper);
    log_append(keeper, NULL, 0);
    keeper->script = 0;
    g_snprintf(text, sizeof text, "%3d\n", status);
    if (!descriptor_write(STATUS_FD, text, strlen(text)) || fdatasync(STATUS_FD) != 0)
        log_error("cannot record that setup ended with %d: %m", status);
    close(STATUS_FD);
}

static void script_start(struct keeper *keeper)
{
    const struct agent *agent = keeper->agent;
    g_autofree char *shell = child_shell();
    g_autofree char *script = home_path(agent->home, HOME_SETUP_SCRIPT);
    struct error err = { 0 };
    int ends[2];

    if (pipe2(ends, O_CLOEXEC) == 0) {
        keeper->output = ends[0];
        keeper->script =
            child_start(&(struct child){ CHILD_ARGV(shell, "-e", script), agent->env, agent->work,
                                         agent->account, -1, ends[1], ends[1], SIGKILL },
                        &err);
        close(ends[1]);
    } else {
        error_errno(&err, "cannot make a pipe");
    }
    if (err.kind) {
        log_append(keeper, err.text, strlen(err.text));
        keeper_record(keeper, child_failure_status(&err));
    }
}

/* A shutdown sends SIGTERM to everybody, in no order, and is not the script's failure. */
static bool shutdown_follows(int status)
{
    sigset_t term;

    sigemptyset(&term);
    sigaddset(&term, SIGTERM);
    return status == 128 + SIGTERM &&
           sigtimedwait(&term, NULL, &(struct timespec){ .tv_sec = 1 }) == SIGTERM;
}

/* Returns false when it is time to end. */
static bool keeper_signalled(struct keeper *keeper, int signals)
{
    struct signalfd_siginfo signal;
    int status;

    if (read(signals, &signal, sizeof signal) != sizeof signal || signal.ssi_signo == SIGTERM)
        return false;
    for (pid_t pid; (pid = waitpid(-1, &status, WNOHANG)) > 0;) {
        if (pid != keeper->script)
            continue;
        if (shutdown_follows(child_status(status)))
            return false;
        keeper_record(keeper, child_status(status));
    }
    return true;
}

/* It stays while a daemon holds the script's output, which would otherwise meet SIGPIPE. */
static void keeper_run(const struct agent *agent, const sigset_t *blocked)
{
    AUTO(mask) mask = mask_new(json_get_object(agent->config, "secrets"));
    g_autofree char *log_path = home_path(agent->home, HOME_SETUP_LOG);
    struct keeper keeper = { agent, mask, log_path, .log = -1, .output = -1 };
    AUTO_FD signals = signalfd(-1, blocked, SFD_CLOEXEC);

    setsid();
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    log_open(&keeper);
    script_start(&keeper);
    while (keeper.script || keeper.output >= 0) {
        struct pollfd ready[] = { { signals, POLLIN }, { keeper.output, POLLIN } };

        poll(ready, G_N_ELEMENTS(ready), -1);
        if (ready[0].revents && !keeper_signalled(&keeper, signals)) {
            children_end();
            return;
        }
        if (!ready[0].revents && ready[1].revents)
            output_read(&keeper);
    }
    log_append(&keeper, NULL, 0);
}

/* In the forked child. Closing the agent's descriptors tells it that the lock is held. */
static bool keeper_lock(int status)
{
    bool locked =
        dup2(status, STATUS_FD) == STATUS_FD && close(status) == 0 && home_lock(STATUS_FD);

    closefrom(STDERR_FILENO + 1);
    return locked;
}

bool keeper_start(struct agent *agent, struct error *err)
{
    g_autofree char *path = home_path(agent->home, HOME_SETUP_STATUS);
    AUTO_FD status = open(path, O_WRONLY | O_CLOEXEC);
    sigset_t blocked, before;
    int ends[2];
    pid_t pid;

    if (status < 0 || pipe2(ends, O_CLOEXEC) != 0)
        return error_errno(err, "cannot start setup");
    /* The agent's handlers must never run in the keeper. */
    sigemptyset(&blocked);
    sigaddset(&blocked, SIGCHLD);
    sigaddset(&blocked, SIGTERM);
    sigprocmask(SIG_BLOCK, &blocked, &before);
    pid = fork();
    if (pid == 0) {
        if (keeper_lock(status))
            keeper_run(agent, &blocked);
        _exit(0);
    }
    if (pid < 0)
        error_errno(err, "cannot start setup");
    sigprocmask(SIG_SETMASK, &before, NULL);
    close(ends[1]);
    TEMP_FAILURE_RETRY(poll(&(struct pollfd){ ends[0], POLLIN }, 1, SECONDS(30)));
    close(ends[0]);
    return agent_keep_child(agent, pid);
}
