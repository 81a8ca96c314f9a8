/*
 * cgroup_tree.h - the node's cgroup hierarchies, and where in each this process may make its own.
 *
 * 1. That place, its home, is the cgroup that it runs in, so limits on the agent hold its boxes.
 * 2. But systemd kills all that is under a unit, and cannot restart one whose cgroup hands out
 *    controllers. There the home is the top for root, and the unit's slice for a user who owns it.
 * 3. A v2 cgroup cannot both hold processes and hand out controllers, so the home's processes move
 *    to a leaf of it, until hierarchy_restore().
 */
#pragma once

#include "base/error.h"

/* Not a controller: the hierarchy by which systemd knows a unit's processes. */
#define CGROUP_TRACKING "name=systemd"

struct hierarchy {
    char *top, *home; /* directories; both NULL if there is no such hierarchy */
    bool v2;
    bool outside_unit;
};

/* Of a controller or CGROUP_TRACKING. It changes nothing. */
void hierarchy_find(struct hierarchy *hierarchy, const char *controller);
void hierarchy_done(struct hierarchy *hierarchy);

/* Whether cgroups with that controller can be made in the home. ERR_UNAVAILABLE names the fix. */
bool hierarchy_check(const struct hierarchy *hierarchy, const char *controller, struct error *err);
/* v2: makes the children of a directory, which is in or below the home, have the controller. */
bool hierarchy_enable(const struct hierarchy *hierarchy, const char *directory,
                      const char *controller, struct error *err);
/* Undoes the move to a leaf, if the home has no other child. */
void hierarchy_restore(const char *home);

/* Sets errno. */
bool cgroup_file_set(const char *directory, const char *name, const char *value);
bool cgroup_file_exists(const char *directory, const char *name);
/* The names of the cgroups in it. */
GPtrArray *cgroup_children(const char *directory);
