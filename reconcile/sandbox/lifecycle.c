/*
 * lifecycle.c - `idle_timeout` stops and `ttl` deletes, by the calls that anybody else would make.
 *
 * 1. A sandbox has one timer, for its next deadline, and none if it has no deadline.
 * 2. A ttl runs from creation, which is stored. Visits are not, so idleness runs at the earliest
 *    from when this manager adopted the sandbox.
 * 3. A command that has written to its log or kept a processor busy is not idle.
 */
#include <sys/stat.h>

#include "base/log.h"
#include "reconcile/sandbox/state.h"

#define RETRY_MS SECONDS(30)
#define BUSY_SHARE 100 /* busy is more than a hundredth of a processor */
#define NEVER INT64_MAX

struct errand {
    struct call call;
    struct manager *manager;
    char uid[BOX_UID_DIGITS + 1];
};

static int64_t expiry_ms(struct sandbox *sandbox)
{
    int64_t ttl = sandbox_settings(sandbox)->ttl;

    return ttl ? sandbox->created_ms + ttl : NEVER;
}

static int64_t idle_ms(struct sandbox *sandbox)
{
    int64_t timeout = sandbox_settings(sandbox)->idle_timeout;

    return timeout && IN_STATE(sandbox, RUNNING) && sandbox_live(sandbox) && !sandbox->visits.length
               ? sandbox->used_ms + timeout
               : NEVER;
}

/* Since the last look. */
static bool command_busy(struct sandbox *sandbox)
{
    const struct manager *manager = sandbox->manager;
    const struct sandbox_settings *settings = sandbox_settings(sandbox);
    g_autofree char *path = sandbox_log_path(sandbox);
    int64_t busy_before_ms = sandbox->busy_ms, log_before_ns = sandbox->log_time_ns;
    struct stat log;

    if (!array_length(settings->command))
        return false;
    sandbox->busy_ms = manager->seams->busy_ms(manager->arg, sandbox->box);
    if (stat(path, &log) == 0 && log.st_size)
        sandbox->log_time_ns = log.st_mtim.tv_sec * INT64_C(1000000000) + log.st_mtim.tv_nsec;
    return sandbox->busy_ms < 0 || sandbox->log_time_ns != log_before_ns ||
           ABS(sandbox->busy_ms - busy_before_ms) > settings->idle_timeout / BUSY_SHARE;
}

static void errand_answer(struct call *call, enum status status, json_object *taken)
{
    g_autofree struct errand *errand = (struct errand *)call;
    g_autoptr(json_object) body = taken;
    const json_object *error = json_get(body, "error");
    struct sandbox *sandbox = sandbox_find(errand->manager, errand->uid);

    json_object_put(call->params);
    if (!sandbox || errand->manager->draining)
        return;
    /* With `cas_lost` the policy has changed, and the new one is acted on without delay. */
    if (status == STATUS_OK || json_get_bool(json_get(error, "metadata"), "cas_lost"))
        sandbox->lifecycle_retry_ms = 0;
    else
        log_warning("the lifecycle of sandbox %s: %s", sandbox->id,
                    json_get_string(error, "message"));
    lifecycle_arm(sandbox);
}

static void errand_send(struct sandbox *sandbox, const char *method)
{
    static const struct call_ops ops = { .answer = errand_answer };
    g_autofree char *fingerprint = lifecycle_fingerprint(sandbox);
    struct errand *errand = g_new(struct errand, 1);
    json_object *ids = json_object_new_array();

    *errand =
        (struct errand){ { &ops, ROLE_LIFECYCLE, json_object_new_object() }, sandbox->manager };
    g_strlcpy(errand->uid, sandbox->record.key, sizeof errand->uid);
    json_object_array_add(ids, json_object_new_string(errand->uid));
    json_set(errand->call.params, "ids", ids);
    json_set_string(errand->call.params, "fingerprint", fingerprint);
    json_set_bool(errand->call.params, "blocking", false);
    sandbox->lifecycle_retry_ms = loop_now_ms(sandbox->manager->loop) + RETRY_MS;
    manager_call(sandbox->manager, method, &errand->call);
}

static void lifecycle_ring(void *arg)
{
    struct sandbox *sandbox = arg;
    int64_t now_ms = loop_now_ms(sandbox->manager->loop);

    sandbox->alarm = NULL;
    if (now_ms >= idle_ms(sandbox) && command_busy(sandbox))
        sandbox->used_ms = now_ms;
    if (now_ms >= expiry_ms(sandbox))
        errand_send(sandbox, "delete");
    else if (now_ms >= idle_ms(sandbox))
        errand_send(sandbox, "stop");
    else
        lifecycle_arm(sandbox);
}

void lifecycle_arm(struct sandbox *sandbox)
{
    struct loop *loop = sandbox->manager->loop;
    int64_t due_ms;

    timer_cancel(&sandbox->alarm);
    if (sandbox->record.removed || sandbox_spare(sandbox) || sandbox->stray ||
        IN_STATE(sandbox, DELETING) || IN_STATE(sandbox, QUARANTINED) ||
        sandbox->manager->draining || loop_closing(loop))
        return;
    due_ms = MIN(expiry_ms(sandbox), idle_ms(sandbox));
    if (due_ms != NEVER)
        sandbox->alarm =
            loop_after(loop, MAX(due_ms, sandbox->lifecycle_retry_ms) - loop_now_ms(loop),
                       lifecycle_ring, sandbox);
}
