/*
 * cgroup.h - a box's limits on processors, memory and processes, under cgroup v1 or v2.
 *
 * A box's cgroups are named by its uid, below a place that is recorded in the site's directory
 * before it is made, so a later agent finds them wherever it runs itself. Swap counts as memory.
 * Under systemd a box gets a cgroup even with no limit, where that can take it out of the agent's
 * unit. After a failure a door is closed already.
 */
#pragma once

#include "providers/runtimes/runtime.h"

#define CGROUP_FILES_MAX 4

/* How a new process gets in. Whoever has one closes its descriptors. */
struct cgroup_door {
    int directory;               /* v2: for CLONE_INTO_CGROUP; else -1 */
    int files[CGROUP_FILES_MAX]; /* a single-threaded process joins by writing "0" to each */
    int file_count;
};

void cgroup_door_close(struct cgroup_door *door);
/* For a child that was forked outside. It only makes system calls, and sets errno. */
bool cgroup_door_enter(const struct cgroup_door *door);

/* Looks at nothing until a limit is asked for. */
struct cgroups *cgroups_new(const struct site *site);
void cgroups_free(struct cgroups *cgroups);

/* Whether the config's limits can be enforced here. ERR_UNAVAILABLE names the fix. */
bool cgroups_check(struct cgroups *cgroups, const struct box_config *config, struct error *err);
/* Makes the cgroups that the limits need, which may be none, and sets them. Can be repeated. */
bool cgroup_make(struct cgroups *cgroups, const char *uid, const struct box_config *config,
                 struct cgroup_door *door, struct error *err);
/* None is success. ERR_BUSY while a process is still leaving. */
bool cgroup_remove(struct cgroups *cgroups, const char *uid, struct error *err);
/* Once no box is left: removes what they shared. */
bool cgroups_purge(struct cgroups *cgroups, struct error *err);
