/*
 * wait.c - calls that wait for a commit or for work, and futures that the manager waits for.
 *
 * A judge runs inside a commit, where a caller must not be let back in. So it answers a stand-in,
 * which keeps the answer until the loop turns.
 */
#include "base/text.h"
#include "reconcile/sandbox/state.h"

struct stand_in {
    struct call call;
    struct call *real;
    struct manager *manager;
    enum status status;
    json_object *body;
};

struct later {
    struct manager *manager; /* NULL once it has gone */
    later_fn callback;
    void *arg;
    GList link;
};

struct deadline {
    struct future *result; /* NULL once it has passed */
    struct timer *timer;
    int64_t timeout_ms;
};

static void answers_deliver(void *arg)
{
    struct manager *manager = arg;

    manager->answer_timer = NULL;
    while (manager->answers.length) {
        g_autofree struct stand_in *in = g_queue_pop_head(&manager->answers);

        in->real->ops->answer(in->real, in->status, in->body);
    }
}

static void stand_in_answer(struct call *call, enum status status, json_object *body)
{
    struct stand_in *in = (struct stand_in *)call;
    struct manager *manager = in->manager;

    in->status = status;
    in->body = body;
    g_queue_push_tail(&manager->answers, in);
    if (!manager->answer_timer)
        manager->answer_timer = loop_after(manager->loop, 0, answers_deliver, manager);
}

static void wait_expire(void *arg)
{
    struct wait *wait = arg;

    wait->timer = NULL;
    executor_commit_soon(wait->manager->executor);
}

static void wait_free(struct wait *wait)
{
    timer_cancel(&wait->timer);
    json_object_put(wait->data);
    g_free(wait);
}

void wait_propose(struct manager *manager)
{
    manager->proposing = true;
}

void wait_begin(struct manager *manager, const struct wait *from)
{
    static const struct call_ops ops = { .answer = stand_in_answer };
    struct stand_in in = { { &ops, from->call->role, from->call->params }, from->call, manager };
    struct wait *wait = g_memdup2(from, sizeof *from);

    manager->proposing = false;
    wait->manager = manager;
    wait->call = g_memdup2(&in, sizeof in);
    if (wait->until_ms)
        wait->timer = loop_after(manager->loop, wait->until_ms - loop_now_ms(manager->loop),
                                 wait_expire, wait);
    g_queue_push_tail(&manager->waits, wait);
    executor_commit_soon(manager->executor);
}

bool wait_unwritten(struct wait *wait, const struct error *failure)
{
    json_object *metadata = json_object_new_object();

    json_set_bool(metadata, "unwritten", true);
    call_refuse(wait->call, STATUS_UNAVAILABLE, metadata, "%s: %s",
                wait->admitted ? "the work is held up until the journal can be written"
                               : "nothing was changed, since the journal cannot be written",
                failure->text);
    return true;
}

bool wait_for_commit(struct wait *wait, const struct error *failure)
{
    if (failure)
        return wait_unwritten(wait, failure);
    call_reply(wait->call,
               wait->sandbox ? sandbox_view(wait->sandbox) : json_object_get(wait->data));
    return true;
}

void waits_judge(struct manager *manager, const struct error *failure)
{
    for (GList *link = manager->waits.head, *next; link; link = next) {
        struct wait *wait = link->data;

        next = link->next;
        wait->admitted |= !failure;
        if (wait->judge(wait, failure)) {
            g_queue_delete_link(&manager->waits, link);
            wait_free(wait);
        }
    }
}

static void later_run(struct future *future, struct later *later)
{
    struct manager *manager = g_steal_pointer(&later->manager);

    if (!manager)
        return;
    g_queue_unlink(&manager->laters, &later->link);
    later->callback(manager, future, later->arg);
}

static void later_hear(struct future *future, void *later)
{
    later_run(future, later);
    g_free(later);
}

void manager_then(struct manager *manager, struct future *future, later_fn callback, void *arg)
{
    struct later *later = g_new(struct later, 1);

    *later = (struct later){ manager, callback, arg, { later } };
    g_queue_push_tail_link(&manager->laters, &later->link);
    future_then(future, later_hear, later);
    future_free(future);
}

void waits_close(struct manager *manager)
{
    const struct error closing = { ERR_CANCELLED, "the sandbox manager is shutting down" };
    AUTO(future) cancelled = future_failed(manager->loop, &closing);

    while (manager->laters.length)
        later_run(cancelled, g_queue_peek_head(&manager->laters));
    while (manager->waits.length) {
        struct wait *wait = g_queue_pop_head(&manager->waits);

        call_refuse_draining(wait->call);
        wait_free(wait);
    }
    timer_cancel(&manager->answer_timer);
    answers_deliver(manager);
}

static void deadline_pass(void *arg)
{
    struct deadline *deadline = arg;
    g_autofree char *limit = text_duration(deadline->timeout_ms);
    struct error err = { 0 };

    deadline->timer = NULL;
    error_set(&err, ERR_OUTCOME_UNKNOWN, "not done after %s", limit);
    future_reject(g_steal_pointer(&deadline->result), &err);
}

static void deadline_met(struct future *future, void *arg)
{
    g_autofree struct deadline *deadline = arg;

    timer_cancel(&deadline->timer);
    if (deadline->result && future_error(future))
        future_reject(deadline->result, future_error(future));
    else if (deadline->result)
        future_resolve(deadline->result, NULL, NULL);
}

struct future *future_within(struct loop *loop, struct future *future, int64_t timeout_ms)
{
    struct deadline *deadline = g_new(struct deadline, 1);

    *deadline =
        (struct deadline){ future_new(loop), loop_after(loop, timeout_ms, deadline_pass, deadline),
                           timeout_ms };
    future_then(future, deadline_met, deadline);
    future_free(future);
    return future_ref(deadline->result);
}
