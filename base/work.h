/*
 * work.h - a function that blocks, run on another thread so that the loop does not.
 */
#pragma once

#include "base/future.h"

/* It may touch nothing but its argument, which is its own until the future settles. */
typedef bool (*work_fn)(void *arg, struct error *err);

/* The future's value is the argument. `arg_free` is optional. The loop is one from loop_new(). */
struct future *work_start(struct loop *loop, work_fn run, void *arg, GDestroyNotify arg_free);
