/*
 * doctor.h - whether this machine and the user's accounts are fit for use. It changes nothing.
 *
 * A check fails if what it found would stop the spec, or with no spec any use. Otherwise it warns.
 */
#pragma once

#include "reconcile/kind.h"

struct examination {
    const struct registry *registry;
    struct spec *spec; /* unchecked, or NULL */
    const char *home;
    int64_t timeout_ms; /* for the clouds */
};

/* Adds objects with kind, name, state and detail to the array. False if any check failed. */
bool doctor_examine(const struct examination *examination, json_object *checks);
