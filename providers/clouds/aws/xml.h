/*
 * xml.h - an XML reply as a tree of elements. Attributes are dropped, since AWS puts nothing there.
 *
 * A path is element names joined by "/". The getters accept a NULL parent, and lend what they give.
 */
#pragma once

#include "base/error.h"

struct xml {
    const char *name;
    const char *text; /* NULL if it is empty or has children */
    struct xml *child;
    struct xml *next;
};

/* The root of one whole document, or NULL. Only a root is freed. */
struct xml *xml_parse(const GString *text);
void xml_free(struct xml *root);
DEFINE_AUTO(xml)

const struct xml *xml_find(const struct xml *parent, const char *path);
/* The first member of the list at the path. The others follow by `next`. */
const struct xml *xml_first(const struct xml *parent, const char *path);
const char *xml_text(const struct xml *parent, const char *path);
/* 0 if it is missing or not a number. */
int64_t xml_int(const struct xml *parent, const char *path);
