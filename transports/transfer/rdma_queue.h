/*
 * rdma_queue.h - one end of a reliable connection: a queue pair and its completions.
 *
 *   new -> connect -> (at one end) probe -> post and poll -> fence -> free
 *
 * A queue is connected once. A rail that comes back gets a new one.
 */
#pragma once

#include "transports/transfer/rdma_memory.h"

/* About what a device locks in memory for one queue. */
#define RDMA_QUEUE_LOCKED_BYTES (256 << 10)

/* What the other end needs to know of a queue. It is sent as it is. */
struct rdma_endpoint {
    uint64_t probe_address;
    uint32_t probe_key;
    uint32_t number;
    uint32_t first_sequence;
    uint32_t unused;
};

struct rdma_queue;

struct rdma_queue *rdma_queue_new(const struct rdma_host *host, const struct rdma_port *port,
                                  struct rdma_endpoint *endpoint, struct error *err);
/* Runs in a thread, because the kernel waits a second for a RoCE neighbour that is not there. */
bool rdma_queue_connect(struct rdma_queue *queue, const struct rdma_route *route,
                        const struct rdma_endpoint *remote, unsigned remote_device,
                        struct error *err);
/* Readable when connecting has ended. */
int rdma_queue_connect_fd(const struct rdma_queue *queue);
/* True once, when it has. If it failed, err is set. */
bool rdma_queue_connect_ended(struct rdma_queue *queue, struct error *err);

/* On return nothing that was started at either end touches this end's memory. */
void rdma_queue_fence(struct rdma_queue *queue);
/* May block for as long as packets of the queue are stuck in the kernel. Accepts NULL. */
void rdma_queue_free(struct rdma_queue *queue);
DEFINE_AUTO(rdma_queue)

/* How many slices may be pending. */
unsigned rdma_queue_depth(const struct rdma_queue *queue);

/* These three return false when the queue has failed, after which it is only fenced and freed. */
bool rdma_queue_probe(struct rdma_queue *queue, struct error *err);
bool rdma_queue_post(struct rdma_queue *queue, struct slice *const *slices, size_t count,
                     struct error *err);
/* Sets the status of the slices that have ended, and advances the probe. */
bool rdma_queue_poll(struct rdma_queue *queue, struct error *err);

/* The check that the probe is at, as in "a small write", or NULL once all have passed. */
const char *rdma_queue_checking(const struct rdma_queue *queue);

/* After arming, the descriptor is readable from the next completion until it is drained. */
int rdma_queue_fd(const struct rdma_queue *queue);
bool rdma_queue_arm(struct rdma_queue *queue);
void rdma_queue_drain(struct rdma_queue *queue);
