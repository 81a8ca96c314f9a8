/*
 * ignore.h - patterns as gitignore(5) describes them, matched along a walk of a tree.
 *
 * The last pattern that matches decides. Excludes outrank every file, and a deeper file outranks
 * a shallower one. The walker does not enter an ignored directory, so nothing in one comes back.
 */
#pragma once

#include "base/base.h"

#define IGNORE_BYTES_MAX (256 << 10)

struct ignore;

/* The excludes are one pattern a line. */
struct ignore *ignore_new(const char *excludes, size_t size);
void ignore_free(struct ignore *ignore);
DEFINE_AUTO(ignore)

/* With the text of the directory's .gitignore. The first one entered is the top of the tree. */
void ignore_enter(struct ignore *ignore, const char *name, const char *patterns, size_t size);
void ignore_leave(struct ignore *ignore);
/* Of an entry of the directory that was entered last. */
bool ignore_matches(struct ignore *ignore, const char *name, bool is_directory);
