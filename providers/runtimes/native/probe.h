/*
 * probe.h - whether this node lets us make a box's namespaces, and if not, what to do about it.
 */
#pragma once

#include "providers/runtimes/runtime.h"

/* Tries, in a child that is gone when it returns. ERR_UNAVAILABLE names the fix. */
bool namespaces_probe(const struct id_map *ids, struct error *err);
/* The same error, from errno after a failure to make or use one. Returns false. */
bool namespaces_refused(struct error *err);
/* The same again, from the node's settings under a directory that is /proc/sys but in tests. */
bool namespaces_explain(const char *settings, int cause, struct error *err);

/* Makes an ordinary user root of the user namespace that this process was born in. Sets errno. */
bool ids_map_self(const struct id_map *ids);
