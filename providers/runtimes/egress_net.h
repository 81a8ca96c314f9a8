/*
 * egress_net.h - the kernel's side of egress: a box's network namespace, and the node's routes.
 */
#pragma once

#include <netinet/in.h>

#include "base/future.h"

/* In the box. Programs that see no address but loopback conclude that there is no network. */
#define NET_BOX_ADDRESS "198.18.0.1"

enum door_socket {
    DOOR_DNS,
    DOOR_TCP4, /* what these accept has, as its own name, the address that the box dialled */
    DOOR_TCP6, /* -1 on a kernel without IPv6 */
    DOOR_SOCKETS,
};

/*
 * Sends a namespace's TCP to the door, off the loop. It takes the descriptor, and can be repeated.
 * Gives a struct door, which holds no port yet and so is in nobody's way.
 */
struct future *door_make(struct loop *loop, int net_fd);
struct door;
/* Hands over the sockets, which are then bound and do not block. */
bool door_open(struct door *door, int fds[DOOR_SOCKETS], struct error *err);

/* Whether the node's routes lead to some other machine. */
bool net_is_elsewhere(const struct in6_addr *address);
