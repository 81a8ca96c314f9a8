/*
 * spawner.h - the small process that inits are copies of, so that they hold nothing of the agent's
 * and cost no exec. It reads MESSAGE_START on standard input, and ends when that does.
 */
#pragma once

#include "base/error.h"

/* `gpuprov-agent spawner DIRECTORY`, which is only where it waits. */
bool spawner_main(const char *directory, struct error *err);

struct init_ops;
bool spawner_serve(const char *directory, const struct init_ops *ops, struct error *err);
