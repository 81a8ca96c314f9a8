/*
 * peer.c - peers, as callers see them. A peer's struct lasts as long as its engine.
 */
#include <errno.h>
#include <string.h>
#include <unistd.h>

#include "transports/transfer/runtime.h"

struct gpt_peer *peer_named(struct gpt_engine *engine, const char *name)
{
    EACH(struct gpt_peer, peer, engine->peers) {
        if (str_equal(peer->name, name))
            return peer;
    }
    return NULL;
}

static struct gpt_peer *peer_new(struct gpt_engine *engine, const char *name)
{
    struct gpt_peer *peer = g_new0(struct gpt_peer, 1);

    peer->engine = engine;
    peer->name = g_strdup(name);
    peer->removed = true;
    g_ptr_array_add(engine->peers, peer);
    return peer;
}

void peer_free(struct gpt_peer *peer)
{
    g_queue_clear_full(&peer->events, g_free);
    explicit_bzero(peer->key, sizeof peer->key);
    g_free(peer->stage);
    g_free(peer->name);
    g_free(peer);
}

struct gpt_peer *gpt_peer_add(struct gpt_engine *engine, const char *name,
                              const uint8_t key[GPT_KEY_BYTES], const char *address, int port)
{
    LOCKED(engine);
    struct sockaddr_storage parsed = { 0 };
    struct gpt_peer *peer;

    if (!name_check("a peer", name) || (address && !address_parse(address, port, &parsed)))
        return NULL;
    if (!key || str_equal(name, engine->settings.name) || (address && port == 0)) {
        refuse(GPT_INVALID,
               "peer %s: it needs a key, a port with its address, and another name than this "
               "engine's",
               name);
        return NULL;
    }
    peer = peer_named(engine, name);
    if (!peer)
        peer = peer_new(engine, name);
    if (!peer->removed && memcmp(peer->key, key, GPT_KEY_BYTES) == 0 &&
        memcmp(&peer->address, &parsed, sizeof parsed) == 0)
        return peer;
    contact_drop(peer, GPT_UNREACHABLE,
                 peer->cable ? "its address or key has changed" : "it has not connected yet");
    memcpy(peer->key, key, GPT_KEY_BYTES);
    peer->address = parsed;
    peer->removed = false;
    engine_advance(engine);
    return peer;
}

struct gpt_peer *gpt_peer_find(struct gpt_engine *engine, const char *name)
{
    LOCKED(engine);
    struct gpt_peer *peer = peer_named(engine, name);

    if (peer && !peer->removed)
        return peer;
    refuse(GPT_NOT_FOUND, "there is no peer named %s", name ? name : "NULL");
    return NULL;
}

void gpt_peer_remove(struct gpt_peer *peer)
{
    LOCKED(peer->engine);

    contact_drop(peer, GPT_UNREACHABLE, "it has been removed");
    schedule_purge(peer, GPT_UNREACHABLE, peer->why);
    explicit_bzero(peer->key, sizeof peer->key);
    peer->address.ss_family = AF_UNSPEC;
    peer->removed = true;
    engine_advance(peer->engine);
}

int gpt_peer_adopt(struct gpt_peer *peer, int fd, int dials)
{
    LOCKED(peer->engine);
    int type = 0;

    getsockopt(fd, SOL_SOCKET, SO_TYPE, &type, &(socklen_t){ sizeof type });
    if (type != SOCK_STREAM || peer->removed) {
        close(fd);
        return refuse(GPT_INVALID, "peer %s: %s", peer->name,
                      peer->removed ? peer->why : "the descriptor is not a stream socket");
    }
    contact_drop(peer, GPT_UNREACHABLE, "it has not answered on the adopted connection yet");
    peer->attempt = cable_new(peer->engine, fd, peer, dials);
    peer->attempt->adopted = true;
    engine_advance(peer->engine);
    return GPT_OK;
}

static bool peer_is_ready(const struct gpt_peer *peer)
{
    return peer->cable && routes_settled(peer);
}

static bool peer_has_answer(void *data)
{
    const struct gpt_peer *peer = data;

    return peer_is_ready(peer) || peer->removed || peer->denials >= DENIALS_MAX;
}

int peer_await(struct gpt_peer *peer, int64_t deadline_us)
{
    /* The other end may have been put right since. */
    if (peer->denials >= DENIALS_MAX && peer->address.ss_family != AF_UNSPEC && deadline_us) {
        peer->dial_us = peer->denials = 0;
        engine_advance(peer->engine);
    }
    if (progress_wait(peer->engine, peer_has_answer, peer, deadline_us) == GPT_CANCELLED)
        return GPT_CANCELLED;
    if (peer_is_ready(peer))
        return GPT_OK;
    if (peer->cable)
        return refuse(GPT_UNREACHABLE, "peer %s: transports are not agreed yet", peer->name);
    return refuse(peer->status == GPT_DENIED ? GPT_DENIED : GPT_UNREACHABLE, "peer %s: %s",
                  peer->name, peer->why);
}

int gpt_peer_wait(struct gpt_peer *peer, int timeout_ms)
{
    LOCKED(peer->engine);

    return peer_await(peer, deadline_after(timeout_ms));
}

const char *gpt_peer_name(const struct gpt_peer *peer)
{
    return peer->name;
}

static void describe_transports(const struct gpt_peer *peer, struct gpt_peer_info *info)
{
    g_autoptr(GString) detail = g_string_new(NULL);

    for (unsigned slot = 0; slot < peer->engine->slot_count; slot++) {
        const char *name = peer->engine->slots[slot].transport.ops->name;
        const char *absence = route_absence(peer, slot);
        const char *miss = peer->engine->slots[slot].last_miss;

        if (!absence) {
            if (miss[0])
                g_string_append_printf(detail, "%s%s", detail->len ? "; " : "", miss);
            g_strlcpy(info->transport, name, sizeof info->transport);
            info->rails = peer->routes[slot]->paths_up;
            break;
        }
        g_string_append_printf(detail, "%s%s: %s", detail->len ? "; " : "", name, absence);
    }
    if (peer->last_miss[0])
        g_string_append_printf(detail, "%s%s", detail->len ? "; " : "", peer->last_miss);
    g_strlcpy(info->detail, detail->str, sizeof info->detail);
}

void gpt_peer_info(struct gpt_peer *peer, struct gpt_peer_info *info)
{
    LOCKED(peer->engine);

    *info = (struct gpt_peer_info){
        .incarnation = peer->incarnation,
        .connections = peer->connections,
        .bytes_sent = peer->bytes_sent,
        .connected = peer->cable != NULL,
        .encrypted = peer->cable && peer->cable->encrypted,
    };
    if (peer->cable)
        describe_transports(peer, info);
    else
        g_strlcpy(info->detail, peer->why, sizeof info->detail);
}

size_t gpt_peer_rails(struct gpt_peer *peer, struct gpt_rail_info *rails, size_t capacity)
{
    LOCKED(peer->engine);
    size_t count = 0;

    for (unsigned slot = 0; slot < peer->engine->slot_count; slot++) {
        const struct route *route = peer->routes[slot];

        for (unsigned i = 0; route && i < route->path_count && count < capacity; i++) {
            const struct rail *rail = &route->channel.rails[i];
            struct gpt_rail_info *info = &rails[count++];

            *info =
                (struct gpt_rail_info){ rail->bytes_per_second, route->paths[i].state == PATH_UP };
            g_strlcpy(info->transport, route->channel.transport->ops->name, sizeof info->transport);
            g_strlcpy(info->name, rail->name, sizeof info->name);
            g_strlcpy(info->detail, info->up ? rail->about : route->paths[i].why,
                      sizeof info->detail);
        }
    }
    return count;
}
