/*
 * egress_relay.c - one connection of a box.
 *
 *   accepted -> resolving (if it dialled a name) -> dialling, each address in turn -> flowing
 *
 * 1. The rules are asked about the very address that is dialled.
 * 2. Bytes are taken from one socket only once the other has accepted them, so none is kept here.
 * 3. Under a domain rule the box's first bytes wait to be judged. The server's never wait.
 * 4. Anything but an orderly end, the agent's death included, reaches both sides as a reset.
 */
#include "providers/runtimes/egress_relay.h"

#include <errno.h>
#include <event2/event.h>
#include <netinet/tcp.h>
#include <sys/resource.h>

#include "providers/runtimes/egress_greeting.h"
#include "providers/runtimes/egress_net.h"
#include "providers/runtimes/runtime.h"

#define CHUNK_BYTES 262144
#define GREETING_BYTES_MAX 65536
#define GREETING_PIECES_MAX 256
#define LOOKUPS_MAX 1024
#define LOOKUPS_KEPT_MS SECONDS(10)
#define KEEPALIVE_SECONDS 120
#define DIAL_SECONDS 4 /* while there is another address to try */
#define LAST_DIAL_SECONDS 30

/* One direction. It waits either to read or to write. */
struct flow {
    struct relay *relay;
    int from, to;
    struct event *readable, *writable;
    bool done;
};

struct relay {
    struct relays *relays; /* NULL once it has ended, while a lookup still has to call back */
    GList link;
    int inside, outside;
    struct target target;
    bool resolving, broken;
    GArray *addresses;
    guint tried;
    struct event *dial;
    enum permit permit;
    enum greeting greeting;
    int greeting_bytes, greeting_pieces;
    struct flow out, in;
};

static void option_set(int fd, int level, int name, int value)
{
    setsockopt(fd, level, name, &value, sizeof value);
}

static void reset_on_close(int fd, bool reset)
{
    setsockopt(fd, SOL_SOCKET, SO_LINGER, &(struct linger){ reset }, sizeof(struct linger));
}

static void socket_prepare(int fd)
{
    reset_on_close(fd, true);
    option_set(fd, IPPROTO_TCP, TCP_NODELAY, true);
    option_set(fd, SOL_SOCKET, SO_KEEPALIVE, true);
    option_set(fd, IPPROTO_TCP, TCP_KEEPIDLE, KEEPALIVE_SECONDS);
}

static bool socket_failed(int fd)
{
    int code = 0;

    return getsockopt(fd, SOL_SOCKET, SO_ERROR, &code, &(socklen_t){ sizeof code }) != 0 || code;
}

static struct event_base *relay_events(const struct relay *relay)
{
    return loop_events(relay->relays->egress->site->loop);
}

static void flow_done(struct flow *flow)
{
    g_clear_pointer(&flow->readable, event_free);
    g_clear_pointer(&flow->writable, event_free);
    flow->done = true;
}

static void relay_end(struct relay *relay)
{
    g_queue_unlink(&relay->relays->each, &relay->link);
    relay->relays->egress->relay_count--;
    relay->relays = NULL;
    flow_done(&relay->out);
    flow_done(&relay->in);
    g_clear_pointer(&relay->dial, event_free);
    g_clear_pointer(&relay->addresses, g_array_unref);
    fd_close(&relay->inside);
    fd_close(&relay->outside);
    if (!relay->resolving)
        g_free(relay);
}

static struct flow *flow_reverse(struct flow *flow)
{
    return flow == &flow->relay->in ? &flow->relay->out : &flow->relay->in;
}

/* Nothing reads a side that has said all, so whether it is still there is asked now and then. */
static void flow_await_input(struct flow *flow)
{
    static const struct timeval period = { KEEPALIVE_SECONDS };

    event_del(flow->writable);
    event_add(flow->readable, flow_reverse(flow)->done ? &period : NULL);
}

static void flow_finish(struct flow *flow)
{
    struct relay *relay = flow->relay;
    struct flow *reverse = flow_reverse(flow);

    if (!relay->broken)
        shutdown(flow->to, SHUT_WR);
    flow_done(flow);
    if (!reverse->done) {
        flow_await_input(reverse);
        return;
    }
    reset_on_close(relay->inside, relay->broken);
    reset_on_close(relay->outside, relay->broken);
    relay_end(relay);
}

/* Whether the box's bytes may go on. If not, it waits for more, or it has ended. */
static bool greeting_passes(struct relay *relay, const char *data, int length)
{
    bool stalled = length <= relay->greeting_bytes || length >= GREETING_BYTES_MAX ||
                   ++relay->greeting_pieces > GREETING_PIECES_MAX;

    relay->greeting = greeting_judge(data, MIN(length, GREETING_BYTES_MAX), relay->target.name);
    relay->greeting_bytes = length;
    if (relay->greeting == GREETING_UNFINISHED && (stalled || relay->permit != PERMIT_NAME))
        relay->greeting = GREETING_DIFFERS;
    option_set(relay->inside, SOL_SOCKET, SO_RCVLOWAT,
               relay->greeting == GREETING_UNFINISHED ? length + 1 : 1);
    if (relay->greeting == GREETING_DIFFERS && relay->permit == PERMIT_NAME) {
        relay_end(relay);
        return false;
    }
    return relay->greeting != GREETING_UNFINISHED;
}

static void flow_send(struct flow *flow, char *data, ssize_t length)
{
    ssize_t sent = send(flow->to, data, length, MSG_NOSIGNAL);

    if (sent < 0 && errno != EAGAIN) {
        /* What that side said before it left is still delivered. */
        flow->relay->broken = true;
        flow_finish(flow);
    } else if (sent > 0 && recv(flow->from, data, sent, MSG_TRUNC) != sent) {
        relay_end(flow->relay);
    } else if (sent < length) {
        event_del(flow->readable);
        event_add(flow->writable, NULL);
    }
}

static void flow_move(evutil_socket_t fd, short what, void *arg)
{
    static char data[CHUNK_BYTES];
    struct flow *flow = arg;
    struct relay *relay = flow->relay;
    ssize_t length = recv(flow->from, data, sizeof data, MSG_PEEK);
    bool greets = flow == &relay->out && relay->greeting == GREETING_UNFINISHED;

    if (what & EV_WRITE)
        flow_await_input(flow);
    if (length < 0 && (errno != EAGAIN || (what & EV_TIMEOUT && socket_failed(flow->to))))
        relay_end(relay);
    else if (length == 0)
        flow_finish(flow);
    else if (length > 0 && (!greets || greeting_passes(relay, data, (int)length)))
        flow_send(flow, data, length);
}

static void flow_start(struct relay *relay, struct flow *flow, int from, int to)
{
    struct event_base *events = relay_events(relay);

    *flow = (struct flow){ relay, from, to,
                           event_new(events, from, EV_READ | EV_PERSIST, flow_move, flow),
                           event_new(events, to, EV_WRITE, flow_move, flow) };
    event_add(flow->readable, NULL);
}

static void relay_dial(struct relay *relay);

static void relay_dialled(evutil_socket_t fd, short what, void *arg)
{
    struct relay *relay = arg;

    g_clear_pointer(&relay->dial, event_free);
    if (what & EV_TIMEOUT || socket_failed(fd)) {
        relay_dial(relay);
        return;
    }
    flow_start(relay, &relay->out, relay->inside, relay->outside);
    flow_start(relay, &relay->in, relay->outside, relay->inside);
}

static bool is_node(const struct site *site, const struct in6_addr *address)
{
    struct in6_addr own;

    return !net_is_elsewhere(address) ||
           (address_from_text(site->public_address, &own) && IN6_ARE_ADDR_EQUAL(&own, address));
}

static bool relay_connect(struct relay *relay, const struct in6_addr *address)
{
    union endpoint endpoint = endpoint_of(address, relay->target.port);

    fd_close(&relay->outside);
    relay->target.address = *address;
    relay->target.node = is_node(relay->relays->egress->site, address);
    relay->permit = rules_permit(relay->relays->rules, &relay->target);
    if (relay->permit == PERMIT_NONE)
        return false;
    relay->outside = socket(endpoint.any.sa_family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (relay->outside < 0)
        return false;
    socket_prepare(relay->outside);
    return connect(relay->outside, &endpoint.any, sizeof endpoint) == 0 || errno == EINPROGRESS;
}

static void relay_dial(struct relay *relay)
{
    while (relay->tried < relay->addresses->len) {
        if (!relay_connect(relay,
                           &g_array_index(relay->addresses, struct in6_addr, relay->tried++)))
            continue;
        relay->dial =
            event_new(relay_events(relay), relay->outside, EV_WRITE, relay_dialled, relay);
        event_add(relay->dial,
                  &(struct timeval){ relay->tried < relay->addresses->len ? DIAL_SECONDS
                                                                          : LAST_DIAL_SECONDS });
        return;
    }
    relay_end(relay);
}

static void relay_resolved(struct future *lookup, void *arg)
{
    struct relay *relay = arg;

    relay->resolving = false;
    if (!relay->relays) {
        g_free(relay);
        return;
    }
    relay->addresses = g_array_ref(future_value(lookup));
    relay_dial(relay);
}

/* Lent. A burst of connections to one name shares a lookup, unless that found nothing. */
static struct future *lookup_get(struct egress *egress, const char *name)
{
    int64_t now_ms = loop_now_ms(egress->site->loop);
    struct future *lookup;

    if (now_ms - egress->lookups_since_ms > LOOKUPS_KEPT_MS ||
        g_hash_table_size(egress->lookups) >= LOOKUPS_MAX) {
        g_hash_table_remove_all(egress->lookups);
        egress->lookups_since_ms = now_ms;
    }
    lookup = g_hash_table_lookup(egress->lookups, name);
    if (!lookup || (future_settled(lookup) && !((GArray *)future_value(lookup))->len)) {
        lookup = name_resolve(egress->site->loop, name);
        g_hash_table_insert(egress->lookups, g_strdup(name), lookup);
    }
    return lookup;
}

/* Each has two descriptors, and half of the agent's are left for its other work. */
static bool relays_full(const struct relays *relays)
{
    struct rlimit limit;

    return relays->each.length > RELAYS_MAX || getrlimit(RLIMIT_NOFILE, &limit) != 0 ||
           relays->egress->relay_count > limit.rlim_cur / 4;
}

void relay_start(struct relays *relays, int fd)
{
    struct relay *relay = g_new(struct relay, 1);
    struct target *target = &relay->target;
    union endpoint dialled = { 0 };

    *relay = (struct relay){ relays, { relay }, fd, -1 };
    g_queue_push_tail_link(&relays->each, &relay->link);
    relays->egress->relay_count++;
    socket_prepare(fd);
    getsockname(fd, &dialled.any, &(socklen_t){ sizeof dialled });
    target->address = address_of_endpoint(&dialled);
    target->port = endpoint_port(&dialled);
    target->name = names_find(relays->names, &target->address);
    if (relays_full(relays) ||
        (target->name && !rules_allow_name(relays->rules, target->name, 0))) {
        relay_end(relay);
    } else if (target->name) {
        relay->resolving = true;
        future_then(lookup_get(relays->egress, target->name), relay_resolved, relay);
    } else {
        relay->greeting = GREETING_AGREES;
        relay->addresses = g_array_new(false, false, sizeof target->address);
        g_array_append_val(relay->addresses, target->address);
        relay_dial(relay);
    }
}

static bool relay_still_allowed(struct relay *relay, const struct rules *rules)
{
    if (relay->resolving)
        return true;
    relay->permit = rules_permit(rules, &relay->target);
    return relay->permit == PERMIT_ADDRESS ||
           (relay->permit == PERMIT_NAME && relay->greeting != GREETING_DIFFERS);
}

void relays_review(struct relays *relays)
{
    for (GList *link = relays->each.head, *next; link; link = next) {
        next = link->next;
        if (!relays->rules || !relay_still_allowed(link->data, relays->rules))
            relay_end(link->data);
    }
}
