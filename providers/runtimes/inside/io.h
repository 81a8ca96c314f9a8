/*
 * io.h - blocking reads and writes that the programs in a box share.
 */
#pragma once

#include "base/error.h"

#define IO_BLOCK_BYTES (1 << 16)

/* As error_errno(), but a full disk is ERR_QUOTA and a path through a file is ERR_GONE. */
bool io_error(struct error *err, const char *path);
/* These set errno. */
bool io_write(int fd, const void *data, size_t length);
bool io_copy(int from, int to);

/* A name that is not taken, for what is then renamed into place. The caller frees it. */
char *io_draft_name(void);
