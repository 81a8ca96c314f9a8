/*
 * push.h - the sender's state. push.c lists the source, and push_file.c sends what is wanted.
 *
 * A function that returns false has ended the session. One entry's trouble goes to `failures`.
 */
#pragma once

#include "transports/sync/disk.h"
#include "transports/sync/flow.h"
#include "transports/sync/ignore.h"

struct push {
    const struct sync_options *options;
    struct sync_stats *stats;
    struct sync_session *session;
    struct outflow *out;
    struct ignore *ignore;
    struct failures failures;
    int64_t reported_us;
    bool second_pass;
    struct wire_accept accept;

    GQueue waiting; /* entries that have been listed, and whose content is yet to be sent */
    int64_t waiting_sums;
    unsigned unflushed;   /* counts entries, to flush every so many */
    struct dir *position; /* of the content */
};

/* A record with the mode, size and time of `status`. */
struct wire_record push_record(const struct push *push, enum record_type type,
                               const struct stat *status);
/* The name that goes on the wire. */
static inline const char *push_name(const struct dir *dir, const char *name)
{
    return dir->parent ? name : NULL;
}
/* Takes the verdict on a file at `position`, and acts on it. */
bool push_file(struct push *push, const char *name, int64_t listed_size);
