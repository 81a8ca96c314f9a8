/*
 * schedule.c - cut a peer's queued work into slices, and place them on rails.
 *
 * 1. A task begins as one piece. Slices are cut from its front, and a slice whose rail fails goes
 *    back to the front of the queue. The task ends with its last piece.
 * 2. A transport is the first that reaches both buffers directly, else the first that reaches the
 *    remote one, with staging. A rail is the one that would finish the slice first.
 * 3. Queues, windows, staging memory and deadlines are each peer's own, so none holds up another.
 */
#include "transports/transfer/piece.h"

/* Small slices stay on one rail for this long, so that they share a system call. */
#define RUN_BYTES (256 << 10)
/* Now and then rails take turns, or one that was once slow would never be measured again. */
#define TURN_EVERY 64
/* How much of a second's max_bandwidth may go at once. */
#define BURSTS_PER_SECOND 50

/* Slices on their way to one call of submit(). */
struct burst {
    struct route *route;
    unsigned rail;
    uint64_t bytes;
    size_t count;
    bool placed;
    struct slice *slices[BURST_SLICES_MAX];
};

void schedule_task(struct task *task)
{
    queue_push(&task->remote->peer->queues[task->queue], piece_new(task, 0, task->length));
}

void schedule_done(struct gpt_engine *engine)
{
    struct piece_queue spares = { engine->spare_pieces };

    while (spares.first)
        g_free(queue_pop(&spares));
}

void schedule_purge(struct gpt_peer *peer, int status, const char *why)
{
    for (unsigned i = 0; i < PRIORITY_COUNT; i++) {
        struct piece_queue old = peer->queues[i];

        peer->queues[i].first = NULL;
        for (struct piece *piece; (piece = queue_pop(&old));) {
            if (!task_is_doomed(piece->task) && status != GPT_OK)
                task_fail(piece->task, status, "%s", why);
            if (piece->task->status == GPT_OK)
                queue_push(&peer->queues[i], piece);
            else
                piece_end(piece);
        }
    }
}

int64_t schedule_next_turn(struct gpt_peer *peer)
{
    struct gpt_engine *engine = peer->engine;
    double per_us = (double)engine->settings.max_bandwidth / G_USEC_PER_SEC;

    peer->allowance_bytes =
        MIN(peer->allowance_bytes + (double)(engine->now_us - peer->allowance_us) * per_us,
            (double)engine->settings.max_bandwidth / BURSTS_PER_SECOND);
    peer->allowance_us = engine->now_us;
    return engine->now_us - (int64_t)(MIN(peer->allowance_bytes, 0) / per_us);
}

static bool region_suits(const struct gpt_region *region, const struct route *route)
{
    return region && (region->reach & 1U << route->slot) &&
           (region->buffer.kind & route->channel.transport->local_kinds);
}

static bool route_serves(struct route *route, struct task *task, bool staged)
{
    return route && route->paths_up > 0 && (staged || region_suits(task->local, route)) &&
           ((task->remote->attached & 1U << route->slot) || segment_attach(task->remote, route)) &&
           (!staged || region_suits(stage_region(route->channel.peer), route));
}

static struct route *choose_route(struct gpt_peer *peer, struct task *task)
{
    for (int staged = 0; staged < 2 && task->hint >= 0; staged++) {
        if (route_serves(peer->routes[task->hint], task, staged))
            return peer->routes[task->hint];
    }
    for (int staged = 0; staged < 2; staged++) {
        for (unsigned i = 0; i < peer->engine->slot_count; i++) {
            if (route_serves(peer->routes[i], task, staged))
                return peer->routes[i];
        }
    }
    return NULL;
}

static bool rail_has_room(const struct route *route, unsigned index, const struct task *task)
{
    const struct rail *rail = &route->channel.rails[index];
    const struct path *path = &route->paths[index];

    if (task->queue == 0) /* urgent, for which some room is kept */
        return path->pending < rail->depth;
    return path->pending < rail->depth - rail->depth / 8 &&
           path->pending_bytes < rail->window_bytes;
}

static unsigned rail_distance(struct route *route, unsigned index, const struct gpt_region *local)
{
    const struct transport_ops *ops = route->channel.transport->ops;

    return ops->distance && region_suits(local, route)
               ? ops->distance(&route->channel, index, local->handles[route->slot])
               : 1;
}

static unsigned choose_rail(struct route *route, const struct piece *piece)
{
    unsigned best = 0, turn = route->picks / TURN_EVERY % route->path_count;
    double best_seconds = G_MAXDOUBLE;

    if (++route->picks % TURN_EVERY == 0 && route->paths[turn].state == PATH_UP &&
        route->paths[turn].pending == 0)
        return turn;
    for (unsigned i = 0; i < route->path_count; i++) {
        const struct rail *rail = &route->channel.rails[i];
        uint64_t bytes = route->paths[i].pending_bytes + MIN(piece->length, rail->slice_bytes_max);
        double seconds = (double)bytes / (double)MAX(rail->bytes_per_second, 1) *
                         rail_distance(route, i, piece->task->local);

        if (route->paths[i].state == PATH_UP && seconds < best_seconds) {
            best = i;
            best_seconds = seconds;
        }
    }
    return best;
}

static void burst_submit(struct burst *burst)
{
    struct route *route = burst->route;

    if (burst->count > 0)
        route->channel.transport->ops->submit(&route->channel, burst->rail, burst->slices,
                                              burst->count);
    burst->count = burst->bytes = 0;
}

/* Points the burst at the rail for this piece. False if that rail is full. */
static bool burst_aim(struct burst *burst, struct route *route, const struct piece *piece)
{
    unsigned rail = burst->rail;

    if (burst->route != route || burst->count == 0 ||
        (route->paths_up > 1 && burst->bytes >= RUN_BYTES))
        rail = choose_rail(route, piece);
    if (burst->route != route || burst->rail != rail)
        burst_submit(burst);
    burst->route = route;
    burst->rail = rail;
    return route->paths[rail].state == PATH_UP && rail_has_room(route, rail, piece->task);
}

static void burst_add(struct burst *burst, struct piece *piece, struct gpt_region *local,
                      char *address)
{
    struct route *route = burst->route;
    struct rail *rail = &route->channel.rails[burst->rail];
    struct path *path = &route->paths[burst->rail];
    const struct task *task = piece->task;

    piece->slice = (struct slice){
        .op = task->op,
        .length = piece->length,
        .local = address,
        .local_buffer = &local->buffer,
        .local_handle = local->handles[route->slot],
        .remote_buffer = &task->remote->buffer,
        .remote_handle = task->remote->handles[route->slot],
        .remote_offset = task->remote_offset + piece->offset,
    };
    if (rail->oldest) {
        path->newest->next = &piece->slice;
    } else {
        rail->oldest = &piece->slice;
        path->mark_us = path->heard_us = local->engine->now_us;
    }
    path->newest = &piece->slice;
    path->pending++;
    path->pending_bytes += piece->length;
    route->channel.peer->allowance_bytes -= (double)piece->length;
    burst->placed = true;
    burst->bytes += piece->length;
    burst->slices[burst->count++] = &piece->slice;
    if (burst->count == BURST_SLICES_MAX)
        burst_submit(burst);
}

/* Takes `length` bytes off the front of the queue. */
static struct piece *cut(struct piece_queue *queue, uint64_t length)
{
    struct piece *rest = queue->first, *piece;

    if (length == rest->length)
        return queue_pop(queue);
    piece = piece_new(rest->task, rest->offset, length);
    piece->switches = rest->switches;
    rest->offset += length;
    rest->length -= length;
    return piece;
}

static bool place_staged(struct burst *burst, struct piece_queue *queue, uint64_t length)
{
    struct gpt_peer *peer = burst->route->channel.peer;
    struct task *task = queue->first->task;
    struct stage_chunk *chunk;
    char *address = stage_take(peer, task->local, length, &chunk);
    struct piece *piece;
    struct error err;

    if (!address)
        return false;
    piece = cut(queue, length);
    piece->chunk = chunk;
    if (task->op == GPT_WRITE &&
        !buffer_copy_out(&task->local->buffer, task->local_offset + piece->offset, address, length,
                         &err)) {
        task_fail(task, GPT_FAILED, "%s", err.text);
        piece_end(piece);
        return true;
    }
    burst_add(burst, piece, stage_region(peer), address);
    /* This chunk travels while the next is copied. */
    if (burst->bytes >= STAGE_CHUNK_BYTES)
        burst_submit(burst);
    return true;
}

/* Places a slice of the queue's first piece. False if it must wait. */
static bool place(struct burst *burst, struct route *route, struct piece_queue *queue)
{
    struct gpt_peer *peer = route->channel.peer;
    uint64_t bandwidth = peer->engine->settings.max_bandwidth, length;
    struct task *task = queue->first->task;
    struct piece *piece;

    if (bandwidth > 0 && !engine_reached(peer->engine, schedule_next_turn(peer)))
        return false;
    if (!burst_aim(burst, route, queue->first))
        return false;
    length = MIN(queue->first->length, route->channel.rails[burst->rail].slice_bytes_max);
    if (bandwidth > 0)
        length = MIN(length, 1 + bandwidth / BURSTS_PER_SECOND);
    if (!region_suits(task->local, route))
        return place_staged(burst, queue, MIN(length, STAGE_CHUNK_BYTES));
    piece = cut(queue, length);
    burst_add(burst, piece, task->local,
              task->local->buffer.address + task->local_offset + piece->offset);
    return true;
}

/* Fails a task that has no path, unless one may yet come. */
static bool give_up(struct gpt_peer *peer, struct task *task)
{
    struct gpt_engine *engine = peer->engine;
    g_autoptr(GString) why = NULL;
    bool hope = !peer->cable && !peer->removed;

    for (unsigned i = 0; i < engine->slot_count; i++)
        hope |= peer->routes[i] && !peer->routes[i]->paths_up && route_may_return(peer->routes[i]);
    if (!peer->stranded_us)
        peer->stranded_us = engine->now_us;
    if (hope && !engine_reached(engine, peer->stranded_us + engine->timeout_us))
        return false;
    if (!peer->cable) {
        task_fail(task, GPT_UNREACHABLE, "%s", peer->why);
        return true;
    }
    why = g_string_new("no transport reaches it");
    for (unsigned i = 0; i < engine->slot_count; i++) {
        const char *absence = route_absence(peer, i);

        if (!absence)
            absence = task->remote->declined[i] ? task->remote->declined[i]
                                                : "it cannot use the local memory, nor stage it";
        g_string_append_printf(why, "; %s: %s", engine->slots[i].transport.ops->name, absence);
    }
    task_fail(task, GPT_FAILED, "%s", why->str);
    return true;
}

/* Empties the queue, or returns false. */
static bool dispatch_queue(struct gpt_peer *peer, struct piece_queue *queue, struct burst *burst)
{
    while (queue->first) {
        struct task *task = queue->first->task;
        struct route *route;

        if (task_is_doomed(task)) {
            piece_end(queue_pop(queue));
        } else if ((route = choose_route(peer, task))) {
            peer->stranded_us = 0;
            if (!place(burst, route, queue))
                return false;
        } else if (!give_up(peer, task)) {
            return false;
        }
    }
    return true;
}

static bool has_queued(const struct gpt_peer *peer)
{
    return peer->queues[0].first || peer->queues[1].first || peer->queues[2].first;
}

void schedule_advance(struct gpt_peer *peer)
{
    struct gpt_engine *engine = peer->engine;
    struct burst burst;

    if (peer->unfinished == 0)
        return;
    collect_ended(peer);
    if (!has_queued(peer))
        return;
    burst.route = NULL;
    burst.placed = false;
    burst.rail = burst.count = burst.bytes = 0;
    routes_probe(peer);
    for (unsigned i = 0; i < PRIORITY_COUNT && dispatch_queue(peer, &peer->queues[i], &burst); i++)
        continue;
    burst_submit(&burst);
    if (!burst.placed)
        return;
    /* Some transports finish in submit(), which takes time and makes room. */
    engine->progress.active_us = engine->now_us = g_get_monotonic_time();
    if (collect_ended(peer) && has_queued(peer))
        engine_due(engine, 0);
}
