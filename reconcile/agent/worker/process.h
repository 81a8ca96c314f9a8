/*
 * process.h - the process that holds one link's engine. It answers the link calls on its standard
 * input, which is a socket, and ends when that does.
 */
#pragma once

#include "reconcile/agent/account.h"

/*
 * Starts one from the agent's program, with relative paths starting at `work`. Returns its pid and
 * the socket, or -1. The environment and the account may be NULL, for this process's.
 */
pid_t worker_spawn(const char *program, const char *work, char **env, const struct account *account,
                   int *fd, struct error *err);
bool worker_main(const char *work, struct error *err);
