/*
 * visit.c - who is at work inside a sandbox. A visit writes nothing to the journal.
 */
#include "reconcile/sandbox/state.h"

struct stay {
    struct visit visit;
    struct sandbox *sandbox;
    char *workdir;
    GList link;
};

struct visit *sandbox_visit(struct sandbox *sandbox, struct error *err)
{
    const char *workdir = NULL;
    char **env = sandbox_env(sandbox, &workdir, err);
    struct stay *stay;

    if (!env)
        return NULL;
    stay = g_new(struct stay, 1);
    *stay = (struct stay){
        { sandbox->record.key, sandbox->box, env }, sandbox, g_strdup(workdir), { stay }
    };
    stay->visit.workdir = stay->workdir;
    g_queue_push_tail_link(&sandbox->visits, &stay->link);
    return &stay->visit;
}

static struct sandbox *sandbox_asked(struct manager *manager, struct call *call)
{
    struct sandbox *sandbox = params_sandbox(manager, call);

    if (!sandbox || !sandbox_spare(sandbox))
        return sandbox;
    call_deny(call, STATUS_FAILED_PRECONDITION, "sandbox %s belongs to a template", sandbox->id);
    return NULL;
}

struct visit *visit_begin(struct manager *manager, struct call *call)
{
    struct sandbox *sandbox = sandbox_asked(manager, call);
    struct error err = { 0 };
    struct visit *visit;

    if (!sandbox)
        return NULL;
    /* A clone stays untouched until its claim is durable, since it might go back to the pool. */
    if (!IN_STATE(sandbox, RUNNING) || !sandbox_live(sandbox) || sandbox->unproven) {
        call_deny(call, STATUS_FAILED_PRECONDITION, "sandbox %s is %s, not running", sandbox->id,
                  !IN_STATE(sandbox, RUNNING) ? sandbox->record.state
                  : sandbox->unproven         ? STARTING
                                              : STOPPING);
        return NULL;
    }
    visit = sandbox_visit(sandbox, &err);
    if (!visit)
        call_fail(call, &err);
    return visit;
}

void visit_end(struct visit *visit)
{
    g_autofree struct stay *stay = (struct stay *)visit;
    struct sandbox *sandbox = stay->sandbox;

    g_queue_unlink(&sandbox->visits, &stay->link);
    sandbox->used_ms = loop_now_ms(sandbox->manager->loop);
    lifecycle_arm(sandbox);
    g_strfreev(visit->env);
    g_free(stay->workdir);
}

void sandbox_evict(struct sandbox *sandbox)
{
    while (sandbox->visits.length) {
        struct visit *visit = g_queue_peek_head(&sandbox->visits);
        guint before = sandbox->visits.length;

        sandbox->manager->evicting = true;
        visit->evict(visit->arg);
        sandbox->manager->evicting = false;
        g_assert(sandbox->visits.length < before);
    }
}

char *manager_log_path(struct manager *manager, struct call *call, bool *running)
{
    const struct sandbox *sandbox = sandbox_asked(manager, call);

    if (!sandbox)
        return NULL;
    *running = sandbox_live(sandbox) || IN_STATE(sandbox, STARTING);
    return sandbox_log_path(sandbox);
}
