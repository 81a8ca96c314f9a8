#include "transports/transfer/lender.h"

#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <sys/socket.h>
#include <unistd.h>

#include "base/base.h"

#define PIPE_BYTES (1 << 20)

struct lender {
    int socket_fd;
    int pipe[2];
    bool works;
    size_t pending;
};

struct lender *lender_new(int socket_fd)
{
    struct lender *lender = g_new(struct lender, 1);

    *lender = (struct lender){ socket_fd, { -1, -1 } };
    lender->works = pipe2(lender->pipe, O_CLOEXEC | O_NONBLOCK) == 0 &&
                    fcntl(lender->pipe[1], F_SETPIPE_SZ, PIPE_BYTES) >= 0;
    return lender;
}

void lender_free(struct lender *lender)
{
    setsockopt(lender->socket_fd, SOL_SOCKET, SO_LINGER, &(struct linger){ .l_onoff = 1 },
               sizeof(struct linger));
    close(lender->pipe[0]);
    close(lender->pipe[1]);
    g_free(lender);
}

bool lender_works(const struct lender *lender)
{
    return lender->works;
}

size_t lender_take(struct lender *lender, const struct iovec *parts, size_t count)
{
    ssize_t taken = vmsplice(lender->pipe[1], parts, count, SPLICE_F_NONBLOCK);

    lender->works = taken > 0;
    lender->pending += MAX(taken, 0);
    return MAX(taken, 0);
}

size_t lender_pending(const struct lender *lender)
{
    return lender ? lender->pending : 0;
}

/* splice() has no MSG_NOSIGNAL, and the program's handling of SIGPIPE is not a library's to set. */
ssize_t lender_send(struct lender *lender)
{
    sigset_t broken_pipe, before;
    ssize_t sent;
    int failure;

    sigemptyset(&broken_pipe);
    sigaddset(&broken_pipe, SIGPIPE);
    pthread_sigmask(SIG_BLOCK, &broken_pipe, &before);
    sent =
        splice(lender->pipe[0], NULL, lender->socket_fd, NULL, lender->pending, SPLICE_F_NONBLOCK);
    failure = errno;
    if (sent < (ssize_t)lender->pending && !sigismember(&before, SIGPIPE))
        sigtimedwait(&broken_pipe, NULL, &(struct timespec){ 0 });
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    lender->pending -= MAX(sent, 0);
    errno = failure;
    return sent;
}
