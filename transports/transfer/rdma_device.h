/*
 * rdma_device.h - this host's RDMA devices, and what their ports look like now.
 */
#pragma once

#include <infiniband/verbs.h>

#include "transports/transfer/rdma_route.h"

struct rdma_device {
    struct ibv_context *context; /* its async_fd does not block */
    struct ibv_pd *domain;
    struct ibv_device_attr limits;
    int numa_node; /* -1 if it is not known */
};

struct rdma_host {
    unsigned count;
    struct rdma_device devices[RDMA_PORTS_MAX];
    struct rdma_ports ports; /* as rdma_host_refresh() last saw them */
};

/* Opens the devices that have reliable connections. With none, the error says why of each. */
struct rdma_host *rdma_host_new(struct error *err);
void rdma_host_free(struct rdma_host *host);
/* Looks at a port again. One that cannot be queried counts as down. */
const struct rdma_port *rdma_host_refresh(struct rdma_host *host, unsigned place);

/* Of the device with this folder in sysfs, or -1. */
int rdma_numa_node(const char *folder);
