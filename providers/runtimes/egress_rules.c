/*
 * egress_rules.c - what a network policy allows.
 *
 * 1. `internet` and domains reach public addresses that are not the node's.
 * 2. A range reaches a special block only from inside it, so 0.0.0.0/0 means the internet.
 * 3. Nothing reaches the addresses that would mean the node's loopback.
 */
#include "providers/runtimes/egress_rules.h"

#include <arpa/inet.h>

#define ADDRESS_BITS 128
#define MAPPED_BITS 96

struct range {
    struct in6_addr base;
    int bits;
};

struct rule {
    char *domain;
    struct range range;
    int64_t first, last;
};

struct rules {
    bool internet;
    guint count;
    struct rule each[];
};

#define V4(a, b, c, d, bits)                                                                       \
    {                                                                                              \
        { .s6_addr = { [10] = 0xff, 0xff, a, b, c, d } }, MAPPED_BITS + (bits)                     \
    }
#define V6(bits, ...)                                                                              \
    {                                                                                              \
        { .s6_addr = { __VA_ARGS__ } }, bits                                                       \
    }

static const struct range forbidden[] = {
    V4(0, 0, 0, 0, 8), V4(127, 0, 0, 0, 8), V4(224, 0, 0, 0, 4), V6(96, 0), V6(8, 0xff),
};

/* IANA's special-purpose registries. The first that matches counts. */
static const struct range special[] = {
    V4(10, 0, 0, 0, 8),
    V4(100, 64, 0, 0, 10),
    V4(168, 63, 129, 16, 32), /* Azure's host, which looks public */
    V4(169, 254, 0, 0, 16),
    V4(172, 16, 0, 0, 12),
    V4(192, 0, 0, 0, 24),
    V4(192, 0, 2, 0, 24),
    V4(192, 88, 99, 0, 24),
    V4(192, 168, 0, 0, 16),
    V4(198, 18, 0, 0, 15),
    V4(198, 51, 100, 0, 24),
    V4(203, 0, 113, 0, 24),
    V4(240, 0, 0, 0, 4),
    V6(23, 0x20, 0x01),             /* Teredo among others */
    V6(32, 0x20, 0x01, 0x0d, 0xb8), /* documentation */
    V6(16, 0x20, 0x02),             /* 6to4 */
    V6(20, 0x3f, 0xff),             /* documentation */
    V6(7, 0xfc),
    V6(10, 0xfe, 0x80),
    /* All else outside 2000::/3, NAT64 included. */
    V6(3, 0x00),
    V6(2, 0x40),
    V6(1, 0x80),
};

struct in6_addr address_from_ipv4(uint32_t host_order)
{
    return (struct in6_addr){ .s6_addr32 = { 0, 0, htonl(0xffff), htonl(host_order) } };
}

bool address_from_text(const char *text, struct in6_addr *address)
{
    *address = address_from_ipv4(0);
    return inet_pton(AF_INET, text, &address->s6_addr32[3]) == 1 ||
           inet_pton(AF_INET6, text, address) == 1;
}

union endpoint endpoint_of(const struct in6_addr *address, int port)
{
    if (IN6_IS_ADDR_V4MAPPED(address))
        return (union endpoint){ .v4 = { AF_INET, htons(port), { address->s6_addr32[3] } } };
    return (union endpoint){ .v6 = { AF_INET6, htons(port), .sin6_addr = *address } };
}

struct in6_addr address_of_endpoint(const union endpoint *endpoint)
{
    return endpoint->any.sa_family == AF_INET
               ? address_from_ipv4(ntohl(endpoint->v4.sin_addr.s_addr))
               : endpoint->v6.sin6_addr;
}

int endpoint_port(const union endpoint *endpoint)
{
    return ntohs(endpoint->any.sa_family == AF_INET ? endpoint->v4.sin_port
                                                    : endpoint->v6.sin6_port);
}

static bool range_parse(const char *text, struct range *range)
{
    g_auto(GStrv) parts = g_strsplit(text, "/", 2);
    int skipped = strchr(text, ':') ? 0 : MAPPED_BITS;
    gint64 bits;

    if (g_strv_length(parts) != 2 || !address_from_text(parts[0], &range->base) ||
        !g_ascii_string_to_signed(parts[1], 10, 0, ADDRESS_BITS - skipped, &bits, NULL))
        return false;
    range->bits = skipped + (int)bits;
    return true;
}

static bool range_holds(const struct range *range, const struct in6_addr *address)
{
    int whole = range->bits / 8, rest = range->bits % 8;

    return IN6_IS_ADDR_V4MAPPED(&range->base) == IN6_IS_ADDR_V4MAPPED(address) &&
           memcmp(range->base.s6_addr, address->s6_addr, whole) == 0 &&
           (!rest || (range->base.s6_addr[whole] ^ address->s6_addr[whole]) >> (8 - rest) == 0);
}

static const struct range *range_find(const struct range *ranges, size_t count,
                                      const struct in6_addr *address)
{
    for (size_t i = 0; i < count; i++)
        if (range_holds(&ranges[i], address))
            return &ranges[i];
    return NULL;
}

struct rules *rules_new(const struct network_spec *policy, struct error *err)
{
    struct rules *rules =
        g_malloc0(sizeof *rules + array_length(policy->allow) * sizeof(struct rule));

    rules->internet = policy->mode == NETWORK_INTERNET;
    EACH(const struct network_rule, given, policy->allow) {
        struct rule *rule = &rules->each[rules->count++];

        *rule = (struct rule){ g_strdup(given->domain), .first = given->first, given->last };
        if (!given->domain && !range_parse(given->range, &rule->range)) {
            error_set(err, ERR_INVALID, "%s is not a CIDR range", given->range);
            rules_free(rules);
            return NULL;
        }
    }
    return rules;
}

void rules_free(struct rules *rules)
{
    for (guint i = 0; rules && i < rules->count; i++)
        g_free(rules->each[i].domain);
    g_free(rules);
}

static bool rule_has_port(const struct rule *rule, int port)
{
    return rule->first <= port && port <= rule->last;
}

static bool domain_holds(const char *domain, const char *name)
{
    return *domain == '*' ? g_str_has_suffix(name, domain + 1) : str_equal(name, domain);
}

bool rules_allow_name(const struct rules *rules, const char *name, int port)
{
    for (const struct rule *rule = rules->each; rule < rules->each + rules->count; rule++)
        if (rule->domain && domain_holds(rule->domain, name) &&
            (!port || rule_has_port(rule, port)))
            return true;
    return rules->internet;
}

enum permit rules_permit(const struct rules *rules, const struct target *target)
{
    const struct range *block = range_find(special, G_N_ELEMENTS(special), &target->address);
    int bits_min = block ? block->bits : target->node ? ADDRESS_BITS : 0;

    if (!target->port || range_find(forbidden, G_N_ELEMENTS(forbidden), &target->address))
        return PERMIT_NONE;
    for (const struct rule *rule = rules->each; rule < rules->each + rules->count; rule++)
        if (!rule->domain && rule->range.bits >= bits_min && rule_has_port(rule, target->port) &&
            range_holds(&rule->range, &target->address))
            return PERMIT_ADDRESS;
    if (block || target->node)
        return PERMIT_NONE;
    if (rules->internet)
        return PERMIT_ADDRESS;
    return target->name && rules_allow_name(rules, target->name, target->port) ? PERMIT_NAME
                                                                               : PERMIT_NONE;
}
