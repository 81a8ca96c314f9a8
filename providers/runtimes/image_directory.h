/*
 * image_directory.h - files of this machine as the entries of a tree.
 *
 * Links under the top are not followed, and other file systems are not entered. What the owner of
 * the top owns counts as root's, so a directory is the same image whoever made it.
 */
#pragma once

#include "providers/runtimes/image_tree.h"

/* Lent for one visit. */
struct found {
    struct tree_entry entry;
    struct stat status;
    int parent;
    const char *name;
};

typedef bool (*found_fn)(void *arg, const struct found *found, struct error *err);

/*
 * Visits a path and all under it, sorted, parents first, with paths that start at `as`. With
 * `public_only` it passes over what not everybody may read.
 */
bool directory_each(const char *path, const char *as, bool public_only, found_fn visit, void *arg,
                    struct error *err);
bool directory_copy(const char *path, const char *as, bool public_only, struct tree *tree,
                    struct error *err);
/* A regular file, for reading, or -1. */
int found_open(const struct found *found, struct error *err);
