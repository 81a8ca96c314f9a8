/*
 * attend.c - one command's parent, inside the container. The tools' own `exec` cannot signal a
 * process group, end one with its caller, or tell a missing program from one that failed.
 *
 * A MESSAGE_RUN with two descriptors asks for a terminal that is copied to and from the second.
 */
#include <errno.h>
#include <linux/capability.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include "providers/runtimes/inside/keep.h"
#include "providers/runtimes/kernel.h"
#include "providers/runtimes/oci/oci.h"

#define ESCORT_FD STDIN_FILENO
#define TERMINAL_BLOCK_BYTES 4096
/* More than a terminal holds, so that only what another process goes on writing is cut off. */
#define TERMINAL_LAST_BLOCKS 64

struct attendant {
    pid_t child;
    int signals;
    int news;            /* from the child, until it is the command */
    int master, outside; /* of a terminal that is copied, or -1 */
    char typed[TERMINAL_BLOCK_BYTES];
    ssize_t typed_count; /* not yet taken by the master */
};

static void command_signal(const struct attendant *attendant, int number)
{
    if (kill(-attendant->child, number) != 0)
        kill(attendant->child, number);
}

static bool output_copy(const struct attendant *attendant)
{
    char block[TERMINAL_BLOCK_BYTES];
    ssize_t count = read(attendant->master, block, sizeof block);

    for (ssize_t done = 0, step; done < count; done += MAX(step, 0)) {
        struct pollfd watches[] = { { attendant->outside, POLLOUT }, { ESCORT_FD } };

        poll(watches, G_N_ELEMENTS(watches), -1);
        step = write(attendant->outside, block + done, count - done);
        if (watches[1].revents || (step < 0 && errno != EAGAIN))
            return false;
    }
    return count > 0;
}

static void input_copy(struct attendant *attendant)
{
    ssize_t count;

    if (!attendant->typed_count) {
        count = read(attendant->outside, attendant->typed, sizeof attendant->typed);
        if (count <= 0 && (count == 0 || errno != EAGAIN)) {
            command_signal(attendant, SIGHUP);
            fd_close(&attendant->master);
            return;
        }
        attendant->typed_count = MAX(count, 0);
    }
    count = write(attendant->master, attendant->typed, attendant->typed_count);
    if (count <= 0)
        return;
    attendant->typed_count -= count;
    memmove(attendant->typed, attendant->typed + count, attendant->typed_count);
}

/* False if the child had the last word: it failed, or is detached and has started. */
static bool news_hear(struct attendant *attendant)
{
    AUTO_MESSAGE message = { 0 };
    struct error err = { 0 };

    message_receive(attendant->news, &message, &err);
    if (message.kind == MESSAGE_END) {
        fd_close(&attendant->news);
    } else if (message.kind == MESSAGE_FAILED) {
        message_send_error(ESCORT_FD, &err);
    } else if (message.kind == MESSAGE_TERMINAL && attendant->outside >= 0) {
        attendant->master = message.fds[--message.fd_count];
        fcntl(attendant->master, F_SETFL, O_NONBLOCK);
        fcntl(attendant->outside, F_SETFL, O_NONBLOCK);
    } else {
        message_send(ESCORT_FD, &message);
    }
    return message.kind == MESSAGE_END || message.kind == MESSAGE_TERMINAL;
}

/* False if the escort has gone. */
static bool escort_hear(const struct attendant *attendant)
{
    AUTO_MESSAGE message = { 0 };
    struct error err = { 0 };

    if (!message_receive(ESCORT_FD, &message, &err))
        return true;
    if (message.kind == MESSAGE_SIGNAL)
        command_signal(attendant, message.value);
    if (message.kind == MESSAGE_RESIZE &&
        ioctl(attendant->master, TIOCSWINSZ,
              &(struct winsize){ (unsigned)message.value >> 16, message.value & 0xffff }) == 0)
        command_signal(attendant, SIGWINCH);
    return message.kind != MESSAGE_END;
}

static bool command_ended(const struct attendant *attendant)
{
    struct signalfd_siginfo heard;
    int status;

    if (read(attendant->signals, &heard, sizeof heard) != sizeof heard ||
        waitpid(attendant->child, &status, WNOHANG) != attendant->child)
        return false;
    for (int i = 0; attendant->master >= 0 && i < TERMINAL_LAST_BLOCKS && output_copy(attendant);
         i++)
        continue;
    message_send(ESCORT_FD, &(struct message){ MESSAGE_STATUS, command_status(status) });
    return true;
}

/* The child's news comes first, so that a terminal is handed over before the status. */
static void command_attend(struct attendant *attendant, bool detached)
{
    while (attendant->news >= 0)
        if (!news_hear(attendant))
            return;
    for (;;) {
        bool typing = attendant->master >= 0 && !attendant->typed_count;
        struct pollfd watches[] = {
            { ESCORT_FD, POLLIN },
            { attendant->signals, POLLIN },
            { attendant->master, POLLIN | (attendant->typed_count ? POLLOUT : 0) },
            { typing ? attendant->outside : -1, POLLIN },
        };

        poll(watches, G_N_ELEMENTS(watches), -1);
        if (watches[1].revents && command_ended(attendant))
            return;
        if (watches[0].revents && !escort_hear(attendant))
            break;
        if (watches[2].revents & ~POLLOUT && !output_copy(attendant))
            fd_close(&attendant->master);
        else if (watches[2].revents & POLLOUT || watches[3].revents)
            input_copy(attendant);
    }
    if (!detached)
        command_signal(attendant, SIGKILL);
}

static bool command_fork(struct attendant *attendant, struct message *run)
{
    int ends[2];

    if (run->fd_count == 2)
        attendant->outside = run->fds[--run->fd_count];
    if (socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) != 0)
        return false;
    attendant->child = fork();
    if (attendant->child == 0)
        init_become_command(ends[1], run);
    attendant->news = ends[0];
    close(ends[1]);
    return attendant->child > 0;
}

bool attend_main(const char *directory, struct error *err)
{
    struct attendant attendant = { .master = -1, .outside = -1 };
    AUTO_MESSAGE run = { 0 };
    sigset_t set;

    sigfillset(&set);
    sigprocmask(SIG_SETMASK, &set, NULL);
    sigemptyset(&set);
    sigaddset(&set, SIGCHLD);
    attendant.signals = signalfd(-1, &set, SFD_CLOEXEC);
    umask(022);
    if (attendant.signals < 0 || chdir(directory) != 0 || prctl(PR_SET_DUMPABLE, 0) != 0 ||
        prctl(PR_CAPBSET_DROP, CAP_SETPCAP) != 0)
        return error_errno(err, "cannot attend a command");
    while (!message_receive(ESCORT_FD, &run, err))
        poll(&(struct pollfd){ ESCORT_FD, POLLIN }, 1, -1);
    if (run.kind != MESSAGE_RUN || !run.fd_count)
        return error_set(err, ERR_INVALID, "no command came");
    if (!command_fork(&attendant, &run)) {
        fork_refused(ESCORT_FD, &run);
        return true;
    }
    message_done(&run);
    command_attend(&attendant, run.value);
    return true;
}
