/*
 * error.h - errors are values. The kind drives the engine; the text is for a person.
 *
 * A struct error owns no memory, so it is declared `= { 0 }`, copied by assignment and dropped.
 */
#pragma once

#include "base/base.h"

enum error_kind {
    ERR_NONE,
    ERR_FAILED,          /* nothing more specific is known, and repeating will not help */
    ERR_INVALID,         /* the input or the request is wrong */
    ERR_CREDENTIALS,     /* a key is missing or refused, or a host's key is not the pinned one */
    ERR_UNREACHABLE,     /* no connection was made, so nothing was sent */
    ERR_TRANSIENT,       /* may pass; the other side may have acted */
    ERR_THROTTLED,       /* refused for its rate; the other side did not act */
    ERR_OUTCOME_UNKNOWN, /* a create that may or may not have happened */
    ERR_CAPACITY,        /* this offer is out of stock */
    ERR_QUOTA,           /* the account may have no more in this region */
    ERR_BALANCE,         /* the account may have no more anywhere, as when it is out of credit */
    ERR_UNAVAILABLE,     /* this offer cannot be used as asked, and nothing was made */
    ERR_GONE,            /* no such thing */
    ERR_EXISTS,          /* there already */
    ERR_BUSY,            /* somebody else holds it */
    ERR_CANCELLED,       /* the program is closing */
    ERR_KIND_COUNT,
};

struct error {
    enum error_kind kind;
    char text[1020];
};

/* These three return false, so that a caller can `return error_set(...)`. */
bool error_set(struct error *err, enum error_kind kind, const char *format, ...)
    G_GNUC_PRINTF(3, 4);
/* Appends the text of errno. ENOENT is ERR_GONE and the rest are ERR_FAILED. */
bool error_errno(struct error *err, const char *format, ...) G_GNUC_PRINTF(2, 3);
/* Puts "context: " before the text. */
bool error_prefix(struct error *err, const char *format, ...) G_GNUC_PRINTF(2, 3);

/* Whether the same request may succeed later. */
bool error_may_pass(const struct error *err);

const char *error_kind_name(enum error_kind kind);
/* ERR_FAILED for a name that is not known. */
enum error_kind error_kind_from_name(const char *name);
