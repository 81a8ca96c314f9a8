/*
 * reach.h - how the agent's `sandbox` commands reach it: straight to the socket, as who runs them.
 */
#pragma once

#include "cmd/sandbox/sandbox.h"

extern const struct reach own_agent;
