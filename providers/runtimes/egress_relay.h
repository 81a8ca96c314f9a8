/*
 * egress_relay.h - one connection of a box, from its acceptance to its end.
 */
#pragma once

#include "providers/runtimes/egress_names.h"

#define RELAYS_MAX 1024 /* for each box */

/* What the boxes of an agent share. */
struct egress {
    const struct site *site;
    GHashTable *gates;   /* by uid */
    GHashTable *lookups; /* recent futures of name_resolve(), by name */
    int64_t lookups_since_ms;
    size_t relay_count;
};

/* The connections of one box. */
struct relays {
    struct egress *egress;
    struct rules *rules;
    struct names *names;
    GQueue each;
};

/* Takes a socket accepted at the box's door. One that is not allowed is reset. */
void relay_start(struct relays *relays, int fd);
/* Resets those that the rules no longer allow, or all if there are no rules. */
void relays_review(struct relays *relays);
