/*
 * link_store.h - a link's files: its record, and the settings that users' own engines open.
 */
#pragma once

#include "base/json.h"

/* Whether it can be part of a file's name. */
bool link_name_check(const char *name, struct error *err);
/* Of the stored links. The caller unrefs it. */
GPtrArray *link_store_names(const char *home);
/* Fails as home_read() does. */
json_object *link_store_read(const char *home, const char *name, struct error *err);
/* The record is what link_set took, with the `port` and `listen` that the worker chose. */
bool link_store_write(const char *home, const char *name, json_object *record, struct error *err);
bool link_store_remove(const char *home, const char *name, struct error *err);
/* The directory where the worker notes which sources have existed. The caller frees it. */
char *link_store_seen(const char *home, const char *name);
