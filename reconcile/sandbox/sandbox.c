/*
 * sandbox.c - a sandbox's record, and the indexes and totals that follow from it.
 */
#include "reconcile/sandbox/state.h"

#define STORED(name, kind) MEMBER(sandbox, name, MEMBER_##kind)

static const struct member sandbox_members[] = {
    { STORED(id, STRING) },
    { STORED(template_name, STRING) },
    { STORED(template_version, STRING) },
    { STORED(root, STRING) },
    { STORED(owner, STRING) },
    { STORED(boot, STRING) },
    { STORED(runtime, INT) },
    { STORED(version, INT) },
    { STORED(created_ms, INT) },
    { STORED(declared, JSON) },
    { STORED(settings, JSON) },
    { STORED(network_authority, STRING) },
    { STORED(lifecycle_authority, STRING) },
    { STORED(gpus, JSON) },
    { STORED(stop_reason, STRING) },
    { STORED(failure, STRING) },
    { STORED(exit_status, INT) },
    { STORED(clone, BOOL) },
    { STORED(builder, BOOL) },
    { STORED(stray, BOOL) },
    { STORED(fresh, BOOL) },
    { STORED(ephemeral, BOOL) },
    { 0 },
};

static const struct standing nowhere;

static void sandbox_done(void *record)
{
    struct sandbox *sandbox = record;

    g_clear_pointer(&sandbox->parsed, spec_object_free);
    json_object_put(sandbox->parsed_from);
    g_free(sandbox->cause);
}

const struct record_type sandbox_type = { "sandbox", sizeof(struct sandbox), sandbox_members,
                                          sandbox_done };

bool uid_valid(const char *text)
{
    return strspn(text, "0123456789abcdef") == BOX_UID_DIGITS && !text[BOX_UID_DIGITS];
}

bool sandbox_live(const struct sandbox *sandbox)
{
    return sandbox->box && sandbox->box->pid;
}

bool sandbox_spare(const struct sandbox *sandbox)
{
    return sandbox->clone || sandbox->builder;
}

const struct sandbox_settings *sandbox_settings(struct sandbox *sandbox)
{
    struct error err = { 0 };

    if (sandbox->parsed && sandbox->parsed_from == sandbox->settings)
        return sandbox->parsed;
    g_clear_pointer(&sandbox->parsed, spec_object_free);
    json_replace(&sandbox->parsed_from, json_object_get(sandbox->settings));
    sandbox->parsed = settings_read(sandbox->settings, &err);
    return sandbox->parsed;
}

struct sandbox *sandbox_find(const struct manager *manager, const char *uid_or_id)
{
    struct sandbox *sandbox = ledger_find(manager->ledger, &sandbox_type, uid_or_id);

    return sandbox ? sandbox : g_hash_table_lookup(manager->by_id, uid_or_id);
}

struct sandbox *sandbox_add(struct manager *manager, const char *uid)
{
    g_autofree char *key = uid ? g_strdup(uid) : loop_random_hex(manager->loop, BOX_UID_DIGITS);
    struct sandbox *sandbox = ledger_get(manager->ledger, &sandbox_type, key, NULL);

    sandbox->manager = manager;
    sandbox_change(sandbox);
    sandbox->id = g_strdup(key);
    sandbox->owner = g_strdup(OWNER_TEMPLATE);
    sandbox->boot = g_strdup("cold");
    sandbox->network_authority = g_strdup(AUTHORITY_CLUSTER);
    sandbox->lifecycle_authority = g_strdup(AUTHORITY_CLUSTER);
    sandbox->created_ms = loop_now_ms(manager->loop);
    sandbox->fresh = true;
    return sandbox;
}

void sandbox_attend(struct sandbox *sandbox)
{
    if (!sandbox->changed)
        g_ptr_array_add(sandbox->manager->changed, sandbox);
    sandbox->changed = true;
}

void sandbox_change(struct sandbox *sandbox)
{
    manager_change(sandbox->manager, &sandbox->record);
    sandbox_attend(sandbox);
}

void sandbox_move(struct sandbox *sandbox, const char *state, bool quietly)
{
    sandbox_change(sandbox);
    ledger_move(sandbox->manager->ledger, &sandbox->record, state, NULL);
    sandbox->version++;
    if (!quietly)
        outbox_mark(sandbox);
    sandbox_recount(sandbox);
}

static struct standing standing_of(struct sandbox *sandbox)
{
    const struct sandbox_settings *settings = sandbox_settings(sandbox);
    struct node_template *tpl = template_find(sandbox->manager, sandbox->template_name);
    bool uses = !sandbox_spare(sandbox) && !IN_STATE(sandbox, STOPPED);

    return (struct standing){
        .id = sandbox->id,
        .tpl = tpl,
        .queue = !tpl             ? NULL
                 : sandbox->clone ? &tpl->clones
                                  : &tpl->sandboxes,
        .build = build_find(sandbox->manager, sandbox->root),
        .cpus = uses ? settings->cpus : 0,
        .memory = uses ? settings->memory : 0,
        .counted = true,
        .spare = sandbox_spare(sandbox),
        .undeclared = tpl && !sandbox->clone && !sandbox->declared,
        .stray = sandbox->stray,
        .has_gpus = sandbox->gpus != NULL,
    };
}

static void standing_count(struct sandbox *sandbox, const struct standing *standing, int sign)
{
    struct manager *manager = sandbox->manager;

    manager->count += sign * standing->counted;
    manager->spares += sign * standing->spare;
    manager->strays += sign * standing->stray;
    manager->cpus_used += sign * standing->cpus;
    manager->memory_used += sign * standing->memory;
    if (standing->undeclared)
        standing->tpl->undeclared += sign;
    if (standing->build && sandbox->builder)
        standing->build->builder = sign > 0 ? sandbox : NULL;
    else if (standing->build)
        standing->build->sandboxes += sign;
}

/* Whether a pool or a root may have been waiting for what it gives up. */
static bool standing_frees(const struct standing *old, const struct standing *new,
                           const struct sandbox *sandbox)
{
    const struct manager *manager = sandbox->manager;

    if (old->has_gpus && !new->has_gpus)
        return true;
    if (!old->counted || new->counted)
        return false;
    return old->stray || sandbox_spare(sandbox) || (old->tpl && old->tpl->deleting) ||
           (old->build && !old->build->sandboxes) ||
           manager->count + 1 >= manager->options.sandboxes_max;
}

static void standing_set(struct sandbox *sandbox, struct standing new)
{
    struct manager *manager = sandbox->manager;
    struct standing *old = &sandbox->standing;

    standing_count(sandbox, old, -1);
    standing_count(sandbox, &new, 1);
    manager->templates_changed |= standing_frees(old, &new, sandbox);
    if (old->has_gpus && !new.has_gpus)
        g_ptr_array_remove(manager->gpu_users, sandbox);
    if (new.has_gpus && !old->has_gpus)
        g_ptr_array_add(manager->gpu_users, sandbox);
    if (old->queue != new.queue) {
        sandbox->link.data = sandbox;
        if (old->queue)
            g_queue_unlink(old->queue, &sandbox->link);
        if (new.queue)
            g_queue_push_tail_link(new.queue, &sandbox->link);
    }
    if (old->id && g_hash_table_lookup(manager->by_id, old->id) == sandbox)
        g_hash_table_remove(manager->by_id, old->id);
    new.id = g_strdup(new.id);
    if (new.id)
        g_hash_table_replace(manager->by_id, new.id, sandbox);
    g_free(old->id);
    *old = new;
}

void sandbox_recount(struct sandbox *sandbox)
{
    standing_set(sandbox, sandbox->record.removed ? nowhere : standing_of(sandbox));
}

void sandbox_retire(struct sandbox *sandbox)
{
    if (!sandbox->manager)
        return;
    timer_cancel(&sandbox->alarm);
    sandbox_close(sandbox);
    standing_set(sandbox, nowhere);
}

static void sandbox_task_ended(void *arg)
{
    struct sandbox *sandbox = arg;

    sandbox->task = NULL;
    sandbox->manager->tasks--;
    sandbox_attend(sandbox);
}

void sandbox_begin_task(struct sandbox *sandbox, const struct machine *machine)
{
    sandbox->manager->tasks++;
    sandbox->task = manager_task(sandbox->manager, machine, sandbox, sandbox_task_ended);
}

static int sandbox_compare(const void *left, const void *right)
{
    const struct sandbox *a = *(struct sandbox *const *)left, *b = *(struct sandbox *const *)right;

    if (a->created_ms != b->created_ms)
        return a->created_ms < b->created_ms ? -1 : 1;
    return strcmp(a->id, b->id);
}

GPtrArray *sandboxes_sorted(const struct manager *manager)
{
    GPtrArray *sorted = g_ptr_array_new();

    EACH(struct sandbox, sandbox, ledger_list(manager->ledger, &sandbox_type))
        if (!sandbox->record.removed)
            g_ptr_array_add(sorted, sandbox);
    g_ptr_array_sort(sorted, sandbox_compare);
    return sorted;
}
