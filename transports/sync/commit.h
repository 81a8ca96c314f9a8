/*
 * commit.h - give finished files their names, in order, on a thread of their own.
 *
 * Files are taken in groups: flushed to the disk, renamed, and the directories flushed. So after a
 * crash or a power cut a name holds the old content or the new, and one flush serves many files.
 */
#pragma once

#include "transports/sync/disk.h"

struct commit;

/* With add_only, a name that has been taken meanwhile is a failure. */
struct commit *commit_new(struct failures *failures, bool add_only);
/* Finishes what it has been given. */
void commit_free(struct commit *commit);
/* The directory must be open. Takes `fd`, which is the file's, or -1 if that has been closed. */
void commit_file(struct commit *commit, struct dir *dir, const struct temp_name *temp,
                 const char *name, int fd);
/* Sets the mode and time of an open directory, after the files before it have their names. */
void commit_directory(struct commit *commit, struct dir *dir, mode_t mode, struct timespec mtime);
void commit_wait(struct commit *commit);
