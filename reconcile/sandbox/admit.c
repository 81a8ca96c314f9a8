/*
 * admit.c - the calls `stop` and `delete`: select, check again under the fence, and admit.
 *
 * 1. The lifecycle loop comes this way too, with one uid and the fingerprint that it acted on.
 * 2. One sandbox that is refused refuses the whole call, before anything has changed.
 */
#include "reconcile/sandbox/state.h"

#define GRACE_MOST_MS MINUTES(10)

static const struct param cleanup_params[] = {
    { "ids", json_type_array, .most = SANDBOXES_MAX },
    { "template", json_type_string },
    { "all", json_type_boolean },
    { "blocking", json_type_boolean },
    { "skip_dirty", json_type_boolean },
    { "grace_ms", json_type_int, .most = GRACE_MOST_MS },
    { "fingerprint", json_type_string },
    { 0 },
};

/* A sandbox as it was when selected. */
struct pick {
    char uid[BOX_UID_DIGITS + 1];
    bool clone;
};

struct request {
    struct manager *manager;
    struct call *call;
    bool deletes;
    const json_object *ids;
    const char *filter; /* NULL for none */
    GArray *picks;
};

static bool lifecycle_request_check(const struct request *request)
{
    struct call *call = request->call;
    const char *fingerprint = json_get_string(call->params, "fingerprint");

    if (json_length(request->ids) != 1)
        return call_deny(call, STATUS_INTERNAL,
                         "a lifecycle cleanup must name exactly one sandbox");
    if (!uid_valid(json_object_get_string(json_at(request->ids, 0))))
        return call_deny(call, STATUS_INTERNAL, "a lifecycle cleanup must name a canonical id");
    if (request->filter)
        return call_deny(call, STATUS_INTERNAL, "a lifecycle cleanup must have no template filter");
    return (fingerprint && *fingerprint) ||
           call_deny(call, STATUS_INTERNAL,
                     "a lifecycle cleanup must carry the fingerprint of its policy");
}

static bool request_check(const struct request *request)
{
    struct call *call = request->call;

    if (!params_check(call, call->params, cleanup_params))
        return false;
    for (size_t i = 0; i < json_length(request->ids); i++)
        if (!json_object_is_type(json_at(request->ids, i), json_type_string))
            return call_deny(call, STATUS_INVALID_ARGUMENT, "ids must hold strings");
    if (call->role == ROLE_LIFECYCLE)
        return lifecycle_request_check(request);
    if (json_get(call->params, "fingerprint"))
        return call_deny(call, STATUS_INVALID_ARGUMENT, "unknown member fingerprint");
    return request->ids || request->filter || json_get_bool(call->params, "all") ||
           call_deny(call, STATUS_INVALID_ARGUMENT, "give ids, a template or all");
}

static bool request_matches(const struct request *request, const struct sandbox *sandbox)
{
    return sandbox && (!request->filter || str_equal(request->filter, sandbox->template_name)) &&
           (request->deletes || sandbox_live(sandbox));
}

static void request_pick(struct request *request, const struct sandbox *sandbox)
{
    struct pick pick = { .clone = sandbox->clone };

    g_strlcpy(pick.uid, sandbox->record.key, sizeof pick.uid);
    g_array_append_val(request->picks, pick);
}

/* With no ids, each side selects only its own: the template manager's, or the rest. */
static void request_select_all(struct request *request)
{
    g_autoptr(GPtrArray) all = sandboxes_sorted(request->manager);

    EACH(const struct sandbox, sandbox, all)
        if (request_matches(request, sandbox) && (request->call->role == ROLE_TEMPLATE_MANAGER
                                                      ? str_equal(sandbox->owner, OWNER_TEMPLATE)
                                                      : !sandbox_spare(sandbox)))
            request_pick(request, sandbox);
}

static void request_select_named(struct request *request)
{
    g_autoptr(GHashTable) seen = g_hash_table_new(NULL, NULL);

    EACH_JSON(id, request->ids) {
        struct sandbox *sandbox = sandbox_find(request->manager, json_object_get_string(id));

        if (request_matches(request, sandbox) && g_hash_table_add(seen, sandbox))
            request_pick(request, sandbox);
    }
}

static bool fingerprint_check(struct call *call, struct sandbox *sandbox)
{
    g_autofree char *current = lifecycle_fingerprint(sandbox);
    json_object *metadata;

    if (str_equal(current, json_get_string(call->params, "fingerprint")))
        return true;
    metadata = json_object_new_object();
    json_set_bool(metadata, "cas_lost", true);
    call_refuse(call, STATUS_ABORTED, metadata, "the lifecycle policy of sandbox %s has changed",
                sandbox->id);
    return false;
}

static bool fence_check(struct call *call, const struct pick *pick, struct sandbox *sandbox)
{
    bool automatic = call->role == ROLE_TEMPLATE_MANAGER || call->role == ROLE_LIFECYCLE;

    if (pick->clone && !sandbox->clone)
        return call_deny(call, STATUS_ABORTED, "clone %s was claimed after it was selected",
                         pick->uid);
    if (call->role == ROLE_TEMPLATE_MANAGER && !str_equal(sandbox->owner, OWNER_TEMPLATE))
        return call_deny(call, STATUS_PERMISSION_DENIED, "sandbox %s is not owned by a template",
                         sandbox->id);
    if (IN_STATE(sandbox, WARMING))
        return call_deny(call, STATUS_FAILED_PRECONDITION, "clone %s is still being published",
                         pick->uid);
    if (IN_STATE(sandbox, QUARANTINED) && automatic)
        return call_deny(call, STATUS_FAILED_PRECONDITION,
                         "sandbox %s is quarantined, and waits for an operator", sandbox->id);
    if (sandbox->clone && cleanup_job(sandbox))
        return call_deny(call, STATUS_UNAVAILABLE, "another cleanup holds the fence of clone %s",
                         pick->uid);
    return call->role != ROLE_LIFECYCLE || fingerprint_check(call, sandbox);
}

/* The sandboxes that are still selected, or NULL if the call has been refused. */
static GPtrArray *request_fence(const struct request *request)
{
    g_autoptr(GPtrArray) fenced = g_ptr_array_new();

    if (request->manager->draining) {
        call_refuse_draining(request->call);
        return NULL;
    }
    for (guint i = 0; i < request->picks->len; i++) {
        const struct pick *pick = &g_array_index(request->picks, struct pick, i);
        struct sandbox *sandbox = sandbox_find(request->manager, pick->uid);

        if (!request_matches(request, sandbox))
            continue;
        if (!fence_check(request->call, pick, sandbox))
            return NULL;
        g_ptr_array_add(fenced, sandbox);
    }
    return g_steal_pointer(&fenced);
}

static struct cleanup cleanup_asked(const struct call *call, bool deletes)
{
    int64_t usual_ms = deletes ? 0 : GRACE_MS;

    return (struct cleanup){
        .deletes = deletes,
        .reason = call->role != ROLE_LIFECYCLE ? "manual"
                  : deletes                    ? "ttl"
                                               : "idle",
        .grace_ms =
            json_get(call->params, "grace_ms") ? json_get_int(call->params, "grace_ms") : usual_ms,
        .skip_dirty = json_get_bool(call->params, "skip_dirty"),
    };
}

static bool wait_for_jobs(struct wait *wait)
{
    const json_object *uids = json_get(wait->data, "uids");

    for (; wait->cursor < json_length(uids); wait->cursor++) {
        const struct sandbox *sandbox =
            sandbox_find(wait->manager, json_object_get_string(json_at(uids, wait->cursor)));

        if (sandbox && cleanup_job(sandbox))
            return false;
    }
    return true;
}

static bool quarantine_report(struct wait *wait)
{
    EACH_JSON(uid, json_get(wait->data, "uids")) {
        const struct sandbox *sandbox = sandbox_find(wait->manager, json_object_get_string(uid));

        if (sandbox && IN_STATE(sandbox, QUARANTINED)) {
            call_deny(wait->call, STATUS_INTERNAL,
                      "sandbox %s could not be cleaned up, and is quarantined: %s", sandbox->id,
                      sandbox->failure);
            return true;
        }
    }
    return false;
}

static bool wait_for_cleanup(struct wait *wait, const struct error *failure)
{
    const json_object *params = wait->call->params;
    bool blocking = !json_get(params, "blocking") || json_get_bool(params, "blocking");
    json_object *result;

    if (failure && !wait->admitted) {
        struct cleanup cleanup = cleanup_asked(wait->call, json_get_bool(wait->data, "deletes"));

        cleanup.reason = cleanup.deletes ? "manual" : cleanup.reason;
        cleanup.deletes = false;
        cleanup_force(wait->manager, wait->call, json_get(wait->data, "uids"), &cleanup, failure);
        return true;
    }
    if (failure)
        return wait_unwritten(wait, failure);
    if (blocking && !wait_for_jobs(wait))
        return false;
    if (blocking && quarantine_report(wait))
        return true;
    result = json_object_new_object();
    json_set(result, "ids", json_object_get(json_get(wait->data, "ids")));
    call_reply(wait->call, result);
    return true;
}

static void request_admit(const struct request *request, const GPtrArray *sandboxes)
{
    struct cleanup cleanup = cleanup_asked(request->call, request->deletes);
    json_object *data = json_object_new_object();
    json_object *ids = json_object_new_array(), *uids = json_object_new_array();

    wait_propose(request->manager);
    EACH(struct sandbox, sandbox, sandboxes) {
        json_object_array_add(ids, json_object_new_string(sandbox->id));
        json_object_array_add(uids, json_object_new_string(sandbox->record.key));
        cleanup_admit(sandbox, &cleanup);
        if (request->call->role == ROLE_LIFECYCLE && request->deletes)
            outbox_receipt(sandbox, cleanup.reason);
    }
    json_set(data, "ids", ids);
    json_set(data, "uids", uids);
    json_set_bool(data, "deletes", request->deletes);
    wait_begin(request->manager, &(struct wait){ request->call, wait_for_cleanup, .data = data });
}

static void request_run(struct manager *manager, struct call *call, bool deletes)
{
    const char *filter = json_get_string(call->params, "template");
    g_autoptr(GArray) picks = g_array_new(false, false, sizeof(struct pick));
    g_autoptr(GPtrArray) fenced = NULL;
    struct request request = {
        manager, call, deletes, json_get(call->params, "ids"), filter && *filter ? filter : NULL,
        picks
    };

    if (!request_check(&request))
        return;
    if (request.ids)
        request_select_named(&request);
    else
        request_select_all(&request);
    if (manager->seams->selected)
        manager->seams->selected(manager->arg);
    fenced = request_fence(&request);
    if (fenced)
        request_admit(&request, fenced);
}

void method_stop(struct manager *manager, struct call *call)
{
    request_run(manager, call, false);
}

void method_delete(struct manager *manager, struct call *call)
{
    request_run(manager, call, true);
}
