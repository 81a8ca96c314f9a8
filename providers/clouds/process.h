/*
 * process.h - run one of the user's credential programs without holding up the loop.
 */
#pragma once

#include "base/future.h"

/* Gives a struct shell_result. The program is found on PATH, and no shell is involved. */
struct future *process_run(struct loop *loop, char **argv, int64_t timeout_ms);
