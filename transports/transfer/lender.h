/*
 * lender.h - send memory without copying it: its pages are lent to the socket, through a pipe.
 *
 * The kernel reads them until the peer has them, so they must stay as they are until it says so.
 */
#pragma once

#include <stdbool.h>
#include <sys/uio.h>

/* For a TCP socket that does not block. */
struct lender *lender_new(int socket_fd);
/* Just before the socket is closed, which then drops what it has not sent. */
void lender_free(struct lender *lender);
/* False if the kernel has refused, and memory must be copied as usual. */
bool lender_works(const struct lender *lender);

/* Returns how many bytes it took. */
size_t lender_take(struct lender *lender, const struct iovec *parts, size_t count);
/* Taken and not yet sent. Accepts NULL. */
size_t lender_pending(const struct lender *lender);
/* Like send(). */
ssize_t lender_send(struct lender *lender);
