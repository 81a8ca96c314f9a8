/*
 * setup.h - where the latest setup stands, as its files tell it.
 *
 *   the keeper's lock is held       running
 *   a status is recorded            succeeded or failed
 *   neither                         never run, which includes one that was cut short
 */
#pragma once

#include "base/json.h"

/* { "digest", "state", "status" }, which the caller puts, or NULL if it has never run. */
json_object *setup_describe(const char *home);
bool setup_is_running(const char *home);

/* The log's last lines as valid UTF-8, which the caller frees. */
char *setup_log_tail(const char *home);
