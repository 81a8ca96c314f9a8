/*
 * socket.c - numeric addresses, and TCP sockets set up for the data path.
 */
#include <arpa/inet.h>
#include <errno.h>
#include <netinet/tcp.h>
#include <string.h>
#include <unistd.h>

#include "transports/transfer/runtime.h"

bool address_parse(const char *text, int64_t port, struct sockaddr_storage *address)
{
    struct sockaddr_in *v4 = (struct sockaddr_in *)address;
    struct sockaddr_in6 *v6 = (struct sockaddr_in6 *)address;

    memset(address, 0, sizeof *address);
    if (port < 0 || port > UINT16_MAX) {
        refuse(GPT_INVALID, "%" G_GINT64_FORMAT " is not a port", port);
    } else if (inet_pton(AF_INET, text, &v4->sin_addr) == 1) {
        v4->sin_family = AF_INET;
        v4->sin_port = htons(port);
    } else if (inet_pton(AF_INET6, text, &v6->sin6_addr) == 1) {
        v6->sin6_family = AF_INET6;
        v6->sin6_port = htons(port);
    } else {
        refuse(GPT_INVALID, "\"%s\" is not a numeric IPv4 or IPv6 address", text);
    }
    return address->ss_family != AF_UNSPEC;
}

/* Both families keep it in the same place. */
static unsigned address_port(const struct sockaddr_storage *address)
{
    struct sockaddr_in v4;

    memcpy(&v4, address, sizeof v4);
    return ntohs(v4.sin_port);
}

char *address_text(const struct sockaddr_storage *address)
{
    char host[INET6_ADDRSTRLEN] = "";

    if (address->ss_family == AF_INET)
        inet_ntop(AF_INET, &((const struct sockaddr_in *)address)->sin_addr, host, sizeof host);
    else
        inet_ntop(AF_INET6, &((const struct sockaddr_in6 *)address)->sin6_addr, host, sizeof host);
    return g_strdup_printf("%s port %u", host, address_port(address));
}

bool address_is_loopback(const struct sockaddr_storage *address)
{
    if (address->ss_family == AF_INET)
        return ntohl(((const struct sockaddr_in *)address)->sin_addr.s_addr) >> 24 ==
               IN_LOOPBACKNET;
    return IN6_IS_ADDR_LOOPBACK(&((const struct sockaddr_in6 *)address)->sin6_addr);
}

static void set_option(int fd, int level, int name, int value)
{
    setsockopt(fd, level, name, &value, sizeof value);
}

/* Accepted sockets inherit all of this. Buffer sizes are left to the kernel, which fits them to the
 * path, and would stop if they were set. */
static int socket_new(int family)
{
    int fd = socket(family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);

    if (fd < 0)
        return -1;
    set_option(fd, IPPROTO_TCP, TCP_NODELAY, 1);
    /* The kernel notices an idle peer that has vanished, without waking this process. */
    set_option(fd, SOL_SOCKET, SO_KEEPALIVE, 1);
    set_option(fd, IPPROTO_TCP, TCP_KEEPIDLE, 10);
    set_option(fd, IPPROTO_TCP, TCP_KEEPINTVL, 5);
    set_option(fd, IPPROTO_TCP, TCP_USER_TIMEOUT, SECONDS(30));
    /* BBR's pacing costs a fast, short path much of its speed. Not everybody may choose. */
    setsockopt(fd, IPPROTO_TCP, TCP_CONGESTION, "cubic", strlen("cubic"));
    return fd;
}

static int close_keeping_errno(int fd)
{
    int failure = errno;

    close(fd);
    errno = failure;
    return -1;
}

int socket_listen(const struct sockaddr_storage *address, uint32_t *port)
{
    struct sockaddr_storage bound = { 0 };
    int fd = socket_new(address->ss_family);

    if (fd < 0)
        return -1;
    set_option(fd, SOL_SOCKET, SO_REUSEADDR, 1);
    if (bind(fd, (const struct sockaddr *)address, sizeof *address) < 0 ||
        listen(fd, SOMAXCONN) < 0 ||
        getsockname(fd, (struct sockaddr *)&bound, &(socklen_t){ sizeof bound }) < 0)
        return close_keeping_errno(fd);
    *port = address_port(&bound);
    return fd;
}

int socket_dial(const struct sockaddr_storage *address)
{
    int fd = socket_new(address->ss_family);

    if (fd >= 0 && connect(fd, (const struct sockaddr *)address, sizeof *address) < 0 &&
        errno != EINPROGRESS)
        return close_keeping_errno(fd);
    return fd;
}

int socket_accept(int listen_fd)
{
    return accept4(listen_fd, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
}
