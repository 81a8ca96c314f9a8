/*
 * sandbox_types.h - the field types that only templates and sandboxes have.
 */
#pragma once

#include "spec/sandbox.h"
#include "spec/type.h"

extern const struct type type_command;    /* GPtrArray of words, never expanded */
extern const struct type type_inner_path; /* char *: absolute, with no empty part, `.` or `..` */
extern const struct type type_mounts;     /* GPtrArray of struct mount_spec, sorted by dest */
extern const struct type type_image;      /* char *: as struct template_spec says */
extern const struct type type_network;    /* struct network_spec * */

/* Each is an int64_t, and takes 0 or `none` besides what its field's bounds allow. */
extern const struct type type_cpus; /* in thousandths */
extern const struct type type_size_limit;
extern const struct type type_count_limit;

extern const struct schema mount_schema;
