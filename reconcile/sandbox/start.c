/*
 * start.c - take a sandbox from `starting` to `running`, or a clone from `warming` to `warm`.
 *
 *   BOX -> NETWORK -> COMMAND -> DONE
 *
 * 1. A cleanup that is admitted meanwhile ends the task at its next step.
 * 2. A failure deletes a sandbox that has never run, and stops one that has.
 * 3. A box that an earlier manager left half started is stopped first, so that its command never
 *    runs twice at once.
 */
#include "base/log.h"
#include "reconcile/sandbox/state.h"

#define GPU_POLL_MS 5

enum {
    START_BOX = 1,
    START_NETWORK,
    START_COMMAND,
    START_PUBLISH,
    START_FAILED,
    START_DONE,
};

enum {
    WIRE_APPLY = 1,
    WIRE_FAILED,
    WIRE_DONE,
};

static void sandbox_blame(struct sandbox *sandbox, const struct error *err)
{
    g_free(sandbox->cause);
    sandbox->cause = err ? g_memdup2(err, sizeof *err) : NULL;
}

static bool start_overtaken(const struct sandbox *sandbox)
{
    return !IN_STATE(sandbox, STARTING) && !IN_STATE(sandbox, WARMING);
}

static struct step start_settled(struct task *task, struct future *future)
{
    const struct error *err = sandbox_outcome(task->data, future);

    return err ? step_fail(task, err) : step_next(task->state + 1);
}

static struct step start_launched(struct task *task, struct future *future)
{
    struct error cause = { 0 };
    bool refused = !future_error(future) && !sandbox_launched(task->data, &cause);
    const struct error *err = sandbox_outcome(task->data, future);

    /* A short command can end the box before its start is heard of. */
    if (err && err->kind != ERR_GONE)
        return step_fail(task, err);
    return refused ? step_fail(task, &cause) : step_next(START_PUBLISH);
}

static struct step start_cleared(struct task *task, struct future *future)
{
    const struct error *err = sandbox_outcome(task->data, future);

    return err ? step_fail(task, err) : step_next(START_BOX);
}

static struct step start_box(struct task *task)
{
    struct sandbox *sandbox = task->data;

    if (start_overtaken(sandbox))
        return step_next(START_DONE);
    if (sandbox->inherited) {
        sandbox->inherited = false;
        return step_call(sandbox_stop_box(sandbox, 0), start_cleared, "the old box to stop");
    }
    if (assign_pending(sandbox))
        return step_wait("a pool to give up its GPUs", GPU_POLL_MS);
    sandbox_open(sandbox);
    if (sandbox_live(sandbox))
        return step_next(START_NETWORK);
    return step_call(sandbox_start_box(sandbox), start_settled, "the box to start");
}

/* NULL for none. A clone has none until it is claimed. */
static json_object *network_wanted(const struct sandbox *sandbox)
{
    json_object *network = json_get(sandbox->settings, "network");

    return sandbox->clone || str_equal(json_get_string(sandbox->settings, "network"), "none")
               ? NULL
               : network;
}

bool sandbox_wired(const struct sandbox *sandbox)
{
    return json_object_equal(sandbox->wired, network_wanted(sandbox));
}

static struct future *sandbox_wire(struct sandbox *sandbox)
{
    const struct manager *manager = sandbox->manager;

    json_replace(&sandbox->wired, json_object_get(network_wanted(sandbox)));
    return future_within(
        manager->loop,
        manager->seams->connect(manager->arg, sandbox->box,
                                sandbox->wired ? sandbox_settings(sandbox)->network : NULL),
        OPERATION_TIMEOUT_MS);
}

static struct step start_network(struct task *task)
{
    struct sandbox *sandbox = task->data;

    if (start_overtaken(sandbox))
        return step_next(START_DONE);
    if (!sandbox_live(sandbox))
        return step_fail_to(task, START_FAILED, ERR_FAILED, "it ended as soon as it had started");
    if (sandbox_wired(sandbox))
        return step_next(START_COMMAND);
    return step_call(sandbox_wire(sandbox), start_settled, "its network");
}

static struct step start_command(struct task *task)
{
    struct sandbox *sandbox = task->data;

    if (start_overtaken(sandbox))
        return step_next(START_DONE);
    if (!sandbox_wired(sandbox))
        return step_next(START_NETWORK);
    if (sandbox->clone || !array_length(sandbox_settings(sandbox)->command))
        return step_next(START_PUBLISH);
    return step_call(sandbox_launch(sandbox), start_launched, "its command to start");
}

static struct step start_publish(struct task *task)
{
    struct sandbox *sandbox = task->data;

    if (start_overtaken(sandbox))
        return step_next(START_DONE);
    sandbox->fresh = false;
    sandbox->used_ms = loop_now_ms(sandbox->manager->loop);
    sandbox->busy_ms = 0;
    sandbox_move(sandbox, sandbox->clone ? WARM : RUNNING, false);
    if (sandbox->clone)
        pool_report(sandbox->standing.tpl, NULL);
    return step_next(START_DONE);
}

static struct error task_error(const struct task *task)
{
    struct error err = { 0 };

    error_set(&err, task->error_kind, "%s", task->error);
    return err;
}

static struct step start_failed(struct task *task)
{
    struct sandbox *sandbox = task->data;
    struct error err = task_error(task);

    if (start_overtaken(sandbox))
        return step_next(START_DONE);
    /* To a caller, NOT_FOUND would mean the sandbox or its template. */
    if (err.kind == ERR_GONE)
        err.kind = ERR_UNAVAILABLE;
    if (sandbox->clone)
        pool_report(sandbox->standing.tpl, &err);
    if (sandbox->builder)
        str_set(&sandbox->standing.build->builder_failure, err.text);
    str_set(&sandbox->failure, err.text);
    error_prefix(&err, "sandbox %s did not start", sandbox->id);
    sandbox_blame(sandbox, &err);
    cleanup_admit(sandbox, &(struct cleanup){ .deletes = sandbox->fresh, .reason = "lost" });
    return step_next(START_DONE);
}

static const struct state start_states[] = {
    [START_BOX] = { "box", start_box, .timeout_ms = OPERATION_TIMEOUT_MS,
                    .on_failure = START_FAILED },
    [START_NETWORK] = { "network", start_network, .on_failure = START_FAILED },
    [START_COMMAND] = { "command", start_command, .on_failure = START_FAILED },
    [START_PUBLISH] = { "publish", start_publish },
    [START_FAILED] = { "failed", start_failed },
    [START_DONE] = { "done", .outcome = OUTCOME_DONE },
};

const struct machine start_machine = { MACHINE(start_states), .quiet = true };

static struct step wire_settled(struct task *task, struct future *future)
{
    struct sandbox *sandbox = task->data;
    const struct manager *manager = sandbox->manager;

    if (future_error(future)) {
        manager->seams->disconnect(manager->arg, sandbox->record.key);
        return step_retry(task, future_error(future));
    }
    if (sandbox->failure && IN_STATE(sandbox, RUNNING)) {
        str_set(&sandbox->failure, NULL);
        sandbox_move(sandbox, RUNNING, false);
    }
    return step_next(WIRE_DONE);
}

static struct step wire_apply(struct task *task)
{
    struct sandbox *sandbox = task->data;

    sandbox_blame(sandbox, NULL);
    if (!IN_STATE(sandbox, RUNNING) || !sandbox_live(sandbox))
        return step_next(WIRE_DONE);
    return step_call(sandbox_wire(sandbox), wire_settled, "its network");
}

static struct step wire_failed(struct task *task)
{
    struct sandbox *sandbox = task->data;
    struct error err = task_error(task);

    error_prefix(&err, "sandbox %s has no network, since its policy could not be applied",
                 sandbox->id);
    log_warning("%s", err.text);
    sandbox_blame(sandbox, &err);
    str_set(&sandbox->failure, err.text);
    sandbox_move(sandbox, sandbox->record.state, false);
    return step_next(WIRE_DONE);
}

static const struct state wire_states[] = {
    [WIRE_APPLY] = { "apply", wire_apply, .retries = 2, .on_failure = WIRE_FAILED },
    [WIRE_FAILED] = { "failed", wire_failed },
    [WIRE_DONE] = { "done", .outcome = OUTCOME_DONE },
};

/* Gives a running sandbox its network policy, after a change or on adoption. It fails closed. */
const struct machine wire_machine = { MACHINE(wire_states), .quiet = true };

bool wait_for_running(struct wait *wait, const struct error *failure)
{
    struct sandbox *sandbox = wait->sandbox;
    bool gone = sandbox->record.removed;

    if (failure)
        return wait_unwritten(wait, failure);
    if (!gone && (IN_STATE(sandbox, STARTING) || cleanup_job(sandbox)) &&
        !(IN_STATE(sandbox, STOPPING) && !sandbox->fresh && !sandbox->cause))
        return false;
    if (sandbox->cause)
        call_fail(wait->call, sandbox->cause);
    else if (gone || sandbox->fresh || IN_STATE(sandbox, QUARANTINED))
        call_deny(wait->call, STATUS_ABORTED, "sandbox %s was %s while it started", sandbox->id,
                  gone ? "deleted" : sandbox->record.state);
    else
        call_reply(wait->call, sandbox_view(sandbox));
    return true;
}

static bool start_admit(struct sandbox *sandbox, struct call *call)
{
    int64_t count = sandbox_settings(sandbox)->gpus;
    struct error err = { 0 };
    json_object *gpus = NULL;

    if (!IN_STATE(sandbox, STOPPED) || sandbox_spare(sandbox) || sandbox->stray)
        return call_deny(
            call, IN_STATE(sandbox, STOPPING) ? STATUS_UNAVAILABLE : STATUS_FAILED_PRECONDITION,
            "sandbox %s is %s, and cannot be started", sandbox->id, sandbox->record.state);
    if (count && !(gpus = assign_choose(sandbox->manager, count, true, &err))) {
        call_fail(call, &err);
        return false;
    }
    wait_propose(sandbox->manager);
    sandbox_change(sandbox);
    sandbox_blame(sandbox, NULL);
    str_set(&sandbox->stop_reason, NULL);
    str_set(&sandbox->failure, NULL);
    assign_give(sandbox, gpus);
    sandbox_move(sandbox, STARTING, false);
    return true;
}

void method_start(struct manager *manager, struct call *call)
{
    static const struct param params[] = { { "id", json_type_string, true }, { 0 } };
    struct sandbox *sandbox;

    if (!params_check(call, call->params, params) || !(sandbox = params_sandbox(manager, call)))
        return;
    if (IN_STATE(sandbox, RUNNING))
        wait_begin(manager, &(struct wait){ call, wait_for_commit, sandbox });
    else if (IN_STATE(sandbox, STARTING) || start_admit(sandbox, call))
        wait_begin(manager, &(struct wait){ call, wait_for_running, sandbox });
}
