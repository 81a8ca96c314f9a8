/*
 * fault_proxy.h - wraps any transport, under the same name, and makes it misbehave by policy.
 *
 * A test reads and changes it between calls on an engine that has no worker. It serves one peer.
 */
#pragma once

#include "transports/transfer/transport.h"

struct fault_proxy {
    struct transport_ops ops; /* what an engine is given */
    const struct transport_ops *inner;

    unsigned spared_rails; /* as a mask */
    bool fails_install;
    unsigned fails_submit; /* the one with this number, from 1 */
    unsigned spoils;       /* so many completions become failures */
    int delay_ms;          /* before slices reach the transport */
    bool swallows;         /* they never do */

    unsigned submits;
    struct slice *delayed[RAILS_MAX]; /* the first that is held, and all after it are */
    int64_t due_us[RAILS_MAX];
};

void fault_proxy_init(struct fault_proxy *proxy, const struct transport_ops *inner);
