/*
 * gpus.h - the node's GPUs, as nvidia-smi lists them. A static program cannot load NVML.
 */
#pragma once

#include "reconcile/agent/agent.h"

/* Both are lent. The array holds { "name", "memory_mib" }; a fault says why it may be short. */
typedef void gpus_found(struct agent *agent, struct rpc_request *request, json_object *params,
                        json_object *gpus, const char *fault);

/* Goes on with a call once the GPUs are known, perhaps at once, unless its caller has gone. */
void gpus_find(struct agent *agent, struct rpc_request *request, json_object *params,
               gpus_found *found);
