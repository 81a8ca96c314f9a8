/*
 * status.c - templates and declared sandboxes as `gpuprov status` reports them.
 *
 * What the nodes have just said comes first. What is on a node that did not answer is `unknown`.
 */
#include "reconcile/sandbox/declared/estate.h"

#include "base/text.h"

struct condition {
    const char *state;
    char *reason;
};

/* Takes the reason. */
static json_object *resource_new(const struct record *record, const struct kind *kind,
                                 struct condition condition)
{
    json_object *resource = json_object_new_object();
    g_autofree char *since = text_time(record->since_ms), *reason = condition.reason;

    json_set_string(resource, "address", record->address);
    json_set_string(resource, "kind", kind->name);
    json_set_string(resource, "state", condition.state);
    json_set_string(resource, "reason", reason);
    if (str_equal(condition.state, record->state)) {
        json_set_string(resource, "since", since);
        json_set_string(resource, "waiting_for", record->waiting);
    }
    json_set(resource, "hourly_cost", cost_to_json(&(struct cost){ 0 }));
    return resource;
}

static struct condition fault_condition(const struct host *host)
{
    return (struct condition){ node_rests(host->node) ? "stopped" : "unknown",
                               g_strdup(host->fault) };
}

/* A template that was built is as well as its worst node. */
static struct condition template_condition(const struct template_record *template,
                                           const GPtrArray *hosts)
{
    const struct record *record = &template->record;

    if (!record->state)
        return (struct condition){ "unrecorded",
                                   g_strdup("its nodes have it, and the journal does not") };
    if (!str_equal(record->state, "ready"))
        return (struct condition){ record->state, g_strdup(record->error) };
    if (!hosts->len)
        return (struct condition){ "waiting", g_strdup("no node has it") };
    EACH(const struct host, host, hosts) {
        const json_object *seen = json_get(host->templates, record->key);
        const char *state = json_get_string(seen, "state");
        const char *failure = json_get_string(seen, "failure");

        if (host->fault)
            return fault_condition(host);
        if (host->templates && !str_equal(state, "ready"))
            return (struct condition){ state ? state : "missing",
                                       g_strdup_printf("on %s%s%s", host_name(host),
                                                       failure ? ": " : "",
                                                       failure ? failure : "") };
    }
    EACH(const struct host, host, hosts) {
        const char *failure = json_get_string(json_get(host->templates, record->key), "failure");

        if (failure)
            return (struct condition){ "ready", g_strdup_printf("its pool is not filling on %s: %s",
                                                                host_name(host), failure) };
    }
    return (struct condition){ "ready" };
}

static json_object *template_status(const struct template_record *template)
{
    g_autoptr(GPtrArray) hosts = template_holders(template);
    json_object *resource =
        resource_new(&template->record, &template_kind, template_condition(template, hosts));
    const char *runtime = json_get_string(template->applied, "runtime");
    int64_t warm = 0, sandboxes = 0, on_demand = 0;

    EACH(const struct host, host, hosts) {
        const json_object *seen = json_get(host->templates, template->record.key);

        warm += json_get_int(seen, "warm");
        on_demand += json_get_int(seen, "undeclared");
        sandboxes += host_population(host, template->record.key);
    }
    json_set_string(resource, "cluster", json_get_string(template->applied, "cluster"));
    json_set_string(resource, "image", json_get_string(template->applied, "image"));
    if (!str_equal(template->image_digest, IMAGE_HOST))
        json_set_string(resource, "image_digest", template->image_digest);
    json_set_string(resource, "runtime", runtime ? runtime : runtime_names[RUNTIME_NATIVE]);
    json_set_int(resource, "nodes", hosts->len);
    json_set_int(resource, "pool", json_get_int(template->applied, "pool"));
    json_set_int(resource, "warm", warm);
    json_set_int(resource, "sandboxes", sandboxes);
    json_set_int(resource, "on_demand", on_demand);
    return resource;
}

void templates_status(void *state, json_object *resources, struct cost *cost)
{
    EACH(const struct template_record, template, ((struct estate *)state)->templates)
        if (template->record.stored && !template->record.removed)
            json_object_array_add(resources, template_status(template));
}

static char *stop_text(const struct replica *replica)
{
    if (str_equal(replica->stop_reason, "idle"))
        return g_strdup("it was idle");
    if (str_equal(replica->stop_reason, "lost"))
        return g_strdup("it was cut off, as by a reboot");
    if (str_equal(replica->stop_reason, "exited") && replica->exit_status)
        return g_strdup_printf("its command ended with status %d",
                               json_object_get_int(replica->exit_status));
    return NULL;
}

static struct condition replica_condition(const struct replica *replica)
{
    const struct record *record = &replica->record;

    if (replica->host && replica->host->fault)
        return fault_condition(replica->host);
    if (replica_is(replica, REPLICA_PLANNED))
        return (struct condition){ "stopped", g_strdup("it is made when it is first to run") };
    return (struct condition){ record->state,
                               record->error ? g_strdup(record->error) : stop_text(replica) };
}

static json_object *replica_status(const struct replica *replica)
{
    json_object *resource =
        resource_new(&replica->record, &sandbox_kind, replica_condition(replica));

    json_set_string(resource, "template", replica->template);
    if (replica->host && replica->host->node) {
        json_set_string(resource, "node", host_name(replica->host));
        json_set_string(resource, "id", replica->record.key);
    }
    json_set_string(resource, "stop_reason", replica->stop_reason);
    if (replica->exit_status)
        json_set(resource, "exit_status", json_object_get(replica->exit_status));
    return resource;
}

void sandboxes_status(void *state, json_object *resources, struct cost *cost)
{
    g_autoptr(GPtrArray) groups = estate_groups(state);

    EACH(const struct sandbox_group, group, groups)
        EACH(const struct replica, replica, group->replicas)
            if (!replica->record.removed)
                json_object_array_add(resources, replica_status(replica));
}
