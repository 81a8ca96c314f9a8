/*
 * future.h - the result of work that is still under way.
 *
 * 1. A function that returns a future gives the caller one reference, and the producer keeps its
 *    own until it settles the future. Dropping a future does not stop the work.
 * 2. Every future settles exactly once; at the latest with ERR_CANCELLED, when its source closes.
 * 3. Callbacks run from the loop, never from inside the call that settles or registers them.
 */
#pragma once

#include "base/loop.h"

struct future;
typedef void (*future_fn)(struct future *future, void *arg);

struct future *future_new(struct loop *loop);
/* One that has failed already. */
struct future *future_failed(struct loop *loop, const struct error *err);
struct future *future_ref(struct future *future);
/* Drops a reference. */
void future_free(struct future *future);
DEFINE_AUTO(future)

/* Both give up the producer's reference. The value lives as long as the future. */
void future_resolve(struct future *future, void *value, GDestroyNotify value_free);
void future_reject(struct future *future, const struct error *err);

/* Calls back once the future has settled, and keeps it alive until then. */
void future_then(struct future *future, future_fn callback, void *arg);
/* Turns the loop until the future settles, and returns whether it succeeded. */
bool future_wait(struct future *future, struct error *err);

bool future_settled(const struct future *future);
/* NULL unless it failed. */
const struct error *future_error(const struct future *future);
void *future_value(const struct future *future);
