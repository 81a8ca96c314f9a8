/*
 * notify.c - notifications, and the queue of events that they share with connections' comings and
 * goings.
 *
 * A sender may have CREDIT_BYTES unreceived. The receiver gives credit back as the caller takes
 * events, so it can always read its socket, and other traffic never waits behind them.
 */
#include <stdalign.h>
#include <string.h>

#include "transports/transfer/runtime.h"

#define CREDIT_BYTES ((size_t)8 << 20)
#define CREDIT_RETURN_BYTES (CREDIT_BYTES / 4)
#define EVENT_OVERHEAD_BYTES 128
/* For a caller that takes no events, while a connection flaps. */
#define STATUS_EVENTS_MAX 1024

struct event {
    struct gpt_event public;
    uint64_t connection;
    alignas(max_align_t) char data[];
};

struct sender {
    struct gpt_peer *peer;
    uint64_t connection;
    size_t cost;
};

struct receiver {
    struct gpt_engine *engine;
    struct gpt_peer *peer;
    struct gpt_peer *found;
};

static size_t cost_of(size_t size)
{
    return size + EVENT_OVERHEAD_BYTES;
}

static void event_push(struct gpt_peer *peer, enum gpt_event_kind kind, const char *data,
                       size_t size)
{
    struct event *event = g_malloc(sizeof *event + size + 1);

    event->public = (struct gpt_event){ peer, peer->incarnation, event->data, size, kind };
    event->connection = peer->connections;
    *(char *)mempcpy(event->data, data, size) = '\0';
    g_queue_push_tail(&peer->events, event);
    peer->engine->news = true;
}

/* Drops the newest disconnection and connection, of which the next event then tells as much. */
static void forget_last_flap(struct gpt_peer *peer)
{
    GList *link = peer->events.tail;

    for (int dropped = 0; dropped < 2;) {
        GList *previous = link->prev;

        if (((struct event *)link->data)->public.kind != GPT_NOTIFICATION) {
            g_free(link->data);
            g_queue_delete_link(&peer->events, link);
            peer->status_events--;
            dropped++;
        }
        link = previous;
    }
}

void notify_connection(struct gpt_peer *peer, enum gpt_event_kind kind, const char *why)
{
    if (peer->status_events >= STATUS_EVENTS_MAX)
        forget_last_flap(peer);
    peer->status_events++;
    peer->credit_used = peer->credit_owed = peer->credit_held = 0;
    event_push(peer, kind, why, strlen(why));
}

bool notify_on_notification(struct gpt_peer *peer, const char *body, size_t size)
{
    peer->credit_held += cost_of(size);
    if (peer->credit_held > CREDIT_BYTES)
        return false;
    event_push(peer, GPT_NOTIFICATION, body, size);
    return true;
}

bool notify_on_credit(struct gpt_peer *peer, const char *body, size_t size)
{
    uint64_t credit;

    if (size != sizeof credit)
        return false;
    memcpy(&credit, body, sizeof credit);
    if (credit > peer->credit_used)
        return false;
    peer->credit_used -= credit;
    peer->engine->news = true;
    return true;
}

static bool sender_is_cut_off(const struct sender *sender)
{
    return !sender->peer->cable || sender->peer->connections != sender->connection;
}

static bool sender_has_credit(void *data)
{
    const struct sender *sender = data;

    return sender_is_cut_off(sender) || sender->peer->credit_used + sender->cost <= CREDIT_BYTES;
}

static bool sender_is_gone(void *data)
{
    return sender_is_cut_off(data);
}

/* Takes a turn in max_bandwidth and waits for it. Requests cannot then take the turn first. */
static int await_bandwidth(struct sender *sender, size_t size, int64_t deadline_us)
{
    struct gpt_peer *peer = sender->peer;
    int64_t turn_us;
    int status = GPT_OK;

    if (peer->engine->settings.max_bandwidth == 0)
        return GPT_OK;
    peer->engine->now_us = g_get_monotonic_time();
    turn_us = schedule_next_turn(peer);
    peer->allowance_bytes -= (double)size;
    if (turn_us > peer->engine->now_us)
        status = progress_wait(peer->engine, sender_is_gone, sender, MIN(turn_us, deadline_us));
    if (status == GPT_TIMEOUT && turn_us <= deadline_us)
        return GPT_OK;
    if (status != GPT_OK)
        peer->allowance_bytes += (double)size;
    return status;
}

int gpt_notify(struct gpt_peer *peer, const void *data, size_t size, int timeout_ms)
{
    LOCKED(peer->engine);
    struct sender sender = { peer, peer->connections, cost_of(size) };
    int64_t deadline_us = deadline_after(timeout_ms);
    int status;

    if (size > GPT_NOTIFICATION_BYTES_MAX)
        return refuse(GPT_INVALID, "a notification holds at most %d bytes, not %zu",
                      GPT_NOTIFICATION_BYTES_MAX, size);
    status = await_bandwidth(&sender, size, deadline_us);
    if (status == GPT_OK)
        status = progress_wait(peer->engine, sender_has_credit, &sender, deadline_us);
    if (status == GPT_TIMEOUT)
        return refuse(status, "peer %s: no room for a notification in %d ms", peer->name,
                      timeout_ms);
    if (status != GPT_OK)
        return status;
    if (sender_is_cut_off(&sender))
        return refuse(GPT_UNREACHABLE, "peer %s: %s", peer->name, peer->why);
    peer->credit_used += sender.cost;
    peer->bytes_sent += size;
    cable_send(peer->cable, FRAME_NOTIFICATION, data, size);
    engine_advance(peer->engine);
    return GPT_OK;
}

static bool receiver_finds_event(void *data)
{
    struct receiver *receiver = data;
    struct gpt_engine *engine = receiver->engine;

    if (receiver->peer) {
        receiver->found = receiver->peer;
        return receiver->peer->events.length > 0;
    }
    for (guint i = 0; i < engine->peers->len; i++) {
        receiver->found = engine->peers->pdata[++engine->next_peer % engine->peers->len];
        if (receiver->found->events.length > 0)
            return true;
    }
    return false;
}

static void give_credit(struct gpt_peer *peer, size_t cost)
{
    uint64_t owed = peer->credit_owed += cost;

    if (owed < CREDIT_RETURN_BYTES)
        return;
    peer->credit_held -= owed;
    peer->credit_owed = 0;
    cable_send(peer->cable, FRAME_CREDIT, &owed, sizeof owed);
    engine_advance(peer->engine);
}

struct gpt_event *gpt_receive(struct gpt_engine *engine, struct gpt_peer *peer, int timeout_ms)
{
    LOCKED(engine);
    struct receiver receiver = { engine, peer };
    int status = progress_wait(engine, receiver_finds_event, &receiver, deadline_after(timeout_ms));
    struct event *event;

    if (status == GPT_TIMEOUT)
        refuse(status, "nothing was received in %d ms", timeout_ms);
    if (status != GPT_OK)
        return NULL;
    peer = receiver.found;
    event = g_queue_pop_head(&peer->events);
    if (event->public.kind != GPT_NOTIFICATION)
        peer->status_events--;
    else if (peer->cable && event->connection == peer->connections)
        give_credit(peer, cost_of(event->public.size));
    return &event->public;
}

void gpt_event_free(struct gpt_event *event)
{
    g_free(event);
}
