/*
 * egress_names.h - a box's DNS. Each allowed name gets an address that stands for it, and the real
 * ones are looked up only when the box connects. No query from a box is ever sent on.
 */
#pragma once

#include "base/future.h"
#include "providers/runtimes/egress_rules.h"

#define NAMES_MAX 65000

struct names;

/* The file keeps an address's meaning from one agent to the next. It is made when first needed. */
struct names *names_load(const char *path, struct error *err);
void names_free(struct names *names);
/* What an address stands for, or NULL. It lives as long as the names. */
const char *names_find(const struct names *names, const struct in6_addr *address);
/* Answers one query, if the socket has one. */
void names_serve(struct names *names, const struct rules *rules, int fd);

/* Asks the node's hosts file and name servers. Gives a GArray of addresses, IPv4 first. */
struct future *name_resolve(struct loop *loop, const char *name);
