/*
 * force.c - stop boxes although their cleanup could not be admitted.
 *
 * No step runs while the journal is unwritable, so this goes to the runtime itself. It only ever
 * stops: files go only once that is recorded. The stop is written when the disk allows.
 */
#include "reconcile/sandbox/state.h"

struct force {
    struct call *call;
    struct error failure;
    json_object *stopped, *left; /* ids */
    unsigned pending;
};

struct forced {
    struct force *force;
    struct sandbox *sandbox;
};

static void force_release(struct force *force)
{
    json_object *metadata;

    if (--force->pending)
        return;
    metadata = json_object_new_object();
    json_set_bool(metadata, "unwritten", true);
    json_set(metadata, "stopped", force->stopped);
    json_set(metadata, "not_stopped", force->left);
    call_refuse(force->call, STATUS_UNAVAILABLE, metadata,
                "the cleanup could not be recorded; %s, and no files were removed. Repeat the call "
                "once the journal can be written: %s",
                json_length(force->left) ? "not every sandbox could be stopped"
                                         : "what was running has been stopped",
                force->failure.text);
    g_free(force);
}

static void force_settled(struct manager *manager, struct future *future, void *arg)
{
    g_autofree struct forced *forced = arg;
    struct sandbox *sandbox = forced->sandbox;
    struct error ignored = { 0 };
    bool stopped;

    if (!manager->draining)
        manager_settle(manager, &ignored);
    stopped = !sandbox_outcome(sandbox, future);
    sandbox->forced = false;
    if (stopped && !sandbox->task && IN_STATE(sandbox, STOPPING))
        cleanup_finish(sandbox);
    json_object_array_add(stopped ? forced->force->stopped : forced->force->left,
                          json_object_new_string(sandbox->id));
    force_release(forced->force);
    sandbox_attend(sandbox);
    executor_commit_soon(manager->executor);
}

static void force_stop(struct force *force, struct sandbox *sandbox, const struct cleanup *cleanup)
{
    const struct future *under_way = sandbox->task ? sandbox->task->pending.future : NULL;
    struct forced forced = { force, sandbox };

    if (!cleanup_job(sandbox))
        cleanup_admit(sandbox, cleanup);
    if (sandbox->forced || (under_way && !future_settled(under_way))) {
        json_object_array_add(force->left, json_object_new_string(sandbox->id));
        return;
    }
    sandbox->forced = true;
    force->pending++;
    manager_then(sandbox->manager, sandbox_stop_box(sandbox, cleanup->grace_ms), force_settled,
                 g_memdup2(&forced, sizeof forced));
}

void cleanup_force(struct manager *manager, struct call *call, const json_object *uids,
                   const struct cleanup *cleanup, const struct error *failure)
{
    struct force *force = g_new(struct force, 1);

    *force = (struct force){ call, *failure, json_object_new_array(), json_object_new_array(), 1 };
    EACH_JSON(uid, uids) {
        struct sandbox *sandbox = sandbox_find(manager, json_object_get_string(uid));

        if (sandbox && sandbox_live(sandbox))
            force_stop(force, sandbox, cleanup);
    }
    force_release(force);
}
