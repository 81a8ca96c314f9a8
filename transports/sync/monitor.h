/*
 * monitor.h - a lock with one condition. They are POSIX's, since ThreadSanitizer cannot see GLib's.
 */
#pragma once

#include <pthread.h>

#include "base/base.h"

#define MONITOR_INIT                                                                               \
    {                                                                                              \
        PTHREAD_MUTEX_INITIALIZER, PTHREAD_COND_INITIALIZER                                        \
    }

struct monitor {
    pthread_mutex_t lock;
    pthread_cond_t changed;
};

static inline struct monitor *monitor_enter(struct monitor *monitor)
{
    pthread_mutex_lock(&monitor->lock);
    return monitor;
}

static inline void monitor_leave(struct monitor *monitor)
{
    pthread_mutex_unlock(&monitor->lock);
}

static inline void monitor_auto(struct monitor **monitor)
{
    monitor_leave(*monitor);
}

/* Until the end of the scope. */
#define HOLD(held) G_GNUC_UNUSED AUTO(monitor) holding = monitor_enter(held)

static inline void monitor_wake(struct monitor *monitor)
{
    pthread_cond_broadcast(&monitor->changed);
}

static inline void monitor_wait(struct monitor *monitor)
{
    pthread_cond_wait(&monitor->changed, &monitor->lock);
}

/* On any condition of the lock's. False once g_get_monotonic_time() has reached the deadline. */
static inline bool monitor_wait_until(struct monitor *monitor, pthread_cond_t *condition,
                                      int64_t deadline_us)
{
    struct timespec deadline = { deadline_us / G_USEC_PER_SEC,
                                 deadline_us % G_USEC_PER_SEC * 1000 };

    return pthread_cond_clockwait(condition, &monitor->lock, CLOCK_MONOTONIC, &deadline) == 0;
}
