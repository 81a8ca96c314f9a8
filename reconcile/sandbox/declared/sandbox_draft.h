/*
 * sandbox_draft.h - the plan of one group of sandboxes, while it is being made.
 */
#pragma once

#include "reconcile/sandbox/declared/estate.h"

/* A sandbox that the plan makes. */
struct birth {
    struct action *action;
    int64_t index;
    struct replica *old; /* what it takes over from, or NULL */
};

struct draft {
    struct plan *plan;
    struct sandbox_group *group;
    GArray *births;
    json_object *description; /* the changes that show a new one */
};

struct task *draft_task(const struct draft *draft, struct task task);
/* The same for a task that frees room on a node, and for one that takes some. */
struct task *draft_departure(const struct draft *draft, const struct replica *replica,
                             struct task from);
struct task *draft_arrival(const struct draft *draft, struct host *host, struct task from);
/* The action is shown now, and done by a later pass if the other task ends well. */
void draft_defer(const struct draft *draft, struct action *action, struct task *until);
/* The replica's template leaves its node only after the action, and not while that is held. */
void draft_guard_template(const struct draft *draft, const struct replica *replica,
                          const struct action *action);
/* Holds, defers or begins each birth. It comes after every group's removals. */
void draft_place(const struct draft *draft);

bool replica_is_live(const struct replica *replica);
/* As host_charge(), on its own host. It accepts NULL, and one that is on none. */
void replica_charge(const struct replica *replica, int change);
