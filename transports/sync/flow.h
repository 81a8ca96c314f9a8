/*
 * flow.h - records one way, in frames that are checked; verdicts the other way.
 *
 * The sender fills the slots of a region and announces each. The receiver reads them through the
 * engine, so bulk takes the link's best transport and no peer can write into this process. A frame
 * of a few records goes in its announcement instead. Failures are in the session's `err`.
 */
#pragma once

#include <limits.h>
#include <time.h>

#include "transports/sync/answer.h"

struct outflow;

struct outflow *outflow_new(struct sync_session *session);
void outflow_free(struct outflow *out);
/* The name may be NULL. `data` is not copied if it is what outflow_space() has just given. */
bool outflow_put(struct outflow *out, struct wire_record record, const char *name,
                 const void *data);
/* Where the data of a record without a name would go. *size is what is wanted, then what fits. */
void *outflow_space(struct outflow *out, size_t *size);
bool outflow_flush(struct outflow *out);
bool outflow_has_verdict(const struct outflow *out);
/* Waits for the next bytes of the verdicts. */
bool outflow_read(struct outflow *out, void *data, size_t size);
/* Sends the last record, and waits for MESSAGE_RESULT. */
struct message *outflow_finish(struct outflow *out, struct wire_record finish);

/* A record whose fields are in range, and whose name is empty or that of one directory entry. */
struct record {
    struct wire_record head;
    struct timespec mtime;
    const uint8_t *data; /* until the next record is taken */
    char name[NAME_MAX + 1];
};

struct inflow;

/* The answers are sent at the end of each frame. */
struct inflow *inflow_new(struct sync_session *session, struct answers *answers);
void inflow_free(struct inflow *in);
bool inflow_next(struct inflow *in, struct record *record);

/* The name of the sender's region. The caller frees it. */
char *flow_segment_name(const struct sync_session *session);
