/*
 * storage.h - a box's own files: the writable layer over its root, and the limit on its size.
 *
 *   no limit            upper/ in the box's directory. fsync does nothing until storage_sync().
 *   a limit, as root    an ext4 image there, on a loop device that goes with its last mount.
 *   a limit, otherwise  a tmpfs, filled from upper/ and copied back by storage_save().
 */
#pragma once

#include "providers/runtimes/runtime.h"

/* In the box's directory, after storage_mount(): its root; with a limit, an empty /dev/shm. */
#define STORAGE_ROOT "root"
#define STORAGE_SHM "disk/shm"

struct layer {
    const char *lower; /* the root's path */
    bool in_place;
    int64_t disk;
    struct id_map ids;
};

/* boxes/UID under the site's directory, or a name in it. The caller frees it. */
char *box_path(const struct site *site, const char *uid, const char *name);
/* Makes that directory, unless it is there. */
bool storage_make(const struct site *site, const char *uid, struct error *err);
/* While a box that is to be removed is dying: removes the few things that it cannot add to. */
void storage_thin(const struct site *site, const char *uid);
/* Removes a tree that boxes or images wrote, whatever its modes and depth, off the loop. */
struct future *storage_remove(const struct site *site, const char *path);
/* The same, blocking. A missing tree is success, and a mount in it is an error. */
bool storage_remove_now(const char *path, struct error *err);

/* Whether the site can hold such a box's files. ERR_UNAVAILABLE names the fix. */
bool storage_check(const struct site *site, const struct box_config *config, struct error *err);
/* Whether it needs storage_save(), by a process that outlives the box. */
bool storage_in_memory(const struct layer *layer);
/* The size for a tmpfs on /dev/shm, or 0 if that is to be STORAGE_SHM. */
int64_t storage_shm_bytes(const struct box_config *config);

/*
 * These two block. They are for a process whose working directory is the box's, in a private mount
 * namespace: root, or else root of a user namespace. Its mounts go with that namespace.
 */
bool storage_mount(const struct layer *layer, struct error *err);
/* Once the box has ended. It replaces the last copy whole and durably, or not at all. */
bool storage_save(struct error *err);

/* Makes the files of a box that has ended durable, off the loop. None is success. */
struct future *storage_sync(const struct site *site, const char *uid);
