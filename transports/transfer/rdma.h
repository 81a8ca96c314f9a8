/*
 * rdma.h - one-sided reads and writes on reliable connections, over every usable pair of ports.
 */
#pragma once

#include "transports/transfer/transport.h"

extern const struct transport_ops rdma_transport;
