/*
 * rdma_rails.h - a channel's rails: building them with the twin, and tearing them down.
 */
#pragma once

#include "transports/transfer/rdma_queue.h"

/* A transport's state. */
struct rdma {
    struct rdma_host *host;
    GPtrArray *channels;
    GThreadPool *retired; /* frees the queues that are pushed to it */
};

enum rdma_phase {
    RDMA_DOWN,
    RDMA_OFFERED,    /* the leader waits for the answer */
    RDMA_CONNECTING, /* the kernel finds the other end */
    RDMA_PROBING,    /* the leader probes, and the follower waits for its verdict */
    RDMA_UP,
};

struct rdma_rail {
    struct channel *channel;
    unsigned number;
    enum rdma_phase phase;
    uint32_t attempt; /* counted by the leader, so that a late answer is known as one */
    struct rdma_pair ports;
    struct rdma_port port; /* this end's, as the other end was told of it */
    struct rdma_route route;
    struct rdma_endpoint endpoint;
    struct rdma_queue *queue; /* NULL when it is down */
    char why[320];            /* of the last failure */
};

/* A channel's state. */
struct rdma_rails {
    struct rdma_rail each[RAILS_MAX];
    unsigned count; /* known only to the leader */
    bool settled;
    int timer_fd; /* bounds the first probes, or -1 */
};

static inline struct rdma_rail *rdma_rail_of(const struct channel *channel, unsigned number)
{
    return &((struct rdma_rails *)channel->state)->each[number];
}

/* As in struct transport_ops. */
void rdma_rails_connect(struct channel *channel);
void rdma_rails_disconnect(struct channel *channel);
bool rdma_rails_message(struct channel *channel, const void *data, size_t size);
void rdma_rails_poll(struct channel *channel, unsigned number);
void rdma_rails_reset(struct channel *channel, unsigned number);
void rdma_rails_revive(struct channel *channel, unsigned number);

/* In any phase. Stops the queue at once, and tells the runtime. */
void rdma_rail_fail(struct rdma_rail *rail, const char *why);
/* A port of this host has changed: fails the channel's rails that it no longer carries. */
void rdma_rails_check_port(struct channel *channel, unsigned place);
