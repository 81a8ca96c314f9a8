/*
 * fingerprint.h - whether a tree has changed, told without reading its files.
 */
#pragma once

#include "base/base.h"

/*
 * Covers the name, mode, size and time of all that a sync with `gitignore` and that one exclude,
 * which may be NULL, would copy. What cannot be read is left to the sync. The caller frees it.
 */
char *tree_fingerprint(const char *path, const char *exclude);
