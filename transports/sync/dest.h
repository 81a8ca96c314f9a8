/*
 * dest.h - find where a push lands, and keep other pushes away from it.
 *
 * Links in the path that was admitted are followed, since it is the owner's word. The name that
 * like_cp adds is the peer's, so a link under that name is not.
 */
#pragma once

#include "transports/sync/disk.h"
#include "transports/sync/session.h"

struct dest {
    struct dir *parent;
    char *name;
    char *path;
    struct wire_accept accept;
    int claim;
    bool made; /* by this push */
    /*
     * A file in a directory that like_cp made and has not finished, or empty. Without it, trying
     * again would find a directory and put a second copy inside the first.
     */
    struct temp_name marker;
};

/* Makes the parents, and the directory if the source is one, unless it is a dry run. */
struct dest *dest_open(struct sync_session *session, const char *path, const char *source_name,
                       uint64_t open_flags);
/* Lets the next push in. */
void dest_release(struct dest *dest);
void dest_free(struct dest *dest);
DEFINE_AUTO(dest)
