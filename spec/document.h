/*
 * document.h - YAML as a tree of text, before any field's type has given it a meaning.
 *
 * An alias shares the value that it names. Every tree is within the limits of spec.h even with its
 * aliases expanded, so it can be walked without further bounds.
 */
#pragma once

#include <yaml.h>

#include "base/json.h"
#include "spec/source.h"

enum value_kind {
    VALUE_NULL,
    VALUE_TEXT,
    VALUE_LIST,
    VALUE_MAP,
    VALUE_BROKEN, /* its problem has been reported */
};

/* How much there is of something once its aliases are expanded. */
struct weight {
    int64_t values, bytes;
};

struct value {
    struct place place;
    guint end; /* the offset after a scalar */
    enum value_kind kind;
    char *text;       /* of a scalar, null included */
    GPtrArray *items; /* a list's values, or a map's keys and values in turn */
    struct weight weight;
    guint8 height;
    bool plain;   /* a scalar without quotes */
    bool missing; /* the null after a key that has no colon */
    bool secret;  /* no report may quote it, or anything in it */
    bool hidden;  /* conceal.c has been here, for a secret */
    bool checked; /* and otherwise */
};

struct value *value_from_json(json_object *json);
/* Drops a reference. */
void value_free(void *value);
DEFINE_AUTO(value)

/* Every document of a spec. */
struct documents {
    GPtrArray *whole;
    GPtrArray *damaged; /* never read, but they tell what a report must hide */
    struct weight weight;
    bool exhausted; /* a limit was passed */
};

/* Adds the documents of a source, up to the first that cannot be parsed. */
bool documents_parse(struct documents *documents, struct source *source, struct problems *problems);

/* Reports the error of a parser whose last good event ended at `parsed`. */
void syntax_report(const yaml_parser_t *parser, const struct place *at, const struct place *context,
                   const struct place *parsed, struct problems *problems);
/* Names a character that word processors put in place of YAML's own, if the text has one. */
const char *syntax_lookalike(const char *text);

bool key_names_credential(const char *key);
/* Whether what stands under the key is secret, even where no schema has said so. */
bool key_guards_secrets(const char *key);
/* Overwrites, in their source, the secrets of a tree. */
void conceal_value(struct value *value);
/* The same for text that could not be parsed, which may be `guarded` by such a key. */
void conceal_unparsed(struct source *source, guint from, guint to, bool guarded);
