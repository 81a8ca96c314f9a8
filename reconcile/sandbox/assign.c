/*
 * assign.c - which sandbox has which GPU.
 *
 * A GPU is in one live box at a time. Two records may name it only while a clone gives way, and
 * then the other's start waits until the clone is gone. A stopped sandbox holds none.
 */
#include "reconcile/sandbox/state.h"

enum hold {
    HOLD_NONE,
    HOLD_CLONE,
    HOLD_FIRM,
};

static bool names_have(const json_object *names, const char *wanted)
{
    EACH_JSON(name, names)
        if (str_equal(json_object_get_string(name), wanted))
            return true;
    return false;
}

static bool sandbox_rivals(const struct sandbox *sandbox, const struct sandbox *other)
{
    EACH_JSON(name, sandbox->gpus)
        if (other != sandbox && names_have(other->gpus, json_object_get_string(name)))
            return true;
    return false;
}

static enum hold gpu_hold(const struct manager *manager, const char *name)
{
    enum hold hold = HOLD_NONE;

    EACH(const struct sandbox, user, manager->gpu_users) {
        if (!names_have(user->gpus, name))
            continue;
        if (!user->clone || IN_STATE(user, QUARANTINED))
            return HOLD_FIRM;
        hold = HOLD_CLONE;
    }
    return hold;
}

int64_t assign_free_count(struct manager *manager, const GPtrArray *names)
{
    int64_t count = 0;

    EACH(const char, name, names)
        count += gpu_hold(manager, name) != HOLD_FIRM;
    return count;
}

static void names_offer(json_object *chosen, int64_t count, const char *name)
{
    if ((int64_t)json_length(chosen) < count && !names_have(chosen, name))
        json_object_array_add(chosen, json_object_new_string(name));
}

json_object *assign_choose(struct manager *manager, int64_t count, bool firm, struct error *err)
{
    const GPtrArray *names = manager->seams->gpu_names(manager->arg, err);
    g_autoptr(json_object) chosen = json_object_new_array();

    if (!names)
        return NULL;
    if (manager->strays) {
        error_set(err, ERR_UNAVAILABLE,
                  "sandboxes that the journal lost may hold GPUs; delete the quarantined ones");
        return NULL;
    }
    EACH(const char, name, names)
        if (gpu_hold(manager, name) == HOLD_NONE)
            names_offer(chosen, count, name);
    EACH(const struct sandbox, user, firm ? manager->gpu_users : NULL)
        EACH_JSON(name, user->gpus)
            if (gpu_hold(manager, json_object_get_string(name)) == HOLD_CLONE)
                names_offer(chosen, count, json_object_get_string(name));
    if ((int64_t)json_length(chosen) == count)
        return g_steal_pointer(&chosen);
    error_set(err, ERR_CAPACITY, "gpus: %d asked for, and %zu of this node's %u are free",
              (int)count, json_length(chosen), names->len);
    return NULL;
}

void assign_give(struct sandbox *sandbox, json_object *names)
{
    json_replace(&sandbox->gpus, names);
    EACH(struct sandbox, user, sandbox->manager->gpu_users)
        if (sandbox_rivals(sandbox, user))
            cleanup_discard(user, "gave way");
}

bool assign_pending(const struct sandbox *sandbox)
{
    EACH(const struct sandbox, user, sandbox->gpus ? sandbox->manager->gpu_users : NULL)
        if (user->clone && sandbox_rivals(sandbox, user))
            return true;
    return false;
}
