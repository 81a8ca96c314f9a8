/*
 * cleanup.c - the durable job that stops or deletes a sandbox, whoever asked for that.
 *
 *   DISPATCH -> WORK -> DONE
 *       ^         +---> PAUSE, or after the last attempt quarantine
 *       +-----------------+
 *
 * 1. The state, the episode and the job are written together, before the box is touched.
 * 2. An episode can turn from stop to delete, and never back.
 * 3. Attempts are counted in the journal, so crashes do not make a failing job go on for ever.
 */
#include "base/log.h"
#include "reconcile/sandbox/state.h"

#define ATTEMPTS_MAX 5
#define PAUSE_FIRST_MS 200
#define PAUSE_MOST_MS SECONDS(10)
#define FORCED_POLL_MS 50

enum {
    CLEANUP_DISPATCH = 1,
    CLEANUP_WORK,
    CLEANUP_PAUSE,
    CLEANUP_DONE,
};

static const struct member episode_members[] = {
    { MEMBER(episode, deletes, MEMBER_BOOL) },
    { MEMBER(episode, reason, MEMBER_STRING) },
    { MEMBER(episode, revives, MEMBER_BOOL) },
    { 0 },
};

static const struct member job_members[] = {
    { MEMBER(job, grace_ms, MEMBER_INT) },
    { MEMBER(job, attempts, MEMBER_INT) },
    { 0 },
};

const struct record_type episode_type = { "episode", sizeof(struct episode), episode_members };
const struct record_type job_type = { "job", sizeof(struct job), job_members };

struct job *cleanup_job(const struct sandbox *sandbox)
{
    return ledger_find(sandbox->manager->ledger, &job_type, sandbox->record.key);
}

static struct episode *cleanup_episode(const struct sandbox *sandbox)
{
    return ledger_get(sandbox->manager->ledger, &episode_type, sandbox->record.key, NULL);
}

void cleanup_admit(struct sandbox *sandbox, const struct cleanup *cleanup)
{
    struct manager *manager = sandbox->manager;
    struct episode *episode = cleanup_episode(sandbox);
    struct job *job = cleanup_job(sandbox);
    bool deletes = episode->deletes || cleanup->deletes;

    sandbox_change(sandbox);
    manager_change(manager, &episode->record);
    if (!episode->reason || deletes != episode->deletes)
        str_set(&episode->reason, cleanup->reason);
    episode->deletes = deletes;
    episode->revives = cleanup->revives;
    ledger_move(manager->ledger, &episode->record, "open", NULL);
    if (!job) {
        job = ledger_get(manager->ledger, &job_type, sandbox->record.key, NULL);
        manager_change(manager, &job->record);
        job->grace_ms = cleanup->grace_ms;
        ledger_move(manager->ledger, &job->record, "pending", NULL);
    }
    if (IN_STATE(sandbox, QUARANTINED))
        str_set(&sandbox->failure, NULL);
    sandbox_move(sandbox, deletes ? DELETING : STOPPING, cleanup->skip_dirty);
}

void cleanup_discard(struct sandbox *sandbox, const char *reason)
{
    if (!IN_STATE(sandbox, DELETING) && !IN_STATE(sandbox, QUARANTINED))
        cleanup_admit(sandbox, &(struct cleanup){ .deletes = true, .reason = reason });
}

const char *cleanup_stop_reason(const struct sandbox *sandbox)
{
    return IN_STATE(sandbox, STOPPING) ? cleanup_episode(sandbox)->reason : sandbox->stop_reason;
}

void cleanup_ended(struct sandbox *sandbox)
{
    const struct sandbox_settings *settings = sandbox_settings(sandbox);
    bool exited = sandbox_exited(sandbox, &sandbox->exit_status);

    cleanup_admit(sandbox, &(struct cleanup){ .reason = exited ? "exited" : "lost",
                                              .revives = !exited && sandbox->inherited &&
                                                         settings->restart != RESTART_NEVER });
    sandbox->inherited = false;
}

void cleanup_finish(struct sandbox *sandbox)
{
    struct manager *manager = sandbox->manager;
    struct episode *episode = cleanup_episode(sandbox);

    manager_remove(manager, &cleanup_job(sandbox)->record);
    manager_remove(manager, &episode->record);
    sandbox_close(sandbox);
    sandbox->inherited = false;
    if (episode->deletes) {
        sandbox_move(sandbox, DELETING, false);
        manager_remove(manager, &sandbox->record);
        sandbox_recount(sandbox);
    } else if (episode->revives) {
        sandbox_move(sandbox, STARTING, false);
    } else {
        str_set(&sandbox->stop_reason, episode->reason);
        json_replace(&sandbox->gpus, NULL);
        sandbox_move(sandbox, STOPPED, false);
    }
}

static struct step cleanup_failed(struct sandbox *sandbox, const struct error *err)
{
    struct manager *manager = sandbox->manager;
    struct job *job = cleanup_job(sandbox);

    job->attempts++;
    ledger_move(manager->ledger, &job->record, "pending", err->text);
    if (job->attempts < ATTEMPTS_MAX)
        return step_next(CLEANUP_PAUSE);
    log_warning("sandbox %s is quarantined: %s", sandbox->id, err->text);
    manager_remove(manager, &job->record);
    ledger_move(manager->ledger, &cleanup_episode(sandbox)->record, QUARANTINED, err->text);
    str_set(&sandbox->failure, err->text);
    sandbox_move(sandbox, QUARANTINED, false);
    return step_next(CLEANUP_DONE);
}

static struct step cleanup_dispatched(struct task *task, struct future *future)
{
    return step_next(CLEANUP_WORK);
}

static struct step cleanup_dispatch(struct task *task)
{
    const struct sandbox *sandbox = task->data;
    const struct manager *manager = sandbox->manager;

    if (!manager->seams->dispatch)
        return step_next(CLEANUP_WORK);
    return step_look(manager->seams->dispatch(manager->arg, sandbox->record.key),
                     cleanup_dispatched, "its turn");
}

static struct step cleanup_destroyed(struct task *task, struct future *future)
{
    const struct error *err = sandbox_outcome(task->data, future);

    if (err)
        return cleanup_failed(task->data, err);
    cleanup_finish(task->data);
    return step_next(CLEANUP_DONE);
}

static struct step cleanup_stopped(struct task *task, struct future *future)
{
    if (!cleanup_episode(task->data)->deletes)
        return cleanup_destroyed(task, future);
    sandbox_outcome(task->data, future);
    return step_next(CLEANUP_WORK);
}

static struct step cleanup_work(struct task *task)
{
    struct sandbox *sandbox = task->data;

    if (sandbox->forced)
        return step_wait("another stop", FORCED_POLL_MS);
    if (cleanup_episode(sandbox)->deletes)
        return step_call(sandbox_destroy_box(sandbox), cleanup_destroyed, "the box to go");
    return step_call(sandbox_stop_box(sandbox, cleanup_job(sandbox)->grace_ms), cleanup_stopped,
                     "the box to stop");
}

static struct step cleanup_pause(struct task *task)
{
    const struct sandbox *sandbox = task->data;

    if (task->waiting)
        return step_next(CLEANUP_DISPATCH);
    return step_wait("another attempt",
                     loop_backoff_ms(sandbox->manager->loop, cleanup_job(sandbox)->attempts,
                                     PAUSE_FIRST_MS, PAUSE_MOST_MS));
}

static const struct state cleanup_states[] = {
    [CLEANUP_DISPATCH] = { "dispatch", cleanup_dispatch },
    [CLEANUP_WORK] = { "work", cleanup_work },
    [CLEANUP_PAUSE] = { "pause", cleanup_pause },
    [CLEANUP_DONE] = { "done", .outcome = OUTCOME_DONE },
};

const struct machine cleanup_machine = { MACHINE(cleanup_states), .quiet = true };
