/*
 * errand.h - a process in a sandbox, on behalf of a call whose streams are its own.
 *
 * 1. It has ended when its own process has, and what that had printed has been handed over.
 * 2. Output is read no faster than the caller takes it, and input taken no faster than it is read.
 * 3. If the caller goes or the sandbox does, its process group is killed.
 */
#pragma once

#include "base/pump.h"
#include "reconcile/sandbox/manager.h"

struct errand;

struct errand_plan {
    char *const *argv;
    bool builtin;
    const json_object *env; /* on top of the sandbox's */
    const char *workdir;    /* NULL for the sandbox's, at which a relative one starts */
    GBytes *input;          /* all of it, in place of the call's */
    const char *name;       /* for errand_find(). With no other input, its input stays open */
    bool strict;            /* as in pump_strict_input() */
    int rows, columns;      /* unless 0, of its terminal */
    int64_t timeout_ms;     /* 0 is none */
    size_t kept_max[3];     /* by stream: unless 0, so much is kept, and none is passed on */
    /* Answers the call. */
    void (*conclude)(struct errand *errand, int status);
};

struct errand {
    struct call *call; /* NULL once it has been answered */
    GString *kept[3];
    bool timed_out;
    bool terminal;
    struct pump *pump;
    struct box_process *process;

    /* The rest is errand.c's. */
    struct visit *visit;
    char *key;
    size_t kept_max[3];
    void (*conclude)(struct errand *errand, int status);
    struct timer *deadline;
    size_t fed, consumed, owed; /* bytes of input: in all; passed on; the caller's, not passed on */
    GQueue feeders;
    int rows, columns;
};

/* In the sandbox that the call's `id` names. It answers the call, now or later. */
void errand_start(struct manager *manager, struct call *call, const struct errand_plan *plan);

/* The one that the call's `id` and `process` name. NULL means that the call has been refused. */
struct errand *errand_find(struct manager *manager, struct call *call);
/* Answers the call once the process has been given the bytes. */
void errand_feed(struct errand *errand, struct call *call, GBytes *bytes, bool last);
void errand_signal(struct errand *errand, int number);
void errand_resize(struct errand *errand, int rows, int columns);
