/*
 * pool.c - keep a template's clones warm, and remove a deleted template once it has no sandbox.
 *
 * 1. A pool has a task only while it has something to do, and makes one clone at a time.
 * 2. Refilling holds off just after a claim, whose first command needs the processor more, but
 *    never for so long that steady claims starve it.
 * 3. Failures back off. A pool that lacks GPUs or room waits until some are given up.
 */
#include "base/log.h"
#include "reconcile/sandbox/state.h"

#define QUIET_MS 20
#define PATIENCE_MS 250
#define BACKOFF_FIRST_MS SECONDS(1)
#define BACKOFF_MOST_MS MINUTES(5)
#define QUARANTINED_MAX 3

enum {
    POOL_TEND = 1,
    POOL_DONE,
};

struct census {
    int64_t kept;
    unsigned warming, quarantined;
};

struct sandbox *template_instance(struct node_template *tpl)
{
    struct sandbox *sandbox = sandbox_add(tpl->manager, NULL);

    sandbox->template_name = g_strdup(tpl->record.key);
    sandbox->template_version = g_strdup(tpl->version);
    sandbox->root = g_strdup(tpl->root);
    sandbox->runtime = tpl->runtime;
    sandbox->settings = json_object_get(tpl->defaults);
    return sandbox;
}

static bool clone_current(const struct node_template *tpl, const struct sandbox *clone)
{
    return str_equal(clone->template_version, tpl->version);
}

static bool clone_warm(const struct node_template *tpl, const struct sandbox *clone)
{
    return IN_STATE(clone, WARM) && sandbox_live(clone) && clone_current(tpl, clone);
}

struct sandbox *pool_peek(const struct node_template *tpl)
{
    EACH_QUEUED(struct sandbox, clone, &tpl->clones)
        if (clone_warm(tpl, clone))
            return clone;
    return NULL;
}

unsigned pool_warm(const struct node_template *tpl)
{
    unsigned count = 0;

    EACH_QUEUED(const struct sandbox, clone, &tpl->clones)
        count += clone_warm(tpl, clone);
    return count;
}

void pool_report(struct node_template *tpl, const struct error *cause)
{
    struct loop *loop = tpl->manager->loop;

    if (cause && !str_equal(tpl->failure, cause->text))
        log_warning("the pool of template %s: %s", tpl->record.key, cause->text);
    str_set(&tpl->failure, cause ? cause->text : NULL);
    tpl->failures = cause ? tpl->failures + 1 : 0;
    tpl->retry_ms = cause ? loop_now_ms(loop) + loop_backoff_ms(loop, tpl->failures,
                                                                BACKOFF_FIRST_MS, BACKOFF_MOST_MS)
                          : 0;
}

/* Disposes of the clones that are outdated, dead or too many, and counts the rest. */
static struct census pool_weed(struct node_template *tpl)
{
    struct census census = { 0 };

    EACH_QUEUED(struct sandbox, clone, &tpl->clones) {
        bool warming = IN_STATE(clone, WARMING);

        if (census.kept < tpl->pool &&
            (clone_warm(tpl, clone) || (warming && clone_current(tpl, clone))))
            census.kept++;
        else if (!IN_STATE(clone, STOPPING))
            cleanup_discard(clone, "pool");
        census.warming += warming;
        census.quarantined += IN_STATE(clone, QUARANTINED);
    }
    return census;
}

static int64_t pool_due_ms(const struct node_template *tpl)
{
    int64_t paced_ms = MIN(tpl->manager->claimed_ms + QUIET_MS, tpl->short_since_ms + PATIENCE_MS);

    return MAX(tpl->retry_ms, paced_ms);
}

static void pool_add(struct node_template *tpl)
{
    int64_t count = json_get_int(tpl->defaults, "gpus");
    struct error none_free = { 0 };
    json_object *gpus = count ? assign_choose(tpl->manager, count, false, &none_free) : NULL;
    struct sandbox *clone;

    if (count && !gpus)
        return;
    clone = template_instance(tpl);
    clone->clone = true;
    clone->gpus = gpus;
    sandbox_move(clone, WARMING, false);
}

static struct step pool_tend(struct task *task)
{
    struct node_template *tpl = task->data;
    struct manager *manager = tpl->manager;
    int64_t now_ms = loop_now_ms(manager->loop);
    struct census census;

    if (tpl->deleting && !tpl->sandboxes.length && !tpl->clones.length) {
        manager_remove(manager, &tpl->record);
        manager->templates_changed = true;
    }
    if (tpl->deleting || manager->draining)
        return step_next(POOL_DONE);
    census = pool_weed(tpl);
    if (census.kept >= tpl->pool)
        tpl->short_since_ms = 0;
    else if (!tpl->short_since_ms)
        tpl->short_since_ms = now_ms;
    if (census.kept >= tpl->pool || census.warming || census.quarantined >= QUARANTINED_MAX ||
        !str_equal(template_state(tpl), READY) || manager->count >= manager->options.sandboxes_max)
        return step_next(POOL_DONE);
    if (now_ms < pool_due_ms(tpl))
        return step_wait("a quiet moment", pool_due_ms(tpl) - now_ms);
    pool_add(tpl);
    return step_next(POOL_DONE);
}

static const struct state pool_states[] = {
    [POOL_TEND] = { "tend", pool_tend },
    [POOL_DONE] = { "done", .outcome = OUTCOME_DONE },
};

static const struct machine pool_machine = { MACHINE(pool_states), .quiet = true };

static void pool_ended(void *tpl)
{
    ((struct node_template *)tpl)->task = NULL;
}

void pool_wake(struct node_template *tpl)
{
    if (tpl->task)
        task_wake(tpl->task);
    else if (tpl->pool || tpl->clones.length || tpl->deleting)
        tpl->task = manager_task(tpl->manager, &pool_machine, tpl, pool_ended);
}
