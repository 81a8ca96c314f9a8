/*
 * project.h - what the journal keeps about a project as a whole: its owner, its secret and the
 * host keys that it has pinned.
 */
#pragma once

#include "reconcile/journal/ledger.h"

struct project {
    struct record record;
    char *owner;          /* random, made once */
    char *declared_owner; /* the file's `owner` when it was last applied */
    char *secret;         /* random, made once; keys and digests derive from it */
};

extern const struct record_type project_type;
extern const struct record_type pin_type;

/* The project's record. A new one is stored by the ledger's first commit. */
struct project *project_get(struct ledger *ledger, struct loop *loop);

/* A digest that tells whether a text has changed and nothing else about it. The caller frees it. */
char *project_digest(const struct project *project, const char *text);
/* A secret for a purpose, as text, the same each time. The caller frees it. */
char *project_password(const struct project *project, const char *purpose);
/* The SSH key pair for a purpose, the same each time. The caller frees both. */
void project_key(const struct project *project, const char *purpose, char **private_key,
                 char **public_key);

const char *pin_get(const struct ledger *ledger, const char *alias);
void pin_set(struct ledger *ledger, const char *alias, const char *key);
/* False if there was none. */
bool pin_drop(struct ledger *ledger, const char *alias);
/* Every pin, as an OpenSSH known_hosts file. The caller frees it. */
char *pins_text(const struct ledger *ledger);
