/*
 * egress_greeting.h - the host that a stream's first bytes name, in TLS or HTTP/1.
 */
#pragma once

#include "base/base.h"

enum greeting {
    GREETING_UNFINISHED,
    GREETING_AGREES, /* or names no host */
    GREETING_DIFFERS,
};

enum greeting greeting_judge(const char *data, size_t length, const char *name);
