/*
 * storage.h - a box's own files: the writable layer over its root, and the limit on its size.
 */
#pragma once

#include "providers/runtimes/runtime.h"

/* boxes/UID under the site's directory, or a name in it. The caller frees it. */
char *box_path(const struct site *site, const char *uid, const char *name);
/* Removes a tree that boxes or images wrote, whatever its modes and depth, off the loop. */
struct future *storage_remove(const struct site *site, const char *path);
