/*
 * wire.h - what the two ends of a push say to each other. Numbers are little-endian.
 *
 *   OPEN ->  <- ACCEPT   FRAME... ->  <- REPLY...   <- RESULT         and at any time ABORT, PING
 *
 * Frames hold records, of two walks over the same tree. The listing runs ahead, and the receiver
 * answers each FILE and LEAVE in it with a verdict. The content follows behind, as the verdicts
 * come in. So nothing waits for a round trip, and neither end holds more than the gap between them.
 */
#pragma once

#include "transports/sync/sum.h"

_Static_assert(G_BYTE_ORDER == G_LITTLE_ENDIAN, "structs go on the wire as they are");

#define WIRE_VERSION 1
#define FRAME_BYTES ((512 + 4) << 10)
#define FRAMES_MAX 32 /* that have been sent and not yet answered */
#define FILE_BYTES_MAX (INT64_C(1) << 60)
#define STEP_BYTES MIB(32) /* of work on the disk between two looks at the peer */

enum message_type {
    MESSAGE_OWNER,  /* from sync_send() */
    MESSAGE_OPEN,   /* struct wire_open; then dest, name, tag and excludes, each ending in a zero */
    MESSAGE_ACCEPT, /* struct wire_accept */
    MESSAGE_FRAME,  /* struct wire_frame; then the records, if they are few */
    MESSAGE_REPLY,  /* a uint32_t count of frames that are done with; then verdicts */
    MESSAGE_RESULT, /* struct wire_result; then the first failure, as in ABORT */
    MESSAGE_ABORT,  /* the name of an error's kind, a space, and its text */
    MESSAGE_PING,
    MESSAGE_TYPE_COUNT,
};

/* Begins each notification. It and ABORT are the same in every version. */
struct wire_header {
    uint32_t version;
    uint32_t type;
    uint64_t session;
};

enum open_flags {
    OPEN_DIRECTORY = 1,
    OPEN_DELETE = 2,
    OPEN_DRY_RUN = 4,
    OPEN_ADD_ONLY = 8,
    OPEN_LIKE_CP = 16,
};

struct wire_open {
    int64_t clock_us;
    uint64_t flags;
};

/* Of dest, if it is a directory, so that a sender on the same host can keep out of it. */
struct wire_accept {
    uint64_t inode, identity;
};

struct wire_frame {
    struct sum sum;
    uint32_t size;
    uint32_t slot; /* in the sender's segment, where the receiver reads what is not attached */
};

struct wire_result {
    int64_t files_changed, overwritten, deleted, held_back, failed, directories_made, modes_changed;
};

enum record_type {
    /* The listing. The top of the tree has an empty name: the receiver knows its own. */
    RECORD_ENTER, /* name, mode; the data is the .gitignore */
    RECORD_FILE,  /* name, mode, size, mtime; the stamp is the ctime in microseconds */
    RECORD_LINK,  /* name, mtime; the data is the target */
    RECORD_SPARE, /* name: the source has it, but does not copy it */
    RECORD_LEAVE,
    /* The content. Pieces are in order and add up to the file's size. */
    RECORD_DESCEND, /* name */
    RECORD_ASCEND,  /* mode, mtime */
    RECORD_BEGIN,   /* name, mode, size, mtime; the stamp is that of the basis, or 0 */
    RECORD_DATA,
    RECORD_KEEP, /* size: as in the basis */
    RECORD_HOLE, /* size */
    RECORD_END,
    RECORD_ABANDON,
    /* The verdict on a pass is WANTED if there is something to delete, in a second one. */
    RECORD_PASS,
    RECORD_FINISH,
    RECORD_TYPE_COUNT,
};

enum record_flags {
    RECORD_MAY_DELETE = 1, /* in the second pass, until anything fails */
    RECORD_WANTED = 2,     /* on ASCEND: the verdict on its LEAVE */
    RECORD_FAULTLESS = 4,  /* the sender has had no failure */
};

/* Followed by the name and the data. */
struct wire_record {
    uint8_t type;
    uint8_t name_size;
    uint16_t mode;
    uint32_t data_size;
    uint32_t flags;
    uint32_t mtime_ns;
    int64_t mtime_s;
    int64_t size;
    int64_t stamp;
};

/* One byte. */
enum verdict {
    VERDICT_NONE,
    VERDICT_WANTED,
    VERDICT_COMPARE, /* followed by struct wire_basis, and that by the sums of chunks */
};

/* What the receiver has: the start of an unfinished copy, and from there on the old file. */
struct wire_basis {
    int64_t stamp;
    int64_t same_size; /* the size at which keeping every chunk means no change, or -1 */
    uint32_t sums;
    uint32_t exists; /* whether something would be overwritten */
};
