/*
 * image_rig.h - images made from lists of entries, and roots described as text.
 *
 * An entry is "a/" for a directory, "a=text" for a file, "a->b" for a symbolic link, "a=>b" for a
 * hard one, "a|" for a pipe or "a#" for a device. " MODE" or " MODE OWNER" may follow. A list has
 * them between semicolons. Paths are relative to the test's directory.
 */
#pragma once

#include "base/json.h"
#include "providers/runtimes/image.h"

#define RIG_MTIME 1700000000

enum packing {
    PACK_PLAIN,
    PACK_GZIP,
    PACK_ZSTD
};

GBytes *rig_tar(const char *entries);
GBytes *rig_compress(GBytes *data, enum packing packing);
/* Absolute. It lasts as long as the program. */
const char *rig_path(const char *name);
/* Both make the parents. */
void rig_write(const char *name, GBytes *data);
void rig_write_text(const char *name, const char *text);
/* Archives the files of a directory, given between semicolons, in that order; NULL is all. */
void rig_archive(const char *directory, const char *names, enum packing packing, const char *to);

/* These store blobs in a layout, and give a descriptor that the caller puts. */
json_object *rig_blob(const char *layout, const char *type, GBytes *data);
/* The layers end in NULL, and take each packing in turn. `config` is JSON, or NULL. */
json_object *rig_image(const char *layout, const char *const *layers, const char *config);
/* Takes the descriptors, which end in NULL. It becomes the layout's index.json too. */
json_object *rig_index(const char *layout, json_object *const *descriptors);
/* Gives the descriptor back, with a platform. NULL is this machine's processor. */
json_object *rig_platform(json_object *descriptor, const char *os, const char *architecture);
/* A layout of one image. */
void rig_layout(const char *layout, const char *const *layers, const char *config);
/* The name of a descriptor's blob under a layout, which lasts as long as the program. */
const char *rig_blob_name(const char *layout, const json_object *descriptor);

/* Builds and loads a root, in a new directory each time. The source is a name or IMAGE_HOST. */
struct root *rig_root(const char *source, struct error *err);
/* What a directory holds, as a sorted list of entries, less what every root is given. */
char *rig_list(const char *directory);
/* Both build a root. */
void assert_root(const char *source, const char *entries);
void assert_refused(const char *source, const char *message);
