/*
 * egress_rules.h - what a network policy allows. Nothing here touches the network.
 */
#pragma once

#include <netinet/in.h>

#include "spec/sandbox.h"

/* Every address is a struct in6_addr, and one of IPv4 is in its mapped form. */
bool address_from_text(const char *text, struct in6_addr *address);
struct in6_addr address_from_ipv4(uint32_t host_order);

union endpoint {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
};

union endpoint endpoint_of(const struct in6_addr *address, int port);
struct in6_addr address_of_endpoint(const union endpoint *endpoint);
int endpoint_port(const union endpoint *endpoint);

struct rules;

/* NULL is ERR_INVALID. */
struct rules *rules_new(const struct network_spec *policy, struct error *err);
void rules_free(struct rules *rules);

struct target {
    const char *name; /* that the box asked for, or NULL if it gave an address */
    struct in6_addr address;
    int port;
    bool node; /* the address is one of the node's own */
};

enum permit {
    PERMIT_NONE,
    PERMIT_NAME, /* provided that the stream names no other host */
    PERMIT_ADDRESS,
};

/* Port 0 is any. */
bool rules_allow_name(const struct rules *rules, const char *name, int port);
enum permit rules_permit(const struct rules *rules, const struct target *target);
