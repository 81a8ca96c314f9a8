/*
 * contact.c - keep one control connection to each peer.
 *
 * After the handshake the dialler says hello, and the other end answers with its own or refuses.
 *
 * 1. An end says hello only after dropping its old connection with all of its channels. So a new
 *    connection is a fence for everything that was sent before it.
 * 2. When both dial at once, the connection from the name that sorts first wins. Hellos are
 *    numbered, so that the loser's is recognised if it arrives late.
 * 3. Connections that have not proved a key are bounded in number and in time.
 */
#include <errno.h>
#include <string.h>
#include <sys/epoll.h>

#include "base/text.h"
#include "transports/transfer/runtime.h"

#define PROTOCOL 1
#define STRANGERS_MAX 64
#define REDIAL_FIRST_US 20000
#define REDIAL_MAX_US 2000000

/* Accepting */

static bool is_stranger(const struct cable *cable)
{
    return !cable->dials && !cable->adopted && cable->state < CABLE_GREETING;
}

/* The oldest goes, since a real peer needs only moments. */
static void make_room_for_stranger(struct gpt_engine *engine)
{
    struct cable *oldest = NULL;
    unsigned count = 0;

    EACH(struct cable, cable, engine->cables) {
        if (is_stranger(cable) && count++ == 0)
            oldest = cable;
    }
    if (count >= STRANGERS_MAX)
        cable_break(oldest, GPT_BUSY, "too many connections have not authenticated");
}

static void listener_ready(void *data, uint32_t events)
{
    struct gpt_engine *engine = data;
    int fd = socket_accept(engine->listen_fd);

    if (fd >= 0) {
        make_room_for_stranger(engine);
        cable_new(engine, fd, NULL, false);
    } else if (errno == EMFILE || errno == ENFILE) {
        engine_unwatch(engine, engine->listen_fd);
        engine->listen_at_us = engine->now_us + REDIAL_FIRST_US;
    }
}

bool contacts_listen(struct gpt_engine *engine)
{
    struct gpt_settings *settings = &engine->settings;
    struct sockaddr_storage address;

    if (!address_parse(settings->listen, settings->port, &address))
        return false;
    engine->listen_fd = socket_listen(&address, &settings->port);
    if (engine->listen_fd < 0) {
        refuse(GPT_FAILED, "cannot listen on %s port %u: %s", settings->listen, settings->port,
               g_strerror(errno));
        return false;
    }
    engine_watch(engine, engine->listen_fd, EPOLLIN, listener_ready, engine);
    return true;
}

/* Losing and dialling */

static void note_failure(struct gpt_peer *peer, int status, const char *why)
{
    peer->status = status;
    g_strlcpy(peer->why, why, sizeof peer->why);
    peer->engine->news = true;
}

static void dial_later(struct gpt_peer *peer)
{
    peer->backoff_us = CLAMP(peer->backoff_us * 2, REDIAL_FIRST_US, REDIAL_MAX_US);
    peer->dial_us = peer->engine->now_us + peer->backoff_us;
}

static void dial_failed(struct gpt_peer *peer, int status, const char *why)
{
    g_autofree char *address = address_text(&peer->address);
    g_autofree char *text = g_strdup_printf("%s: %s", address, why);

    note_failure(peer, status, text);
    peer->denials = status == GPT_DENIED ? peer->denials + 1 : 0;
    if (peer->denials == 1)
        peer->backoff_us = 0;
    dial_later(peer);
}

static void disconnect(struct gpt_peer *peer, int status, const char *why)
{
    struct cable *cable = peer->cable;

    if (!cable)
        return;
    cable_break(cable, status, "%s", why);
    note_failure(peer, GPT_UNREACHABLE, cable->why);
    routes_disconnect(peer);
    peer->cable = NULL;
    notify_connection(peer, GPT_DISCONNECTED, peer->why);
    if (peer->engine->now_us - peer->connected_us > REDIAL_MAX_US)
        peer->backoff_us = 0;
    dial_later(peer);
}

void contact_drop(struct gpt_peer *peer, int status, const char *why)
{
    disconnect(peer, status, why);
    EACH(struct cable, cable, peer->engine->cables) {
        if (cable->peer != peer)
            continue;
        cable_break(cable, status, "%s", why);
        cable->peer = NULL;
    }
    peer->attempt = NULL;
    peer->dial_us = peer->backoff_us = peer->denials = 0;
    note_failure(peer, status, why);
}

static void bury(struct cable *cable)
{
    struct gpt_peer *peer = cable->peer;

    if (!peer)
        return;
    if (cable == peer->cable) {
        disconnect(peer, cable->status, cable->why);
    } else if (cable == peer->attempt) {
        peer->attempt = NULL;
        if (cable->adopted) {
            note_failure(peer, cable->status, cable->why);
            peer->denials = cable->status == GPT_DENIED ? DENIALS_MAX : 0;
        } else {
            dial_failed(peer, cable->status, cable->why);
        }
    } else if (cable->carrier) {
        cable->carrier->broken(cable);
    } else if (cable->status == GPT_DENIED && !peer->cable && peer->status != GPT_DENIED) {
        /* Anybody can claim a name, so this explains a wait but does not end it. */
        note_failure(peer, GPT_UNREACHABLE, "a connection in its name had the wrong key");
    }
}

struct cable *contact_dial_stream(struct gpt_peer *peer, unsigned stream)
{
    int fd = socket_dial(&peer->address);
    struct cable *cable = fd < 0 ? NULL : cable_new(peer->engine, fd, peer, true);

    if (cable)
        cable->stream = stream;
    return cable;
}

static void dial_if_due(struct gpt_peer *peer)
{
    if (peer->cable || peer->attempt || peer->address.ss_family == AF_UNSPEC ||
        !engine_reached(peer->engine, peer->dial_us))
        return;
    peer->attempt = contact_dial_stream(peer, 0);
    if (!peer->attempt)
        dial_failed(peer, GPT_UNREACHABLE, g_strerror(errno));
    engine_due(peer->engine, peer->attempt ? peer->attempt->deadline_us : peer->dial_us);
}

void contacts_advance(struct gpt_engine *engine)
{
    for (guint i = 0; i < engine->cables->len;) {
        struct cable *cable = engine->cables->pdata[i];

        if (cable->state < CABLE_OPEN && engine_reached(engine, cable->deadline_us))
            cable_break(cable, GPT_UNREACHABLE, "no answer in %u ms", engine->settings.timeout_ms);
        if (cable->state != CABLE_BROKEN) {
            i++;
            continue;
        }
        bury(cable);
        cable_free(g_ptr_array_steal_index(engine->cables, i));
    }
    EACH(struct gpt_peer, peer, engine->peers)
        dial_if_due(peer);
    if (engine->listen_at_us && engine_reached(engine, engine->listen_at_us)) {
        engine->listen_at_us = 0;
        engine_watch(engine, engine->listen_fd, EPOLLIN, listener_ready, engine);
    }
}

/* Greeting */

static void say_hello(struct cable *cable)
{
    struct gpt_engine *engine = cable->engine;
    g_autoptr(json_object) hello = json_object_new_object();
    const char *text;

    if (cable->stream == 0 && cable->dials)
        cable->peer->contact_id = engine->hellos + 1;
    json_set_int(hello, "protocol", PROTOCOL);
    json_set_string(hello, "name", engine->settings.name);
    json_set_string(hello, "to", cable->peer->name);
    json_set_int(hello, "incarnation", (int64_t)engine->incarnation);
    json_set_int(hello, "number", (int64_t)++engine->hellos);
    json_set_bool(hello, "plaintext", engine->settings.plaintext);
    json_set_int(hello, "stream", cable->stream);
    json_set_int(hello, "contact", (int64_t)cable->peer->contact_id);
    json_set(hello, "transports", routes_offer(engine));
    text = json_text(hello);
    cable_send(cable, FRAME_HELLO, text, strlen(text));
}

void contact_authenticated(struct cable *cable)
{
    if (cable->dials)
        say_hello(cable);
}

static void turn_away(struct cable *cable, const char *why)
{
    cable_send(cable, FRAME_REFUSAL, why, strlen(why));
    cable_flush(cable);
    cable_break(cable, GPT_UNREACHABLE, "%s", why);
}

static void accept_hello(struct cable *cable, const json_object *hello)
{
    if (!cable->dials)
        say_hello(cable);
    cable_open(cable, !cable->engine->settings.plaintext || !json_get_bool(hello, "plaintext"));
}

static void greet_stream(struct cable *cable, const json_object *hello)
{
    const struct gpt_peer *peer = cable->peer;
    const struct cable *control = peer->cable;

    if (!control || !control->carrier || control->dials != cable->dials ||
        (uint64_t)json_get_int(hello, "incarnation") != peer->incarnation ||
        (uint64_t)json_get_int(hello, "contact") != peer->contact_id ||
        !control->carrier->join(control->channel, cable))
        turn_away(cable, "the stream belongs to no connection");
    else
        accept_hello(cable, hello);
}

static bool loses_to_own_dial(const struct cable *cable, const json_object *hello)
{
    const struct gpt_peer *peer = cable->peer;

    if (cable == peer->attempt)
        return false;
    if ((uint64_t)json_get_int(hello, "incarnation") == peer->incarnation &&
        (uint64_t)json_get_int(hello, "number") <= peer->last_hello)
        return true;
    return peer->attempt && peer->attempt->dials && peer->attempt->state == CABLE_GREETING &&
           strcmp(cable->engine->settings.name, peer->name) < 0;
}

static void greet_control(struct cable *cable, const json_object *hello)
{
    struct gpt_peer *peer = cable->peer;

    if (loses_to_own_dial(cable, hello)) {
        turn_away(cable, "both ends dialled at once");
        return;
    }
    disconnect(peer, GPT_UNREACHABLE, "the peer has connected anew");
    if (peer->attempt && peer->attempt != cable)
        cable_break(peer->attempt, GPT_CANCELLED, "the peer dialled first");
    peer->attempt = NULL;
    peer->cable = cable;
    peer->status = GPT_OK;
    peer->denials = 0;
    peer->incarnation = json_get_int(hello, "incarnation");
    peer->last_hello = json_get_int(hello, "number");
    if (!cable->dials)
        peer->contact_id = peer->last_hello;
    peer->connections++;
    peer->connected_us = cable->engine->now_us;
    accept_hello(cable, hello);
    schedule_purge(peer, GPT_OK, NULL);
    routes_connect(peer, json_get_object(hello, "transports"));
    notify_connection(peer, GPT_CONNECTED, "");
}

static bool on_hello(struct cable *cable, const char *body, size_t size)
{
    struct error err;
    g_autoptr(json_object) hello = json_parse(body, (gssize)size, &err);
    int64_t stream = json_get_int(hello, "stream");

    if (!hello || stream < 0 || stream >= RAILS_MAX || (cable->dials && stream != cable->stream))
        return false;
    cable->stream = stream;
    if (json_get_int(hello, "protocol") != PROTOCOL)
        turn_away(cable, "the two ends speak different versions of the protocol");
    else if (!str_equal(json_get_string(hello, "name"), cable->peer->name) ||
             !str_equal(json_get_string(hello, "to"), cable->engine->settings.name))
        turn_away(cable, "the engine that answered has another name than the one that was dialled");
    else if (stream > 0)
        greet_stream(cable, hello);
    else
        greet_control(cable, hello);
    return true;
}

static bool on_refusal(struct cable *cable, const char *body, size_t size)
{
    g_autofree char *raw = g_strndup(body, size);
    g_autofree char *why = text_printable(raw);

    cable_break(cable, GPT_UNREACHABLE, "%s", why);
    return true;
}

bool contact_frame(struct cable *cable, uint32_t type, const char *body, size_t size)
{
    static bool (*const handlers[FRAME_WRITE])(struct gpt_peer *, const char *, size_t) = {
        [FRAME_TWIN] = route_on_twin,       [FRAME_OPEN] = segment_on_open,
        [FRAME_OPENED] = segment_on_opened, [FRAME_NOTIFICATION] = notify_on_notification,
        [FRAME_CREDIT] = notify_on_credit,  [FRAME_FENCE] = route_on_fence,
        [FRAME_FENCED] = route_on_fenced,   [FRAME_PROBE] = route_on_probe,
    };

    if (type == FRAME_REFUSAL)
        return on_refusal(cable, body, size);
    if (cable->state == CABLE_GREETING)
        return type == FRAME_HELLO && on_hello(cable, body, size);
    if (type >= FRAME_WRITE)
        return cable->carrier && cable->carrier->frame(cable, type, body, size);
    return cable == cable->peer->cable && handlers[type] && handlers[type](cable->peer, body, size);
}
