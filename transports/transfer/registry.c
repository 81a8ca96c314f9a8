/*
 * registry.c - the parts that a shipped engine is made of.
 */
#include "transports/transfer/transport.h"

static const struct engine_parts shipped = {
    .transports = { &shm_transport, &tcp_transport },
};

struct gpt_engine *gpt_open(const struct gpt_settings *settings)
{
    return engine_open(settings, &shipped);
}
