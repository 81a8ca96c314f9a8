/*
 * source.h - the text of spec files, and the problems that point into it.
 */
#pragma once

#include "base/base.h"

/* Stands for a byte that no report may show. Decoding leaves none in a source. */
#define SOURCE_HIDDEN '\x01'

struct source {
    char *path;      /* as problems name it */
    char *directory; /* absolute; relative paths start here */
    GString *text;
    guint order;
};

/* Lines and columns count from 1. Line 0 is the source as a whole, and no source is nowhere. */
struct place {
    struct source *source;
    guint offset, line, column;
};

struct problems {
    GPtrArray *kept;
    guint count; /* repeats, and those past the cap, included */
    bool more;
};

void problems_add(struct problems *problems, const struct place *place, const char *format, ...)
    G_GNUC_PRINTF(3, 4);
/* The text of the first one found, or NULL. */
const char *problems_first(const struct problems *problems);
/* In file order, or NULL if there are none. The caller frees it. */
char *problems_report(const struct problems *problems);
void problems_done(struct problems *problems);

/* Takes the text. */
struct source *source_new(const char *path, GString *text, guint order);
void source_free(void *pointer);

/*
 * Leaves the text as UTF-8 that libyaml takes. If it was not text, reports the first cause, puts a
 * question mark for each bad byte, and returns false.
 */
bool source_decode(struct source *source, struct problems *problems);

guint source_line_start(const struct source *source, guint offset);
guint source_line_end(const struct source *source, guint offset);
/* Overwrites a span, but for its line breaks. */
void source_hide(struct source *source, guint from, guint to);
/* The line around a place and a caret beneath it, each ending in a newline. */
void source_quote(const struct place *place, GString *out);
