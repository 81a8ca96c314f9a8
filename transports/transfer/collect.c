/*
 * collect.c - take slices off their rails: count those that ended, and fail over the others.
 *
 * A rail's deadline runs from when it last moved anything, so a slow rail is not a dead one.
 */
#include "transports/transfer/piece.h"

#define SWITCHES_MAX 3
#define SAMPLE_BYTES MIB(1)

static struct gpt_metrics *metrics_of(const struct route *route)
{
    return &route->channel.transport->engine->slots[route->slot].metrics;
}

static void count_request(struct gpt_metrics *metrics, const struct task *task, int64_t now_us)
{
    uint64_t latency_us = MAX(now_us - task->submitted_us, 0);
    unsigned bucket = latency_us ? g_bit_storage(latency_us) : 0;

    metrics->requests += task->members;
    metrics->latency_sum_us += latency_us * task->members;
    metrics->latency[MIN(bucket, GPT_LATENCY_BUCKETS - 1)] += task->members;
}

static void piece_completed(struct route *route, struct piece *piece)
{
    struct gpt_metrics *metrics = metrics_of(route);
    struct gpt_peer *peer = route->channel.peer;
    struct task *task = piece->task;

    if (piece->chunk && task->op == GPT_READ) {
        struct error err;

        if (!buffer_copy_in(&task->local->buffer, task->local_offset + piece->offset,
                            piece->slice.local, piece->length, &err)) {
            task_fail(task, GPT_FAILED, "%s", err.text);
            return;
        }
    }
    task->done += piece->length;
    metrics->bytes += piece->length;
    metrics->staged_bytes += piece->chunk ? piece->length : 0;
    peer->bytes_sent += task->op == GPT_WRITE ? piece->length : 0;
    if (task->done == task->length)
        count_request(metrics, task, peer->engine->now_us);
}

/* Takes the oldest slice off a rail. One that has not ended waits for the fence. */
static void collect_oldest(struct route *route, unsigned rail)
{
    struct path *path = &route->paths[rail];
    struct piece *piece = piece_of(route->channel.rails[rail].oldest);

    route->channel.rails[rail].oldest = piece->slice.next;
    path->pending--;
    path->pending_bytes -= piece->length;
    if (piece->slice.status == SLICE_COMPLETED) {
        path->sample_bytes += piece->length;
        piece_completed(route, piece);
        piece_end(piece);
        return;
    }
    metrics_of(route)->failures++;
    if (piece->slice.status == SLICE_REFUSED) {
        task_fail(piece->task, piece->slice.refusal, "%s", refusal_text(piece->slice.refusal));
        piece_end(piece);
    } else {
        queue_push_front(&path->fenced, piece);
    }
}

static void path_measure(struct path *path, struct rail *rail, int64_t now_us)
{
    path->sample_us += now_us - path->mark_us;
    path->mark_us = path->heard_us = now_us;
    if (path->sample_bytes < SAMPLE_BYTES || path->sample_us <= 0)
        return;
    rail->bytes_per_second =
        (3 * rail->bytes_per_second + path->sample_bytes * G_USEC_PER_SEC / path->sample_us) / 4;
    path->sample_bytes = 0;
    path->sample_us = 0;
}

static void path_check_deadline(struct route *route, unsigned index)
{
    struct gpt_engine *engine = route->channel.transport->engine;
    const struct rail *rail = &route->channel.rails[index];
    struct path *path = &route->paths[index];

    engine->in_flight = true;
    engine->polling |= route->channel.transport->ops->arm != NULL;
    if (path->activity_seen != rail->activity) {
        path->activity_seen = rail->activity;
        path->heard_us = engine->now_us;
    }
    if (engine_reached(engine, path->heard_us + engine->timeout_us)) {
        g_autofree char *why = g_strdup_printf("no answer in %u ms", engine->settings.timeout_ms);

        rail_down(&route->channel, index, why);
    }
}

static bool collect_rail(struct route *route, unsigned index)
{
    const struct transport *transport = route->channel.transport;
    struct rail *rail = &route->channel.rails[index];
    struct path *path = &route->paths[index];
    uint32_t before = path->pending;

    if (!rail->oldest || path->state != PATH_UP)
        return false;
    if (transport->ops->poll)
        transport->ops->poll(&route->channel, index);
    while (rail->oldest &&
           (rail->oldest->status == SLICE_COMPLETED || rail->oldest->status == SLICE_REFUSED))
        collect_oldest(route, index);
    if (path->pending < before)
        path_measure(path, rail, transport->engine->now_us);
    if (rail->oldest)
        path_check_deadline(route, index);
    return path->pending < before;
}

bool collect_ended(struct gpt_peer *peer)
{
    bool any = false;

    for (unsigned i = 0; i < peer->engine->slot_count; i++) {
        for (unsigned rail = 0; peer->routes[i] && rail < peer->routes[i]->path_count; rail++)
            any |= collect_rail(peer->routes[i], rail);
    }
    if (any)
        peer->engine->progress.active_us = peer->engine->now_us;
    return any;
}

/* Failing over */

void collect_withdraw(struct route *route, unsigned rail)
{
    while (route->channel.rails[rail].oldest)
        collect_oldest(route, rail);
}

/* Of the pieces that fail together, the first speaks for all. */
static void note_cause(struct task *task, unsigned attempt, const char *transport, const char *why)
{
    g_autofree char *earlier = NULL;

    if (attempt <= task->switches)
        return;
    task->switches = attempt;
    earlier = task->why;
    task->why =
        g_strdup_printf("%s%s%s %s", earlier ? earlier : "", earlier ? "; " : "", transport, why);
}

/* Eight rails behind one dead switch fail one by one, and would use up the whole budget. */
static void hint_at_another_transport(struct task *task, const struct route *failed)
{
    const struct gpt_peer *peer = failed->channel.peer;

    for (unsigned i = 0; i < peer->engine->slot_count; i++) {
        if (i != failed->slot && peer->routes[i] && peer->routes[i]->paths_up > 0 &&
            !task->remote->declined[i]) {
            task->hint = (int8_t)i;
            return;
        }
    }
}

void collect_retry(struct route *route, unsigned rail)
{
    struct path *path = &route->paths[rail];

    for (struct piece *piece; (piece = queue_pop(&path->fenced));) {
        struct task *task = piece->task;

        if (!task_is_doomed(task))
            note_cause(task, ++piece->switches, route->channel.transport->ops->name, path->why);
        if (piece->switches > SWITCHES_MAX)
            task_fail(task, GPT_FAILED, "gave up after %d switches of path", SWITCHES_MAX);
        if (task->status != GPT_OK) {
            piece_end(piece);
            continue;
        }
        if (piece->switches == SWITCHES_MAX)
            hint_at_another_transport(task, route);
        metrics_of(route)->failovers++;
        g_clear_pointer(&piece->chunk, stage_give_back);
        queue_push_front(&route->channel.peer->queues[task->queue], piece);
    }
}
