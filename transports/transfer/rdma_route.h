/*
 * rdma_route.h - which port talks to which, and by what address. Nothing here touches a device.
 */
#pragma once

#include "base/error.h"

#define RDMA_PORTS_MAX 16
#define RDMA_GIDS_MAX 16
#define RDMA_GID_BYTES 16

#define RDMA_NOTHING_IN_COMMON                                                                     \
    "the two ends have no kind of address in common: they need one InfiniBand subnet, or the "     \
    "same versions of RoCE and IP"

struct rdma_gid {
    uint8_t bytes[RDMA_GID_BYTES]; /* on RoCE, an IPv6 address or an IPv4 address mapped into one */
    uint8_t index;
    uint8_t type;        /* enum ibv_gid_type */
    uint8_t subnet_bits; /* of all 128 */
    uint8_t unused;
};

/* A port at one moment. Peers exchange it as it is, so it has no padding. */
struct rdma_port {
    char name[32];
    uint16_t lid;
    uint8_t device; /* its place among its host's devices */
    uint8_t number;
    uint8_t active;
    uint8_t mtu;       /* enum ibv_mtu */
    uint8_t reads_max; /* in flight on a queue pair, either way */
    uint8_t gid_count;
    uint32_t message_bytes_max;
    uint32_t megabits_per_second;
    struct rdma_gid gids[RDMA_GIDS_MAX];
};

struct rdma_ports {
    uint32_t count;
    struct rdma_port each[RDMA_PORTS_MAX];
};

/* What two ports agree on. */
struct rdma_route {
    struct rdma_gid local, remote;
    uint16_t remote_lid;
    uint8_t mtu;
    uint8_t reads_max;
    uint32_t message_bytes_max;
};

struct rdma_pair {
    unsigned local, remote; /* places in each end's rdma_ports */
};

/* Whether a description that came from a peer is safe to use. */
bool rdma_port_is_valid(const struct rdma_port *port);
/* When the table is full, the least useful address makes way. */
void rdma_port_add_gid(struct rdma_port *port, const struct rdma_gid *gid);

/* Both ends find the same route from the same two ports, if exactly one of them `leads`. */
bool rdma_route_find(const struct rdma_port *local, const struct rdma_port *remote, bool leads,
                     struct rdma_route *route, struct error *err);
/* As in "RoCE v2, GID 3, 192.0.2.1, MTU 4096". The caller frees it. */
char *rdma_route_text(const struct rdma_port *local, const struct rdma_route *route);

/* Fills in the pairs worth probing, the most promising first, and returns how many. */
unsigned rdma_pair_ports(const struct rdma_ports *local, const struct rdma_ports *remote,
                         struct rdma_pair pairs[RDMA_PORTS_MAX]);
