/*
 * image_tree.h - writes entries that nobody trusts under one directory, and nowhere else.
 *
 * 1. The top is "/" to every name and symbolic link. One that climbs above it, or leads through a
 *    link to nothing, is ERR_INVALID.
 * 2. No device node, set-user-ID or set-group-ID file, or extended attribute is made.
 * 3. Directories stay open to their owner until tree_finish(), so their modes hinder nobody.
 * 4. It blocks, and uses neither the working directory nor the umask, so any thread can run it.
 */
#pragma once

#include <sys/stat.h>

#include "providers/runtimes/runtime.h"

#define TREE_DEPTH_MAX 128

struct tree;

struct tree_entry {
    const char *path;
    const char *target; /* of a symbolic link, or of a hard one, whose mode has no type */
    mode_t mode;
    int64_t uid, gid, size;
    struct timespec mtime;
    /* A regular file is the one at this path, on the same file system, or else what fill writes. */
    const char *staged;
    bool (*fill)(void *arg, int fd, struct error *err);
    void *arg;
};

/* The directory must exist, and be empty. */
struct tree *tree_open(const char *directory, const struct id_map *ids, struct error *err);
void tree_free(struct tree *tree);
DEFINE_AUTO(tree)

/* Makes missing parents, and replaces what was there, except that a directory stays for another. */
bool tree_add(struct tree *tree, const struct tree_entry *entry, struct error *err);
bool tree_add_text(struct tree *tree, const char *path, const char *text, struct error *err);
/* Leaves a directory that is there as it is. With `follow`, a link to one will do. */
bool tree_need_directory(struct tree *tree, const char *path, mode_t mode, bool follow,
                         struct error *err);
/* Until the next call, entries are a layer: its whiteouts hide what was added before it. */
void tree_set_layer(struct tree *tree, bool layer);
/* Gives directories their modes and times, and makes it all durable. Nothing is added afterwards.
 */
bool tree_finish(struct tree *tree, struct error *err);
