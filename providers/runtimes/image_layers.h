/*
 * image_layers.h - layers from a store into a tree, in order, each read once and checked.
 */
#pragma once

#include "providers/runtimes/image_store.h"

struct layer {
    const struct stored *file;
    const char *digest;  /* of the file; NULL if the image gives none */
    const char *diff_id; /* of the file once it is decompressed */
};

/* `scratch` is a private directory on the tree's file system. */
bool layers_unpack(struct store *store, const struct layer *layers, size_t count, struct tree *tree,
                   const char *scratch, struct error *err);
