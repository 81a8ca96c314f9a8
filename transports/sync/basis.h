/*
 * basis.h - what dest already has of a file: an unfinished copy, and past its end the old file.
 */
#pragma once

#include "transports/sync/disk.h"
#include "transports/sync/sum.h"

struct basis {
    int old, part; /* or -1 */
    struct stat old_status, part_status;
    int64_t resumed; /* the whole chunks of the part, in bytes */
};

#define BASIS_NONE ((struct basis){ .old = -1, .part = -1 })

/* For a source of `size` bytes. What cannot be opened is left out. */
struct basis basis_open(struct dir *dir, const char *name, int64_t size, bool with_part);
void basis_done(struct basis *basis);
/* Not 0. It differs once either file has been changed or replaced. */
int64_t basis_stamp(const struct basis *basis);
/* How many of the source's chunks it covers, and the sum of one. */
uint32_t basis_chunks(const struct basis *basis, int64_t size);
struct sum basis_sum(const struct basis *basis, int64_t offset, int64_t length);

/* These fail with errno, which is EBUSY if a host that shares the file system is writing it. */
int part_create(struct dir *dir, const struct temp_name *temp);
bool part_lock(struct dir *dir, const struct temp_name *temp, int fd);
