/*
 * route.c - the life of channels and rails: agreeing on them, giving up on them, trying them again.
 *
 *   UP -> BROKEN -> reset, send FENCE -> FENCING -> the peer resets, sends FENCED -> DOWN -> UP
 *
 * A rail's slices wait out the fence, and so neither end nor move elsewhere while a write of
 * theirs could still land. A fence that gets no answer takes the whole connection down.
 */
#include <string.h>

#include "base/text.h"
#include "transports/transfer/runtime.h"

#define PROBE_FIRST_US 50000
/* A rail that fails sooner than this after coming back keeps its back-off. */
#define STEADY_US 30000000

/* Names a rail in a frame, by the slot that the receiver has for it. */
struct rail_name {
    uint8_t slot, rail;
};

static struct route *route_of(struct channel *channel)
{
    return (struct route *)channel;
}

static const struct transport_ops *ops_of(const struct route *route)
{
    return route->channel.transport->ops;
}

static void send_about_rail(struct route *route, enum frame_type type, unsigned rail)
{
    struct rail_name name = { route->twin_slot, rail };

    cable_send(route->channel.peer->cable, type, &name, sizeof name);
}

static void path_set_state(struct route *route, unsigned rail, enum path_state state)
{
    struct gpt_engine *engine = route->channel.transport->engine;

    route->paths_up += (state == PATH_UP) - (route->paths[rail].state == PATH_UP);
    route->paths[rail].state = state;
    route->path_count = MAX(route->path_count, rail + 1);
    engine_due(engine, 0);
}

/* What transports call */

void rail_up(struct channel *channel, unsigned rail)
{
    struct path *path = &route_of(channel)->paths[rail];

    path->up_after_fence = path->state == PATH_FENCING;
    if (path->state != PATH_DOWN)
        return;
    path->up_us = channel->transport->engine->now_us;
    path_set_state(route_of(channel), rail, PATH_UP);
}

void rail_down(struct channel *channel, unsigned rail, const char *why)
{
    struct route *route = route_of(channel);
    struct path *path = &route->paths[rail];

    if (path->state == PATH_BROKEN || (path->state == PATH_FENCING && !path->up_after_fence))
        return;
    g_snprintf(path->why, sizeof path->why, "rail %s: %s", channel->rails[rail].name, why);
    path->up_after_fence = false;
    path_set_state(route, rail, path->state == PATH_UP ? PATH_BROKEN : path->state);
}

void slice_fail(struct channel *channel, unsigned rail, struct slice *slice, const char *why)
{
    slice->status = SLICE_FAILED;
    rail_down(channel, rail, why);
}

void channel_settle(struct channel *channel, const char *why)
{
    route_of(channel)->settled = true;
    g_strlcpy(route_of(channel)->why, why ? why : "", WHY_BYTES);
    channel->transport->engine->news = true;
    engine_due(channel->transport->engine, 0);
}

void channel_send(struct channel *channel, const void *data, size_t size)
{
    struct frame *frame = frame_new(FRAME_TWIN, 1 + size, 0);

    frame->body[0] = (char)route_of(channel)->twin_slot;
    memcpy(frame->body + 1, data, size);
    cable_queue(channel->peer->cable, frame);
    engine_due(channel->transport->engine, 0);
}

/* Connecting */

/* Each transport's slot, or why it is not installed. */
json_object *routes_offer(const struct gpt_engine *engine)
{
    json_object *offer = json_object_new_object();

    for (unsigned i = 0; i < engine->slot_count; i++) {
        const struct slot *slot = &engine->slots[i];

        if (slot->absence)
            json_set_string(offer, slot->transport.ops->name, slot->absence);
        else
            json_set_int(offer, slot->transport.ops->name, i + 1);
    }
    return offer;
}

static struct route *route_new(struct gpt_peer *peer, unsigned slot, unsigned twin_slot)
{
    struct route *route = g_new0(struct route, 1);
    struct channel *channel = &route->channel;
    socklen_t local_size = sizeof channel->local_address, peer_size = local_size;

    route->slot = slot;
    route->twin_slot = twin_slot;
    channel->transport = &peer->engine->slots[slot].transport;
    channel->peer = peer;
    channel->leads = peer->cable->dials;
    if (!peer->cable->adopted && peer->cable->state == CABLE_OPEN) {
        getsockname(peer->cable->fd, (struct sockaddr *)&channel->local_address, &local_size);
        getpeername(peer->cable->fd, (struct sockaddr *)&channel->peer_address, &peer_size);
    }
    for (unsigned i = 0; i < RAILS_MAX; i++) {
        channel->rails[i] = (struct rail){ .depth = 1024,
                                           .slice_bytes_max = MIB(1),
                                           .window_bytes = MIB(8),
                                           .bytes_per_second = 1000000000 };
        g_snprintf(channel->rails[i].name, sizeof channel->rails[i].name, "%u", i);
    }
    return route;
}

void routes_connect(struct gpt_peer *peer, const json_object *offer)
{
    peer->last_miss[0] = '\0';
    for (unsigned i = 0; i < peer->engine->slot_count; i++) {
        const struct slot *slot = &peer->engine->slots[i];
        const struct transport_ops *ops = slot->transport.ops;
        int64_t number = json_get_int(offer, ops->name);
        const char *theirs = json_get_string(offer, ops->name);
        g_autofree char *why = text_printable(theirs ? theirs : "its settings do not name it");

        if (slot->absence) {
            peer->absences[i] = g_strdup(slot->absence);
        } else if (number < 1 || number > TRANSPORTS_MAX) {
            peer->absences[i] = g_strdup_printf("on %s: %s", peer->name, why);
        } else {
            peer->routes[i] = route_new(peer, i, number - 1);
            ops->connect(&peer->routes[i]->channel);
        }
    }
}

static void route_disconnect(struct route *route)
{
    for (unsigned rail = 0; rail < route->path_count; rail++)
        rail_down(&route->channel, rail, route->channel.peer->why);
    if (ops_of(route)->disconnect)
        ops_of(route)->disconnect(&route->channel);
    for (unsigned rail = 0; rail < route->path_count; rail++) {
        collect_withdraw(route, rail);
        collect_retry(route, rail);
    }
    g_free(route);
}

void routes_disconnect(struct gpt_peer *peer)
{
    for (unsigned i = 0; i < peer->engine->slot_count; i++) {
        g_clear_pointer(&peer->routes[i], route_disconnect);
        g_clear_pointer(&peer->absences[i], g_free);
    }
}

bool routes_settled(const struct gpt_peer *peer)
{
    for (unsigned i = 0; i < peer->engine->slot_count; i++) {
        if (peer->routes[i] && !peer->routes[i]->settled)
            return false;
    }
    return true;
}

static const char *first_rail_failure(const struct route *route)
{
    for (unsigned rail = 0; rail < route->path_count; rail++) {
        if (route->paths[rail].why[0])
            return route->paths[rail].why;
    }
    return NULL;
}

bool route_may_return(const struct route *route)
{
    return !route->settled || first_rail_failure(route);
}

const char *route_absence(const struct gpt_peer *peer, unsigned slot)
{
    const struct route *route = peer->routes[slot];

    if (!route)
        return peer->absences[slot];
    if (route->paths_up > 0)
        return NULL;
    if (route->why[0])
        return route->why;
    return first_rail_failure(route) ? first_rail_failure(route) : "it is being set up";
}

/* Failing */

static void path_back_off(struct gpt_engine *engine, struct path *path)
{
    /* A request that has no other path sees a probe before it gives up. */
    path->backoff_us = MIN(MAX(path->backoff_us * 2, PROBE_FIRST_US), engine->timeout_us / 2);
    path->probe_us = engine->now_us + path->backoff_us;
}

static void path_reset(struct route *route, unsigned rail, bool fence)
{
    struct gpt_engine *engine = route->channel.transport->engine;
    struct path *path = &route->paths[rail];

    ops_of(route)->reset(&route->channel, rail);
    path->up_after_fence = false;
    if (path->state == PATH_FENCING)
        return;
    if (path->state == PATH_BROKEN && engine->now_us - path->up_us > STEADY_US)
        path->backoff_us = 0;
    path_back_off(engine, path);
    collect_withdraw(route, rail);
    path->heard_us = engine->now_us;
    path_set_state(route, rail, fence ? PATH_FENCING : PATH_DOWN);
    if (fence)
        send_about_rail(route, FRAME_FENCE, rail);
}

static void route_advance(struct route *route)
{
    struct gpt_peer *peer = route->channel.peer;
    struct gpt_engine *engine = peer->engine;

    if (!route->settled && engine_reached(engine, peer->connected_us + engine->timeout_us))
        channel_settle(&route->channel, route->paths_up ? NULL : "its set-up got no answer");
    for (unsigned rail = 0; rail < route->path_count; rail++) {
        const struct path *path = &route->paths[rail];

        if (path->state == PATH_BROKEN)
            path_reset(route, rail, true);
        if (path->state == PATH_FENCING &&
            engine_reached(engine, path->heard_us + engine->timeout_us))
            cable_break(peer->cable, GPT_UNREACHABLE, "no answer in %u ms",
                        engine->settings.timeout_ms);
    }
}

void routes_advance(struct gpt_peer *peer)
{
    for (unsigned i = 0; i < peer->engine->slot_count; i++) {
        if (peer->routes[i])
            route_advance(peer->routes[i]);
    }
}

static void path_probe(struct route *route, unsigned rail)
{
    struct gpt_engine *engine = route->channel.transport->engine;
    struct path *path = &route->paths[rail];

    if (path->state != PATH_DOWN || !path->why[0] || !engine_reached(engine, path->probe_us))
        return;
    path_back_off(engine, path);
    engine_due(engine, 0);
    if (route->channel.leads)
        ops_of(route)->revive(&route->channel, rail);
    else
        send_about_rail(route, FRAME_PROBE, rail);
}

void routes_probe(struct gpt_peer *peer)
{
    for (unsigned i = 0; i < peer->engine->slot_count; i++) {
        struct route *route = peer->routes[i];

        for (unsigned rail = 0; route && route->settled && rail < route->path_count; rail++)
            path_probe(route, rail);
    }
}

static bool rail_arm(struct route *route, unsigned rail)
{
    const struct transport_ops *ops = ops_of(route);
    const struct slice *oldest = route->channel.rails[rail].oldest;

    if (!oldest || !ops->arm)
        return true;
    if (!ops->arm(&route->channel, rail))
        return false;
    if (ops->poll)
        ops->poll(&route->channel, rail);
    return oldest->status == SLICE_PENDING && route->paths[rail].state == PATH_UP;
}

bool routes_arm(struct gpt_peer *peer)
{
    for (unsigned i = 0; i < peer->engine->slot_count; i++) {
        for (unsigned rail = 0; peer->routes[i] && rail < peer->routes[i]->path_count; rail++) {
            if (!rail_arm(peer->routes[i], rail))
                return false;
        }
    }
    return true;
}

/* Frames */

static struct route *route_at(struct gpt_peer *peer, uint8_t slot)
{
    return slot < TRANSPORTS_MAX ? peer->routes[slot] : NULL;
}

static struct route *read_rail_name(struct gpt_peer *peer, const char *body, size_t size,
                                    unsigned *rail)
{
    struct rail_name name;

    if (size != sizeof name)
        return NULL;
    memcpy(&name, body, sizeof name);
    *rail = name.rail;
    return name.rail < RAILS_MAX ? route_at(peer, name.slot) : NULL;
}

bool route_on_twin(struct gpt_peer *peer, const char *body, size_t size)
{
    struct route *route = size > 0 ? route_at(peer, body[0]) : NULL;

    return route && ops_of(route)->message &&
           ops_of(route)->message(&route->channel, body + 1, size - 1);
}

bool route_on_fence(struct gpt_peer *peer, const char *body, size_t size)
{
    unsigned rail;
    struct route *route = read_rail_name(peer, body, size, &rail);

    if (!route)
        return false;
    rail_down(&route->channel, rail, "the peer saw it fail");
    path_reset(route, rail, route->paths[rail].pending > 0);
    send_about_rail(route, FRAME_FENCED, rail);
    return true;
}

bool route_on_fenced(struct gpt_peer *peer, const char *body, size_t size)
{
    unsigned rail;
    struct route *route = read_rail_name(peer, body, size, &rail);

    if (!route || route->paths[rail].state != PATH_FENCING)
        return false;
    path_set_state(route, rail, PATH_DOWN);
    collect_retry(route, rail);
    if (route->paths[rail].up_after_fence)
        rail_up(&route->channel, rail);
    return true;
}

bool route_on_probe(struct gpt_peer *peer, const char *body, size_t size)
{
    unsigned rail;
    struct route *route = read_rail_name(peer, body, size, &rail);

    if (!route || !route->channel.leads)
        return false;
    path_probe(route, rail);
    return true;
}
