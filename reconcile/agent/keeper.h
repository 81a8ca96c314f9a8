/*
 * keeper.h - the process that runs one setup script, keeps its log and records how it ended.
 *
 * 1. It needs nothing more of the agent, and so outlives it.
 * 2. It holds the lock on the status file for exactly as long as the script runs.
 * 3. The status overwrites blanks that were already there, so a full disk cannot lose it.
 * 4. On SIGTERM it ends all that the script started, and records nothing.
 */
#pragma once

#include "reconcile/agent/agent.h"

#define KEEPER_NO_STATUS "   \n"

/* The script and a blank status are in place. It returns once the lock is held. */
bool keeper_start(struct agent *agent, struct error *err);
