/*
 * image_manifest.h - the documents of an image, by the OCI image specification, which Docker's
 * schema 2 agrees with. Errors are ERR_INVALID.
 */
#pragma once

#include "base/json.h"

#define IMAGE_DOCUMENT_BYTES_MAX MIB(4)
#define IMAGE_LAYERS_MAX 256
#define IMAGE_INDEXES_MAX 4 /* one inside another */

#define SEVERAL_IMAGES "it holds several images, and nothing says which to use; save one alone"
#define TOO_MANY_INDEXES "its indexes nest deeper than the limit of " G_STRINGIFY(IMAGE_INDEXES_MAX)

bool document_is_index(const json_object *document);
/*
 * Lends the descriptor of the image for a processor, as uname names it. Of several that fit, a
 * platform index means the first; in a layout's own index, which is `strict`, they are an error.
 */
json_object *index_choose(const json_object *index, const char *machine, bool strict,
                          struct error *err);
/* Afterwards its "config" and each of its "layers" has a valid "digest" and "size". */
bool manifest_check(const json_object *manifest, struct error *err);
bool layers_check_count(size_t count, struct error *err);
/* Whether a configuration is for the processor, with a valid digest for each of the layers. */
bool config_check(const json_object *config, const char *machine, size_t layers, struct error *err);
const char *config_diff_id(const json_object *config, size_t layer);
/* Where a layout keeps a blob. The caller frees it. */
char *blob_name(const char *digest);
