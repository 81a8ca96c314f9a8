/*
 * native.h - the agent's side of the native runtime.
 */
#pragma once

#include <event2/event.h>

#include "providers/runtimes/native/wire.h"

struct native {
    struct runtime base;
    struct cgroups *cgroups;
    bool probed;
    int spawner, spawner_pidfd; /* or -1 */
};

struct native_box;
/* One step of an operation. It settles it, or arranges for the next. */
typedef void step_fn(struct native_box *box);

struct native_box {
    struct box base;
    int pidfd;           /* of its init, from when that is born; or -1 */
    struct event *watch; /* on the link while it starts, and then on the pidfd */

    /* The latest start, stop or destroy. */
    struct future *operation;
    step_fn *step;
    struct timer *timer;
    int64_t deadline_ms;
    unsigned tries;
    bool destroying;
    const struct box_config *config;
    int link;
    pid_t born;
};

static inline struct native *native_of(const struct native_box *box)
{
    return (struct native *)box->base.runtime;
}

/* native.c */
bool native_check(struct runtime *runtime, const struct box_config *config, struct error *err);
/* Whether the spawner has room for a request. It is started if it is not running. */
bool spawner_ready(struct native *native, struct error *err);
/* A new connection to a box's init, or -1 with errno. */
int box_connect(const struct box *box);
/* The pidfd is that of a live init. */
void box_watch(struct native_box *box, pid_t pid);
/* Makes it live if its init listens. */
void box_adopt(struct native_box *box);

/* operation.c */
struct future *native_start(struct box *box, const struct box_config *config);
struct future *native_stop(struct box *box, int64_t grace_ms);
struct future *native_destroy(struct box *box);
/* Goes on with what waited for init to end. False if nothing did. */
bool operation_resume(struct native_box *box);
void operation_cancel(struct native_box *box);

/* process.c */
struct box_process *native_exec(struct box *box, const struct box_command *command);
void native_signal(struct box_process *process, int number);
void native_release(struct box_process *process);
