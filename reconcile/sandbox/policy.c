/*
 * policy.c - a sandbox's network and lifecycle policies, and who may change each.
 *
 * A policy is replaced whole. What it leaves out comes from the template.
 */
#include "reconcile/sandbox/state.h"

static const struct policy {
    const char *key;
    const char *settings[3];
    size_t authority; /* its offset in struct sandbox */
} policies[] = {
    { "network_policy", { "network" }, offsetof(struct sandbox, network_authority) },
    { "lifecycle_policy",
      { "idle_timeout", "ttl" },
      offsetof(struct sandbox, lifecycle_authority) },
    { 0 },
};

#define AUTHORITY(sandbox, policy) G_STRUCT_MEMBER(char *, sandbox, (policy)->authority)

static bool policy_read(const struct policy *policy, struct call *call, json_object *settings)
{
    g_autoptr(json_object) given = json_object_new_object();
    g_autoptr(json_object) canonical = NULL;

    json_object_object_foreach(json_get_object(call->params, policy->key), key, value) {
        if (g_strv_contains(policy->settings, key))
            json_set(given, key, json_object_get(value));
        else if (!str_equal(key, "authority"))
            return call_deny(call, STATUS_INVALID_ARGUMENT, "%s: unknown member %.80s", policy->key,
                             key);
    }
    canonical = params_settings(call, policy->key, given);
    for (const char *const *name = policy->settings; *name; name++)
        if (json_get(canonical, *name))
            json_set(settings, *name, json_object_get(json_get(canonical, *name)));
    return canonical != NULL;
}

bool policies_read(struct call *call, json_object *settings)
{
    for (const struct policy *policy = policies; policy->key; policy++)
        if (!policy_read(policy, call, settings))
            return false;
    return true;
}

static bool policy_authorised(const struct policy *policy, struct call *call)
{
    const json_object *given = json_get(call->params, policy->key);
    const char *authority = json_get_string(given, "authority");

    if (!given || str_equal(authority, AUTHORITY_CLUSTER))
        return true;
    if (!json_get(given, "authority"))
        return call_deny(call, STATUS_INVALID_ARGUMENT,
                         "%s: the authority is unspecified; give local or cluster", policy->key);
    if (!str_equal(authority, AUTHORITY_LOCAL))
        return call_deny(call, STATUS_INVALID_ARGUMENT,
                         "%s: the authority %.80s is unknown; give local or cluster", policy->key,
                         json_text(json_get(given, "authority")));
    return call->role == ROLE_OPERATOR ||
           call_deny(call, STATUS_PERMISSION_DENIED,
                     "%s: the role %s may not ask for local authority", policy->key,
                     role_name(call->role));
}

bool policies_authorised(struct call *call)
{
    for (const struct policy *policy = policies; policy->key; policy++)
        if (!policy_authorised(policy, call))
            return false;
    return true;
}

void policies_set_authorities(struct sandbox *sandbox, const json_object *params)
{
    for (const struct policy *policy = policies; policy->key; policy++)
        if (json_get(params, policy->key))
            str_set(&AUTHORITY(sandbox, policy),
                    json_get_string(json_get(params, policy->key), "authority"));
}

char *lifecycle_fingerprint(struct sandbox *sandbox)
{
    const struct sandbox_settings *settings = sandbox_settings(sandbox);
    g_autoptr(json_object) policy = json_object_new_object();

    json_set_string(policy, "authority", sandbox->lifecycle_authority);
    json_set_int(policy, "idle_timeout", settings->idle_timeout);
    json_set_int(policy, "ttl", settings->ttl);
    return json_fingerprint(policy, 16);
}

static bool policies_changeable(struct sandbox *sandbox, struct call *call)
{
    for (const struct policy *policy = policies; policy->key; policy++)
        if (json_get(call->params, policy->key) && call->role != ROLE_OPERATOR &&
            str_equal(AUTHORITY(sandbox, policy), AUTHORITY_LOCAL))
            return call_deny(call, STATUS_PERMISSION_DENIED,
                             "the %s of sandbox %s has local authority, so only the node's "
                             "operator may change it",
                             policy->key, sandbox->id);
    if (sandbox_spare(sandbox))
        return call_deny(call, STATUS_FAILED_PRECONDITION, "sandbox %s belongs to a template",
                         sandbox->id);
    return !(IN_STATE(sandbox, DELETING) || IN_STATE(sandbox, QUARANTINED)) ||
           call_deny(call, STATUS_FAILED_PRECONDITION, "sandbox %s is %s", sandbox->id,
                     sandbox->record.state);
}

static json_object *policies_replace(const struct sandbox *sandbox, const json_object *params,
                                     const json_object *given)
{
    const json_object *defaults = sandbox->standing.tpl ? sandbox->standing.tpl->defaults : NULL;
    json_object *settings = settings_merge(sandbox->settings, NULL);

    for (const struct policy *policy = policies; policy->key; policy++) {
        for (const char *const *key = policy->settings; json_get(params, policy->key) && *key;
             key++) {
            json_object *value = json_get(json_get(given, *key) ? given : defaults, *key);

            json_object_object_del(settings, *key);
            if (value)
                json_set(settings, *key, json_object_get(value));
        }
    }
    return settings;
}

static bool wait_for_network(struct wait *wait, const struct error *failure)
{
    const struct sandbox *sandbox = wait->sandbox;

    if (failure || sandbox->record.removed || !IN_STATE(sandbox, RUNNING))
        return wait_for_commit(wait, failure);
    if (sandbox->task)
        return false;
    if (!sandbox->cause)
        return wait_for_commit(wait, NULL);
    call_fail(wait->call, sandbox->cause);
    return true;
}

void method_set_policy(struct manager *manager, struct call *call)
{
    static const struct param params[] = {
        { "id", json_type_string, true },
        { "network_policy", json_type_object, .most = SETTINGS_BYTES_MAX },
        { "lifecycle_policy", json_type_object, .most = SETTINGS_BYTES_MAX },
        { "declared", json_type_object, .most = DECLARED_BYTES_MAX },
        { 0 },
    };
    g_autoptr(json_object) given = json_object_new_object();
    bool rewires = json_get(call->params, "network_policy") != NULL;
    struct sandbox *sandbox;

    if (!params_check(call, call->params, params) || !policies_read(call, given) ||
        !policies_authorised(call) || !(sandbox = params_sandbox(manager, call)) ||
        !policies_changeable(sandbox, call))
        return;
    wait_propose(manager);
    sandbox_change(sandbox);
    json_replace(&sandbox->settings, policies_replace(sandbox, call->params, given));
    policies_set_authorities(sandbox, call->params);
    if (json_get(call->params, "declared"))
        json_replace(&sandbox->declared, json_object_get(json_get(call->params, "declared")));
    /* After a failure even the same policy is tried again. No policy equals an empty list. */
    if (rewires && sandbox->cause && IN_STATE(sandbox, RUNNING))
        json_replace(&sandbox->wired, json_object_new_array());
    sandbox_move(sandbox, sandbox->record.state, false);
    wait_begin(manager,
               &(struct wait){ call, rewires ? wait_for_network : wait_for_commit, sandbox });
}
