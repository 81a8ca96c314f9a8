/*
 * image_source.h - what a path holds: a root's files as they are, or an image in layers.
 */
#pragma once

#include "base/json.h"
#include "providers/runtimes/image_tree.h"

/*
 * Adds a source's files to a tree, and gives the "config" object of its configuration, which is
 * empty if it has none. `scratch` is a private directory on the tree's file system.
 */
json_object *source_unpack(const char *path, struct tree *tree, const char *scratch,
                           struct error *err);
/* The digest of the metadata that names all of an image. True and NULL if the source has none. */
bool source_image_digest(const char *path, char **digest, struct error *err);
