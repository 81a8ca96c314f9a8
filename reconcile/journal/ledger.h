/*
 * ledger.h - one project's records in memory, and the changes not yet committed.
 *
 * A record is a struct that begins with a struct record, stored by its type's table of members.
 * Only records that were touched are written, so a ledger that is never committed changes nothing.
 * A record's memory lasts as long as the ledger, even once it is removed, unless that is swept.
 */
#pragma once

#include "base/json.h"
#include "base/loop.h"
#include "reconcile/journal/journal.h"

struct ledger;

struct record_type {
    const char *name;
    size_t size;
    const struct member *members;
    void (*done)(void *record); /* optional: frees what is not a member */
};

struct record {
    const struct record_type *type;
    char *key;
    char *address;
    char *state; /* by name; NULL until the first move */
    int64_t since_ms;
    char *error;   /* what brought it to this state, or stopped it there */
    char *waiting; /* what the last run was waiting for in this state */
    bool stored;   /* in the journal, or will be at the next commit */
    bool removed;
    bool touched;
    bool proposed;
    unsigned place; /* in ledger_list() */
};

/* Types end in NULL. A record of another type is refused, since a newer program wrote it. */
struct ledger *ledger_load(struct journal *journal, const char *project,
                           const struct record_type *const *types, struct loop *loop,
                           struct error *err);
void ledger_free(struct ledger *ledger);
DEFINE_AUTO(ledger)

/* NULL if there is none, or it was removed. */
void *ledger_find(const struct ledger *ledger, const struct record_type *type, const char *key);
/* Finds the record or makes an empty one, which is not stored until it is touched. */
void *ledger_get(struct ledger *ledger, const struct record_type *type, const char *key,
                 const char *address);
/* Loaded records in order of key and then newer ones, those since removed included. */
const GPtrArray *ledger_list(const struct ledger *ledger, const struct record_type *type);

void ledger_touch(struct ledger *ledger, struct record *record);
/* Sets the state and the error, with an event unless both are as they were. */
void ledger_move(struct ledger *ledger, struct record *record, const char *state,
                 const char *error);
void ledger_remove(struct ledger *ledger, struct record *record);
/* An event about something that has no record. */
void ledger_note(struct ledger *ledger, const char *address, const char *from, const char *to,
                 const char *error);

/* The listener hears each event once it is durable. */
void ledger_listen(struct ledger *ledger, event_fn listener, void *arg);
/* A failure leaves every change for the next commit. */
bool ledger_commit(struct ledger *ledger, struct error *err);

/* For a process that outlives its records, and a failed commit. */

/* Whether there is anything to commit. */
bool ledger_changed(const struct ledger *ledger);
/* Before a change that must not happen unless the next commit succeeds. It touches the record. */
void ledger_propose(struct ledger *ledger, struct record *record);
/* Puts each proposed record back as it was. One that was never stored is removed. */
void ledger_rollback(struct ledger *ledger);
/* Frees the removed records that the journal no longer has. ledger_list() loses its order. */
void ledger_sweep(struct ledger *ledger);
