/*
 * inside_exec.h - what `run` needs of `exec`.
 */
#pragma once

#include "reconcile/sandbox/call.h"

/* Whether a param is one of those that describe exec's command. */
bool exec_takes(const char *name);
/* Whether such params make a command, whatever `id` is. If not, the call has been refused. */
bool exec_check(struct call *call);
