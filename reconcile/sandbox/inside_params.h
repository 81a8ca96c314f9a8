/*
 * inside_params.h - the params of a method, as a table.
 */
#pragma once

#include "reconcile/sandbox/call.h"

struct param {
    const char *name;
    json_type type;
    bool needed;
    bool bytes; /* a string that may hold NUL */
};

/* The table ends in a row with no name. False means that the call has been refused. */
bool inside_params_check(struct call *call, const struct param *table);
