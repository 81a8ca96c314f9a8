/*
 * rdma_route.c - choose GIDs, the MTU and the pairs of ports, from descriptions alone.
 *
 * A choice here is only a good guess. A probe decides whether a rail is used.
 */
#include "transports/transfer/rdma_route.h"

#include <arpa/inet.h>
#include <infiniband/verbs.h>
#include <stdlib.h>
#include <string.h>

/* How likely two addresses are to reach each other, from least to most. */
enum reach {
    REACH_NONE,
    REACH_ROCE_V1,    /* crosses no router */
    REACH_LINK_LOCAL, /* nor does this */
    REACH_ROUTED,
    REACH_SUBNET,
};

static bool is_ipv4(const struct rdma_gid *gid)
{
    static const uint8_t mapped[12] = { [10] = 0xff, [11] = 0xff };

    return memcmp(gid->bytes, mapped, sizeof mapped) == 0;
}

static bool is_link_local(const struct rdma_gid *gid)
{
    if (is_ipv4(gid))
        return gid->bytes[12] == 169 && gid->bytes[13] == 254;
    return gid->bytes[0] == 0xfe && (gid->bytes[1] & 0xc0) == 0x80;
}

static bool share_bits(const struct rdma_gid *a, const struct rdma_gid *b, unsigned bits)
{
    unsigned whole = bits / 8, rest = bits % 8;

    return memcmp(a->bytes, b->bytes, whole) == 0 &&
           (rest == 0 || (a->bytes[whole] ^ b->bytes[whole]) >> (8 - rest) == 0);
}

static enum reach reach_of(const struct rdma_gid *a, const struct rdma_gid *b)
{
    if (a->type != b->type)
        return REACH_NONE;
    if (a->type == IBV_GID_TYPE_IB)
        return share_bits(a, b, 64) ? REACH_SUBNET : REACH_NONE;
    if (is_ipv4(a) != is_ipv4(b) || is_link_local(a) != is_link_local(b))
        return REACH_NONE;
    if (a->type == IBV_GID_TYPE_ROCE_V1)
        return REACH_ROCE_V1;
    if (is_link_local(a))
        return REACH_LINK_LOCAL;
    return share_bits(a, b, MAX(a->subnet_bits, b->subnet_bits)) ? REACH_SUBNET : REACH_ROUTED;
}

/* Of equals, IPv4 wins, since IPv6 addresses are often temporary; then the first. */
static enum reach best_gids(const struct rdma_port *a, const struct rdma_port *b,
                            struct rdma_gid *of_a, struct rdma_gid *of_b)
{
    enum reach best = REACH_NONE;

    for (const struct rdma_gid *x = a->gids; x < a->gids + a->gid_count; x++) {
        for (const struct rdma_gid *y = b->gids; y < b->gids + b->gid_count; y++) {
            enum reach reach = reach_of(x, y);

            if (reach > best || (reach == best && is_ipv4(x) && !is_ipv4(of_a))) {
                best = reach;
                *of_a = *x;
                *of_b = *y;
            }
        }
    }
    return best;
}

bool rdma_port_is_valid(const struct rdma_port *port)
{
    if (!memchr(port->name, 0, sizeof port->name) || port->device >= RDMA_PORTS_MAX ||
        port->gid_count > RDMA_GIDS_MAX || port->mtu > IBV_MTU_4096)
        return false;
    for (unsigned i = 0; i < port->gid_count; i++) {
        if (port->gids[i].type > IBV_GID_TYPE_ROCE_V2 || port->gids[i].subnet_bits > 128)
            return false;
    }
    return !port->active || (port->mtu >= IBV_MTU_256 && port->message_bytes_max > 0);
}

void rdma_port_add_gid(struct rdma_port *port, const struct rdma_gid *gid)
{
    struct rdma_gid *worst = port->gids;

    if (port->gid_count < RDMA_GIDS_MAX) {
        port->gids[port->gid_count++] = *gid;
        return;
    }
    for (struct rdma_gid *each = port->gids; each < port->gids + RDMA_GIDS_MAX; each++) {
        if (reach_of(each, each) <= reach_of(worst, worst))
            worst = each;
    }
    if (reach_of(gid, gid) > reach_of(worst, worst))
        *worst = *gid;
}

bool rdma_route_find(const struct rdma_port *local, const struct rdma_port *remote, bool leads,
                     struct rdma_route *route, struct error *err)
{
    struct rdma_route found = {
        .remote_lid = remote->lid,
        .mtu = MIN(local->mtu, remote->mtu),
        .reads_max = MIN(local->reads_max, remote->reads_max),
        .message_bytes_max = MIN(local->message_bytes_max, remote->message_bytes_max),
    };
    enum reach reach = leads ? best_gids(local, remote, &found.local, &found.remote)
                             : best_gids(remote, local, &found.remote, &found.local);

    if (!local->active || !remote->active)
        return error_set(err, ERR_UNREACHABLE, "port %s is down",
                         local->active ? remote->name : local->name);
    if (reach == REACH_NONE)
        return error_set(err, ERR_UNREACHABLE, RDMA_NOTHING_IN_COMMON);
    *route = found;
    return true;
}

char *rdma_route_text(const struct rdma_port *local, const struct rdma_route *route)
{
    const struct rdma_gid *gid = &route->local;
    unsigned mtu_bytes = 128U << route->mtu;
    char address[INET6_ADDRSTRLEN];

    if (gid->type == IBV_GID_TYPE_IB)
        return g_strdup_printf("InfiniBand, LID %u, MTU %u", local->lid, mtu_bytes);
    if (is_ipv4(gid))
        inet_ntop(AF_INET, gid->bytes + 12, address, sizeof address);
    else
        inet_ntop(AF_INET6, gid->bytes, address, sizeof address);
    return g_strdup_printf("RoCE v%d, GID %u, %s, MTU %u",
                           gid->type == IBV_GID_TYPE_ROCE_V1 ? 1 : 2, gid->index, address,
                           mtu_bytes);
}

struct pairing {
    const struct rdma_ports *local, *remote;
    unsigned local_uses[RDMA_PORTS_MAX], remote_uses[RDMA_PORTS_MAX];
};

/*
 * 0 for a pair that is not worth a rail. A port serves a second rail only within its subnet. Ports
 * that are down come last but are paired, so that they join when they come up. Like positions
 * break ties, because clusters are cabled first port to first port.
 */
static unsigned pair_score(const struct pairing *pairing, unsigned i, unsigned j)
{
    const struct rdma_port *a = &pairing->local->each[i], *b = &pairing->remote->each[j];
    unsigned uses = pairing->local_uses[i] + pairing->remote_uses[j];
    struct rdma_gid of_a = { 0 }, of_b = { 0 };
    enum reach reach = best_gids(a, b, &of_a, &of_b);
    bool active = a->active && b->active;

    if (pairing->local_uses[i] && pairing->remote_uses[j])
        return 0;
    if ((uses && reach != REACH_SUBNET) || (active && reach == REACH_NONE))
        return 0;
    return (active ? 1U << 24 : 0) | (RDMA_PORTS_MAX - uses) << 16 | (unsigned)reach << 8 |
           (RDMA_PORTS_MAX - (unsigned)abs((int)i - (int)j));
}

static bool best_pair(const struct pairing *pairing, struct rdma_pair *pair)
{
    unsigned best = 0;

    for (unsigned i = 0; i < pairing->local->count; i++) {
        for (unsigned j = 0; j < pairing->remote->count; j++) {
            unsigned score = pair_score(pairing, i, j);

            if (score > best) {
                best = score;
                *pair = (struct rdma_pair){ i, j };
            }
        }
    }
    return best > 0;
}

unsigned rdma_pair_ports(const struct rdma_ports *local, const struct rdma_ports *remote,
                         struct rdma_pair pairs[RDMA_PORTS_MAX])
{
    struct pairing pairing = { local, remote };
    unsigned count = 0;

    for (; count < RDMA_PORTS_MAX && best_pair(&pairing, &pairs[count]); count++) {
        pairing.local_uses[pairs[count].local]++;
        pairing.remote_uses[pairs[count].remote]++;
    }
    return count;
}
