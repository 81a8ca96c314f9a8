/*
 * tar.h - a file or tree as a tar stream, and back, for either end of a copy. Both block.
 *
 * 1. Regular files, directories and symbolic links travel, with permissions but no owner.
 * 2. An archive is not trusted: nothing is written outside the destination or through a link, and
 *    no file gets more permissions than the umask leaves, or a set-id bit.
 * 3. A file is replaced whole or not at all.
 *
 * A missing path is ERR_GONE, a full disk ERR_QUOTA, and a bad archive ERR_INVALID.
 */
#pragma once

#include "base/error.h"

/* The name that a path has in its archive, which the caller frees. It is "." for `dir/.` and `/`.
 */
char *tar_name(const char *path);
bool tar_pack(const char *path, int output, struct error *err);
/*
 * Under the path if that is a directory, and otherwise as the path. It reads the input to its end.
 * With a name, from tar_name(), an archive that holds anything else at its top is refused.
 */
bool tar_unpack_at(int input, const char *path, const char *name, struct error *err);
