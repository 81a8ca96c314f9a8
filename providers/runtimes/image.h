/*
 * image.h - from what a template names to an unpacked root.
 *
 * A source is IMAGE_HOST or an absolute path: a directory, an OCI layout, or an OCI, Docker or
 * plain archive. A registry's image becomes an OCI layout on the controller first (registry.h).
 */
#pragma once

#include "providers/runtimes/runtime.h"

/*
 * "sha256:..." of what a source holds, which the caller frees. It reads as little as it can, and
 * with a cache directory, which may be NULL, an unchanged source is not read again. It blocks.
 */
char *image_digest(const char *source, const char *cache, struct error *err);

/*
 * Unpacks a source into a directory that does not exist yet, off the loop. Every digest is checked.
 * An entry that points outside the root is ERR_INVALID. A failure may leave the directory behind.
 * The root has the mount points, resolv.conf and hosts that every box needs. It is durable.
 */
struct future *root_build(const struct site *site, const char *source, const char *directory);
struct root *root_load(const char *directory, struct error *err);
void root_free(struct root *root);
DEFINE_AUTO(root)
