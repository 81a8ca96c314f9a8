/*
 * inside_calls.h - the methods that work inside a sandbox. docs/sandbox-api.md describes each.
 *
 * One that streams first writes no bytes, which tells its front that it has been accepted.
 */
#pragma once

#include "reconcile/sandbox/manager.h"

manager_method inside_exec, inside_input, inside_signal, inside_resize, inside_run, inside_read,
    inside_write, inside_pack, inside_unpack, inside_processes, inside_logs;
