#include "base/future.h"

struct waiter {
    future_fn callback;
    void *arg;
};

struct future {
    struct loop *loop;
    grefcount references;
    bool settled;
    bool announcing;
    struct error *err;
    void *value;
    GDestroyNotify value_free;
    GQueue waiters;
};

struct future *future_new(struct loop *loop)
{
    struct future *future = g_new0(struct future, 1);

    future->loop = loop;
    g_ref_count_init(&future->references);
    return future;
}

struct future *future_failed(struct loop *loop, const struct error *err)
{
    struct future *future = future_new(loop);

    future_reject(future_ref(future), err);
    return future;
}

struct future *future_ref(struct future *future)
{
    g_ref_count_inc(&future->references);
    return future;
}

void future_free(struct future *future)
{
    if (!future || !g_ref_count_dec(&future->references))
        return;
    if (future->value && future->value_free)
        future->value_free(future->value);
    g_free(future->err);
    g_free(future);
}

static void future_announce(void *arg)
{
    AUTO(future) future = arg;

    while (future->waiters.length) {
        g_autofree struct waiter *waiter = g_queue_pop_head(&future->waiters);

        waiter->callback(future, waiter->arg);
    }
    future->announcing = false;
}

static void future_announce_soon(struct future *future)
{
    if (!future->settled || future->announcing || !future->waiters.length)
        return;
    future->announcing = true;
    loop_after(future->loop, 0, future_announce, future_ref(future));
}

void future_resolve(struct future *future, void *value, GDestroyNotify value_free)
{
    g_assert(!future->settled);
    future->settled = true;
    future->value = value;
    future->value_free = value_free;
    future_announce_soon(future);
    future_free(future);
}

void future_reject(struct future *future, const struct error *err)
{
    future->err = g_memdup2(err, sizeof *err);
    future_resolve(future, NULL, NULL);
}

void future_then(struct future *future, future_fn callback, void *arg)
{
    struct waiter waiter = { callback, arg };

    g_queue_push_tail(&future->waiters, g_memdup2(&waiter, sizeof waiter));
    future_announce_soon(future);
}

bool future_wait(struct future *future, struct error *err)
{
    while (!future->settled)
        loop_turn(future->loop);
    if (future->err)
        *err = *future->err;
    return !future->err;
}

bool future_settled(const struct future *future)
{
    return future->settled;
}

const struct error *future_error(const struct future *future)
{
    return future->err;
}

void *future_value(const struct future *future)
{
    return future->value;
}
