#include "tests/support/sync_rig.h"

#include <sys/stat.h>
#include <unistd.h>

#define NOBODY 65534
#define WAIT_MS 20000

static const uint8_t key[GPT_KEY_BYTES] = { 7 };

static char *pair_admit(void *data, const struct sync_request *request, struct error *err)
{
    if (!str_equal(request->dest, "forbidden"))
        return g_strdup(request->dest);
    error_set(err, ERR_CREDENTIALS, "%s may not write there", gpt_peer_name(request->peer));
    return NULL;
}

static void pair_hear(struct pair *pair, char *line)
{
    HOLD(&pair->monitor);

    g_queue_push_tail(&pair->heard, line);
    monitor_wake(&pair->monitor);
}

static void pair_finished(void *data, const struct sync_request *request, const char *path,
                          const struct error *err)
{
    pair_hear(data, g_strdup_printf("[%s] %s: %s", request->tag, path ? path : "",
                                    err ? err->text : "ok"));
}

static void pair_message(void *data, struct gpt_peer *peer, const void *message, size_t size)
{
    pair_hear(data,
              g_strdup_printf("%s: %zu: %s", gpt_peer_name(peer), size, (const char *)message));
}

struct pair *pair_new(const struct pair_options *given)
{
    struct pair_options options = given ? *given : (struct pair_options){ 0 };
    struct pair *pair = g_new0(struct pair, 1);
    struct pair_end *sender = &pair->sender, *receiver = &pair->receiver;
    struct gpt_settings settings = { "sender", .transports = "tcp",
                                     .max_bandwidth = options.max_bandwidth };
    struct sync_hooks hooks = { .timeout_ms = options.timeout_ms };

    pair->was_root = geteuid() == 0;
    if (pair->was_root)
        CU_ASSERT_FATAL(chown(".", NOBODY, -1) == 0 && setresuid(NOBODY, NOBODY, 0) == 0);
    umask(022);
    pair->monitor = (struct monitor)MONITOR_INIT;
    sender->engine = gpt_open(&settings);
    settings.name = "receiver";
    settings.listen = "127.0.0.1";
    receiver->engine = gpt_open(&settings);
    CU_ASSERT_FATAL(sender->engine && receiver->engine);
    receiver->peer = gpt_peer_add(receiver->engine, "sender", key, NULL, 0);
    sender->peer =
        gpt_peer_add(sender->engine, "receiver", key, "127.0.0.1", gpt_port(receiver->engine));
    ASSERT_INT(gpt_peer_wait(sender->peer, WAIT_MS), GPT_OK);
    if (!options.bare_sender)
        sender->service = sync_service_new(sender->engine, &hooks);
    hooks = (struct sync_hooks){ pair_admit, pair_finished, pair_message, .data = pair,
                                 .timeout_ms = options.timeout_ms };
    if (!options.bare_receiver)
        receiver->service = sync_service_new(receiver->engine, &hooks);
    return pair;
}

void pair_free(struct pair *pair)
{
    sync_service_free(pair->sender.service);
    sync_service_free(pair->receiver.service);
    gpt_close(pair->sender.engine);
    gpt_close(pair->receiver.engine);
    g_queue_clear_full(&pair->heard, g_free);
    if (pair->was_root)
        CU_ASSERT_FATAL(setresuid(0, 0, 0) == 0);
    script("chmod -R u+rwx . && rm -rf src dst");
    g_free(pair);
}

bool pair_push(struct pair *pair, struct sync_options options)
{
    options.source = options.source ? options.source : "src";
    options.dest = options.dest ? options.dest : "dst";
    pair->err = (struct error){ 0 };
    return sync_push(pair->sender.service, pair->sender.peer, &options, &pair->stats, &pair->err);
}

const char *pair_heard(struct pair *pair)
{
    static char *line;
    int64_t deadline_us = g_get_monotonic_time() + WAIT_MS * G_TIME_SPAN_MILLISECOND;
    HOLD(&pair->monitor);

    g_free(line);
    while (!(line = g_queue_pop_head(&pair->heard)) &&
           monitor_wait_until(&pair->monitor, &pair->monitor.changed, deadline_us))
        continue;
    return line;
}

const char *script(const char *text)
{
    static char *out;
    const char *argv[] = { "/bin/sh", "-ec", text, NULL };
    int status = -1;

    g_clear_pointer(&out, g_free);
    g_spawn_sync(NULL, (char **)argv, NULL, 0, NULL, NULL, &out, NULL, &status, NULL);
    ASSERT_TEXT(status == 0 ? "" : text, "");
    if (out && g_str_has_suffix(out, "\n"))
        out[strlen(out) - 1] = '\0';
    return out;
}

const char *tree_names(const char *path)
{
    g_autofree char *text = g_strdup_printf(
        "find %s -mindepth 1 -printf '%%P\\n' | LC_ALL=C sort | tr '\\n' ' '", path);

    return script(text);
}

char *tree_describe(const char *path)
{
    g_autofree char *text = g_strdup_printf(
        "cd %s; export LC_ALL=C PATH=/usr/bin:/bin; { find . -printf '%%p %%y %%m %%T@ %%l\\n';"
        " find . -type f -execdir cksum {} +; } | sort",
        path);

    return g_strdup(script(text));
}
