/*
 * receive.h - the receiver's state. receive.c runs the session, receive_list.c judges the listing,
 * receive_file.c writes the content, and sweep.c removes what the source lacks.
 *
 * A function that returns false has ended the session. One entry's trouble goes to `failures`.
 */
#pragma once

#include "transports/sync/basis.h"
#include "transports/sync/commit.h"
#include "transports/sync/dest.h"
#include "transports/sync/flow.h"
#include "transports/sync/ignore.h"

/* A directory that the listing is in. */
struct level {
    struct level *above;
    struct dir *dir;
    enum {
        LEVEL_EXISTING,
        LEVEL_NEW,       /* empty, or in a dry run not there at all */
        LEVEL_HELD_BACK, /* something else has its name, and add_only leaves that */
        LEVEL_FAILED,
    } state;
    bool written;  /* something in it was wanted */
    GArray *names; /* with `delete`, a 64-bit sum of each name that is to stay */
};

/* The file whose content is arriving. */
struct incoming {
    bool open;
    bool failed; /* and the rest of its content is dropped */
    bool ends_in_data, has_its_mode;
    struct record begin;
    struct basis basis;
    struct temp_name temp;
    int fd; /* -1 while all has been kept, in case no copy is needed */
    int64_t offset;
    int64_t flushed;
};

struct receiver {
    struct sync_session *session;
    struct sync_request request;
    struct dest *dest;
    bool is_directory;
    int64_t clock_lead_us; /* of this host's clock over the sender's, or more */
    struct inflow *in;
    struct answers *answers;
    struct ignore *ignore;
    struct commit *commit;
    struct failures failures;
    struct wire_result result;
    bool would_delete; /* in a second pass */
    uint64_t temps;    /* how many have been named */
    mode_t plain_mode; /* that a file made at `position` was seen to be given as asked, or 0 */

    struct level *level;  /* of the listing */
    struct dir *position; /* of the content */
    struct incoming file;
};

/* Serves one push, from its OPEN on. */
void receive_session(struct sync_session *session);
/* Notes errno against an entry. A full disk ends the session, since the rest would fail too. */
bool receive_failed(struct receiver *receiver, const struct dir *dir, const char *name);

/* The set-ID bits are dropped, because the owner is not copied. */
static inline mode_t receive_file_mode(const struct record *record)
{
    return record->head.mode & ~(S_ISUID | S_ISGID);
}

/* Whether an interrupted copy of it is kept. */
static inline bool receive_resumes(const struct receiver *receiver, const struct record *record)
{
    return record->head.size >= MIB(1) || !receiver->is_directory;
}

void level_push(struct receiver *receiver, struct dir *dir, int state);
void level_pop(struct receiver *receiver);
bool receive_enter(struct receiver *receiver, const struct record *record);
bool receive_file(struct receiver *receiver, const struct record *record);
bool receive_link(struct receiver *receiver, const struct record *record);
bool receive_spare(struct receiver *receiver, const struct record *record);
bool receive_leave(struct receiver *receiver, const struct record *record);

bool receive_begin(struct receiver *receiver, const struct record *record);
bool receive_piece(struct receiver *receiver, const struct record *record);
bool receive_end(struct receiver *receiver, const struct record *record);
bool receive_abandon(struct receiver *receiver, const struct record *record);
/* When the session ends in mid-file. */
void receive_interrupt(struct receiver *receiver);

/* Of the directory that the listing is in: */
void sweep_spare(struct receiver *receiver, const char *name);
/* Deletes or counts what was not spared, and deletes the leavings of sessions that were killed. */
bool sweep_level(struct receiver *receiver, const struct record *leave);
/* Deletes or counts a directory that is in the record's way. *cleared is whether it would be gone.
 */
bool sweep_obstacle(struct receiver *receiver, const struct record *record, bool *cleared);
/* Whether deletions are made now, rather than counted. */
bool sweep_acts(const struct receiver *receiver, const struct record *record);
