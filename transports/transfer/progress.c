/*
 * progress.c - who does the engine's work, and how everybody else waits for it.
 *
 * A caller that waits does the work itself, which saves waking two threads for each answer. If
 * several wait, one drives and the rest follow. The worker takes over once no caller has been
 * waiting for LEASE_US. Whoever drives spins briefly after anything happens, and then sleeps until
 * a descriptor is ready or a deadline is due.
 */
#include <errno.h>
#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "transports/transfer/runtime.h"

#define LEASE_US 1000
#define LOOK_EVERY_US 20
#define SPIN_US 100
#define SPIN_IN_FLIGHT_US 500 /* an answer is on its way */
#define YIELD_AFTER_US 20     /* the thread that will answer may need this very core */

struct watch {
    void (*ready)(void *data, uint32_t events);
    void *data;
};

/* The turnstile keeps a thread that locks in a loop from starving the others. */
struct gpt_engine *engine_lock(struct gpt_engine *engine)
{
    pthread_mutex_lock(&engine->progress.turnstile);
    pthread_mutex_lock(&engine->progress.lock);
    pthread_mutex_unlock(&engine->progress.turnstile);
    return engine;
}

static void sleeper_wake(struct sleeper *sleeper)
{
    if (sleeper->asleep)
        eventfd_write(sleeper->fd, 1);
    sleeper->asleep = false;
}

static void sleeper_update(const struct gpt_engine *engine, struct sleeper *sleeper)
{
    if (sleeper->on_duty && (engine->due_us < sleeper->until_us || engine->polling))
        sleeper_wake(sleeper);
}

/* Tells the sleeping threads what has changed under the lock. */
static void publish(struct gpt_engine *engine)
{
    struct progress *progress = &engine->progress;

    if (engine->news) {
        engine->news = false;
        sleeper_wake(&progress->driver);
        if (progress->callers > progress->driven) {
            pthread_mutex_lock(&progress->news_lock);
            pthread_cond_broadcast(&progress->news_cond);
            pthread_mutex_unlock(&progress->news_lock);
        }
    }
    sleeper_update(engine, &progress->driver);
    sleeper_update(engine, &progress->worker);
}

void engine_unlock(struct gpt_engine **engine)
{
    publish(*engine);
    pthread_mutex_unlock(&(*engine)->progress.lock);
}

void engine_watch(struct gpt_engine *engine, int fd, uint32_t events,
                  void (*ready)(void *data, uint32_t events), void *data)
{
    GArray *watches = engine->progress.watches;
    struct watch *watch;

    g_array_set_size(watches, MAX(watches->len, (guint)fd + 1));
    watch = &g_array_index(watches, struct watch, fd);
    /* Should the kernel refuse, the descriptor stays silent and a deadline ends what needs it. */
    epoll_ctl(engine->progress.epoll_fd, watch->ready ? EPOLL_CTL_MOD : EPOLL_CTL_ADD, fd,
              &(struct epoll_event){ .events = events, .data.fd = fd });
    *watch = (struct watch){ ready, data };
}

void engine_unwatch(struct gpt_engine *engine, int fd)
{
    if ((guint)fd >= engine->progress.watches->len)
        return;
    epoll_ctl(engine->progress.epoll_fd, EPOLL_CTL_DEL, fd, NULL);
    g_array_index(engine->progress.watches, struct watch, fd).ready = NULL;
}

void engine_advance(struct gpt_engine *engine)
{
    engine->now_us = g_get_monotonic_time();
    engine->due_us = NEVER;
    engine->in_flight = engine->polling = false;
    contacts_advance(engine);
    EACH(struct gpt_peer, peer, engine->peers) {
        routes_advance(peer);
        schedule_advance(peer);
    }
    EACH(struct cable, cable, engine->cables) {
        if (!cable->first || cable->blocked || cable->mute)
            continue;
        if (engine->holds_back) {
            engine_due(engine, 0);
        } else {
            cable_flush(cable);
            engine->progress.active_us = g_get_monotonic_time();
        }
    }
}

static void handle_ready(struct gpt_engine *engine)
{
    struct epoll_event events[64];
    int count = epoll_wait(engine->progress.epoll_fd, events, G_N_ELEMENTS(events), 0);

    if (count > 0)
        engine->now_us = g_get_monotonic_time();
    for (int i = 0; i < count; i++) {
        struct watch watch =
            g_array_index(engine->progress.watches, struct watch, events[i].data.fd);

        if (watch.ready)
            watch.ready(watch.data, events[i].events);
    }
    engine_advance(engine);
    engine->progress.looked_us = engine->now_us;
    if (count > 0)
        engine->progress.active_us = engine->now_us;
}

void progress_keep_up(struct gpt_engine *engine, int64_t now_us)
{
    if (now_us - engine->progress.looked_us > LEASE_US)
        handle_ready(engine);
    else
        engine_advance(engine);
    /* Time spent here is not time away. */
    engine->progress.lease_us += engine->now_us - now_us;
}

/* While spinning, it is quicker to read the cable that spoke last than to ask first. */
static void spin(struct gpt_engine *engine)
{
    struct progress *progress = &engine->progress;
    bool heard;

    if (!engine->hot_cable || engine->now_us - progress->looked_us >= LOOK_EVERY_US) {
        handle_ready(engine);
        return;
    }
    heard = cable_poll(engine->hot_cable);
    engine_advance(engine);
    if (heard)
        progress->active_us = engine->now_us;
}

/* Lets other threads have the lock, and with `idle` the core too. */
static void pause_for_others(struct gpt_engine *engine, bool idle)
{
    engine_unlock(&engine);
    if (idle)
        sched_yield();
    engine_lock(engine);
}

static struct timespec timespec_from(int64_t us)
{
    return (struct timespec){ us / G_USEC_PER_SEC, us % G_USEC_PER_SEC * 1000 };
}

static void sleeper_sleep(struct gpt_engine *engine, struct sleeper *sleeper, bool on_duty,
                          int64_t until_us)
{
    struct pollfd fds[] = { { sleeper->fd, POLLIN }, { engine->progress.epoll_fd, POLLIN } };
    struct timespec timeout = timespec_from(MAX(until_us - g_get_monotonic_time(), 0));

    publish(engine);
    *sleeper = (struct sleeper){ sleeper->fd, true, on_duty, until_us };
    pthread_mutex_unlock(&engine->progress.lock);
    ppoll(fds, on_duty ? 2 : 1, until_us == NEVER ? NULL : &timeout, NULL);
    engine_lock(engine);
    if (!sleeper->asleep)
        eventfd_read(sleeper->fd, &(eventfd_t){ 0 });
    sleeper->asleep = false;
}

/* Whether it is safe to sleep. */
static bool arm(struct gpt_engine *engine)
{
    bool armed = true;

    if (!engine->polling)
        return true;
    EACH(struct gpt_peer, peer, engine->peers)
        armed &= routes_arm(peer);
    engine->polling = !armed;
    return armed;
}

static void drive(struct gpt_engine *engine, struct sleeper *sleeper, int64_t deadline_us)
{
    int64_t quiet_us = engine->now_us - engine->progress.active_us;
    int64_t until_us = MIN(deadline_us, engine->due_us);

    if (quiet_us < (engine->in_flight ? SPIN_IN_FLIGHT_US : SPIN_US) ||
        until_us <= engine->now_us || !arm(engine)) {
        pause_for_others(engine, quiet_us > YIELD_AFTER_US && until_us > engine->now_us);
        spin(engine);
        return;
    }
    sleeper_sleep(engine, sleeper, true, until_us);
    /* The worker, woken to make way for a caller, must not take the caller's work with it. */
    if (sleeper == &engine->progress.driver || engine->progress.callers == 0)
        handle_ready(engine);
}

static void follow(struct gpt_engine *engine, int64_t deadline_us)
{
    struct progress *progress = &engine->progress;
    struct timespec deadline = timespec_from(deadline_us);

    publish(engine);
    pthread_mutex_lock(&progress->news_lock);
    pthread_mutex_unlock(&progress->lock);
    pthread_cond_timedwait(&progress->news_cond, &progress->news_lock, &deadline);
    pthread_mutex_unlock(&progress->news_lock);
    engine_lock(engine);
    engine->now_us = g_get_monotonic_time();
}

static void take_lease(struct gpt_engine *engine)
{
    struct sleeper *worker = &engine->progress.worker;

    engine->progress.lease_us = engine->now_us + LEASE_US;
    if (worker->on_duty || worker->until_us == NEVER)
        sleeper_wake(worker);
}

bool progress_outwait(struct gpt_engine *engine, bool (*done)(void *), void *data,
                      int64_t deadline_us)
{
    struct progress *progress = &engine->progress;
    bool driving = false, over = done(data);

    if (over)
        return true;
    if (deadline_us == 0) {
        handle_ready(engine);
        return done(data);
    }
    if (progress->worker.on_duty)
        sleeper_wake(&progress->worker);
    progress->callers++;
    do {
        if (!progress->driven)
            driving = progress->driven = true;
        if (driving)
            drive(engine, &progress->driver, deadline_us);
        else
            follow(engine, deadline_us);
        over = done(data);
    } while (!over && engine->now_us < deadline_us);
    progress->callers--;
    progress->driven &= !driving;
    if (progress->callers == 0)
        take_lease(engine);
    else if (!progress->driven)
        engine->news = true; /* so that a follower takes over */
    return over;
}

struct wish {
    const struct progress *progress;
    bool (*done)(void *);
    void *data;
    bool granted;
};

static bool granted_or_interrupted(void *data)
{
    struct wish *wish = data;

    wish->granted = wish->done(wish->data);
    return wish->granted || wish->progress->interrupted;
}

int progress_wait(struct gpt_engine *engine, bool (*done)(void *), void *data, int64_t deadline_us)
{
    struct wish wish = { &engine->progress, done, data };

    if (!progress_outwait(engine, granted_or_interrupted, &wish, deadline_us))
        return GPT_TIMEOUT;
    return wish.granted ? GPT_OK : refuse(GPT_CANCELLED, "the engine was interrupted");
}

int64_t deadline_after(int timeout_ms)
{
    if (timeout_ms <= 0)
        return timeout_ms < 0 ? NEVER : 0;
    return g_get_monotonic_time() + (int64_t)timeout_ms * 1000;
}

struct activity {
    const struct progress *progress;
    int64_t seen_us;
};

static bool has_been_active(void *data)
{
    const struct activity *activity = data;

    return activity->progress->active_us != activity->seen_us;
}

int gpt_progress(struct gpt_engine *engine, int timeout_ms)
{
    LOCKED(engine);
    struct progress *progress = &engine->progress;
    struct activity activity = { progress, progress->active_us };
    int status;

    if (timeout_ms != 0 || progress->callers > 0 || progress->interrupted) {
        status = progress_wait(engine, has_been_active, &activity, deadline_after(timeout_ms));
        return status == GPT_TIMEOUT ? GPT_OK : status;
    }
    /* A caller that spins here is about to reply or to call again. Either sends the answers, and
     * a reply shares their packet. If it does neither, the worker sends them. */
    engine->now_us = g_get_monotonic_time();
    engine->holds_back = progress->has_thread && engine->due_us > engine->now_us;
    spin(engine);
    engine->holds_back = false;
    take_lease(engine);
    return GPT_OK;
}

void gpt_interrupt(struct gpt_engine *engine)
{
    LOCKED(engine);

    engine->progress.interrupted = engine->news = true;
}

static void *work(void *data)
{
    struct gpt_engine *engine = data;
    struct progress *progress = &engine->progress;
    LOCKED(engine);

    while (!progress->stopping) {
        int64_t now_us = g_get_monotonic_time();

        if (progress->callers > 0)
            sleeper_sleep(engine, &progress->worker, false,
                          now_us < progress->lease_us ? now_us + LEASE_US : NEVER);
        else if (now_us < progress->lease_us)
            sleeper_sleep(engine, &progress->worker, false, progress->lease_us);
        else
            drive(engine, &progress->worker, NEVER);
    }
    return NULL;
}

bool progress_init(struct gpt_engine *engine)
{
    struct progress *progress = &engine->progress;
    pthread_mutexattr_t adaptive;
    pthread_condattr_t monotonic;

    pthread_mutexattr_init(&adaptive);
    pthread_mutexattr_settype(&adaptive, PTHREAD_MUTEX_ADAPTIVE_NP);
    pthread_mutex_init(&progress->turnstile, &adaptive);
    pthread_mutex_init(&progress->lock, &adaptive);
    pthread_mutex_init(&progress->news_lock, NULL);
    pthread_condattr_init(&monotonic);
    pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
    pthread_cond_init(&progress->news_cond, &monotonic);
    progress->watches = g_array_new(false, true, sizeof(struct watch));
    progress->epoll_fd = epoll_create1(EPOLL_CLOEXEC);
    progress->worker.fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    progress->driver.fd = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    if (progress->epoll_fd >= 0 && progress->worker.fd >= 0 && progress->driver.fd >= 0)
        return true;
    refuse(GPT_FAILED, "cannot make an event loop: %s", g_strerror(errno));
    return false;
}

bool progress_start(struct gpt_engine *engine)
{
    sigset_t all, before;
    int failure;

    /* Signals are for the program's own threads. */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    failure = pthread_create(&engine->progress.thread, NULL, work, engine);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (failure) {
        refuse(GPT_FAILED, "cannot start a thread: %s", g_strerror(failure));
        return false;
    }
    pthread_setname_np(engine->progress.thread, "gpt-worker");
    engine->progress.has_thread = true;
    return true;
}

void progress_stop(struct gpt_engine *engine)
{
    if (!engine->progress.has_thread)
        return;
    engine_lock(engine);
    engine->progress.stopping = true;
    sleeper_wake(&engine->progress.worker);
    engine_unlock(&engine);
    pthread_join(engine->progress.thread, NULL);
    engine->progress.has_thread = false;
}

void progress_done(struct gpt_engine *engine)
{
    struct progress *progress = &engine->progress;

    close(progress->epoll_fd);
    close(progress->worker.fd);
    close(progress->driver.fd);
    g_array_unref(progress->watches);
    pthread_cond_destroy(&progress->news_cond);
    pthread_mutex_destroy(&progress->news_lock);
    pthread_mutex_destroy(&progress->lock);
    pthread_mutex_destroy(&progress->turnstile);
}
