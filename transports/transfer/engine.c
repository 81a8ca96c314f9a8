/*
 * engine.c - opening an engine from its settings and parts, and closing it.
 */
#include <errno.h>
#include <string.h>
#include <sys/random.h>
#include <unistd.h>

#include "transports/transfer/runtime.h"
#include "transports/transfer/tls.h"

#define LINGER_US 1000000
#define LINGER_STEP_US 1000

bool name_check(const char *what, const char *name)
{
    if (name && name[0] && strnlen(name, GPT_NAME_BYTES_MAX + 1) <= GPT_NAME_BYTES_MAX)
        return true;
    refuse(GPT_INVALID, "%s needs a name of 1 to %d bytes", what, GPT_NAME_BYTES_MAX);
    return false;
}

int slot_named(const struct gpt_engine *engine, const char *name)
{
    for (unsigned i = 0; i < engine->slot_count; i++) {
        if (strcmp(engine->slots[i].transport.ops->name, name) == 0)
            return (int)i;
    }
    return -1;
}

static void slot_install(struct gpt_engine *engine, const struct transport_ops *ops)
{
    struct slot *slot = &engine->slots[engine->slot_count++];
    struct error err = { 0 };

    slot->transport = (struct transport){ ops, engine, &engine->settings };
    g_strlcpy(slot->metrics.transport, ops->name, sizeof slot->metrics.transport);
    if (!ops->install(&slot->transport, &err))
        slot->absence = g_strdup(err.text);
}

static bool install_transports(struct gpt_engine *engine, const struct engine_parts *parts)
{
    g_auto(GStrv) names = g_strsplit(engine->settings.transports, ",", -1);
    g_autoptr(GString) absences = g_string_new(NULL);

    for (char **name = names; *name; name++) {
        const struct transport_ops *const *ops = parts->transports;

        g_strstrip(*name);
        while (*ops && !str_equal((*ops)->name, *name))
            ops++;
        if (!*ops || slot_named(engine, *name) >= 0) {
            refuse(GPT_INVALID, "transport \"%s\" is %s", *name, *ops ? "named twice" : "unknown");
            return false;
        }
        slot_install(engine, *ops);
    }
    for (const struct slot *slot = engine->slots; slot < engine->slots + engine->slot_count;
         slot++) {
        if (!slot->absence)
            return true;
        g_string_append_printf(absences, "; %s: %s", slot->transport.ops->name, slot->absence);
    }
    refuse(GPT_FAILED, "no transport could be installed%s", absences->str);
    return false;
}

static struct gpt_engine *engine_alloc(const struct gpt_settings *given)
{
    struct gpt_engine *engine = g_new0(struct gpt_engine, 1);
    struct gpt_settings *settings = &engine->settings;

    *settings = *given;
    settings->name = g_strdup(given->name);
    settings->listen = g_strdup(given->listen);
    settings->transports = g_strdup(given->transports ? given->transports : "shm,tcp");
    settings->port = given->listen ? given->port : 0;
    settings->timeout_ms = given->timeout_ms ? given->timeout_ms : SECONDS(10);
    settings->queue_max = given->queue_max ? given->queue_max : 65536;
    engine->timeout_us = (int64_t)settings->timeout_ms * 1000;
    engine->listen_fd = -1;
    engine->cables = g_ptr_array_new();
    engine->peers = g_ptr_array_new();
    engine->regions = g_hash_table_new_full(NULL, NULL, NULL, region_destroy);
    engine->region_names = g_hash_table_new(g_str_hash, g_str_equal);
    engine->segments = g_hash_table_new_full(NULL, NULL, segment_destroy, NULL);
    engine->batches = g_hash_table_new_full(NULL, NULL, batch_destroy, NULL);
    engine->inquiries = g_hash_table_new(NULL, NULL);
    return engine;
}

static bool engine_set_up(struct gpt_engine *engine, const struct engine_parts *parts)
{
    LOCKED(engine);
    struct error err = { 0 };

    if (getentropy(&engine->incarnation, sizeof engine->incarnation) < 0) {
        refuse(GPT_FAILED, "cannot get random bytes: %s", g_strerror(errno));
        return false;
    }
    engine->incarnation = engine->incarnation >> 1 | 1;
    engine->device = parts->device;
    engine->tls = tls_context_new(&err);
    if (!engine->tls) {
        refuse(GPT_FAILED, "%s", err.text);
        return false;
    }
    return install_transports(engine, parts) &&
           (!engine->settings.listen || contacts_listen(engine));
}

struct gpt_engine *engine_open(const struct gpt_settings *settings,
                               const struct engine_parts *parts)
{
    struct gpt_engine *engine;

    if (!name_check("an engine", settings ? settings->name : NULL))
        return NULL;
    if (settings->streams > RAILS_MAX) {
        refuse(GPT_INVALID, "streams is %u, but can be at most %d", settings->streams, RAILS_MAX);
        return NULL;
    }
    engine = engine_alloc(settings);
    if (progress_init(engine) && engine_set_up(engine, parts) &&
        (settings->no_worker || progress_start(engine)))
        return engine;
    gpt_close(engine);
    return NULL;
}

static bool all_is_sent(void *data)
{
    const struct gpt_engine *engine = data;

    EACH(struct gpt_peer, peer, engine->peers) {
        if (peer->cable && cable_has_unsent(peer->cable))
            return false;
    }
    return true;
}

static void engine_wind_down(struct gpt_engine *engine)
{
    LOCKED(engine);
    int64_t end_us = g_get_monotonic_time() + LINGER_US;

    tasks_stop(engine, NULL);
    /* No event tells of the other host's acknowledgement, so look in steps. */
    while (
        !progress_outwait(engine, all_is_sent, engine, g_get_monotonic_time() + LINGER_STEP_US) &&
        engine->now_us < end_us)
        continue;
    EACH(struct gpt_peer, peer, engine->peers) {
        contact_drop(peer, GPT_CANCELLED, "the engine is closing");
        stage_forget(peer, NULL);
    }
    EACH(struct cable, cable, engine->cables)
        cable_free(cable);
    g_hash_table_unref(engine->batches);
    g_hash_table_unref(engine->segments);
    g_hash_table_unref(engine->region_names);
    g_hash_table_unref(engine->regions);
    for (unsigned i = 0; i < engine->slot_count; i++) {
        struct slot *slot = &engine->slots[i];

        if (!slot->absence && slot->transport.ops->uninstall)
            slot->transport.ops->uninstall(&slot->transport);
        g_free(slot->absence);
    }
}

void gpt_close(struct gpt_engine *engine)
{
    if (!engine)
        return;
    progress_stop(engine);
    engine_wind_down(engine);
    if (engine->listen_fd >= 0)
        close(engine->listen_fd);
    EACH(struct gpt_peer, peer, engine->peers)
        peer_free(peer);
    schedule_done(engine);
    progress_done(engine);
    tls_context_free(engine->tls);
    g_hash_table_unref(engine->inquiries);
    g_ptr_array_unref(engine->cables);
    g_ptr_array_unref(engine->peers);
    g_free((char *)engine->settings.name);
    g_free((char *)engine->settings.listen);
    g_free((char *)engine->settings.transports);
    g_free(engine);
}

int gpt_port(struct gpt_engine *engine)
{
    return (int)engine->settings.port;
}

size_t gpt_metrics(struct gpt_engine *engine, struct gpt_metrics *metrics, size_t capacity)
{
    LOCKED(engine);
    size_t count = MIN(capacity, engine->slot_count);

    for (size_t i = 0; i < count; i++)
        metrics[i] = engine->slots[i].metrics;
    return count;
}
