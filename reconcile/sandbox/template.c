/*
 * template.c - templates: a name for a root, a runtime, defaults and the size of a pool.
 *
 * A root is keyed by all that goes into it, so templates with one recipe share it. A template's
 * version is a hash of all that affects a sandbox, and only the current version is handed out.
 */
#include "reconcile/sandbox/state.h"

#define TEMPLATES_MAX 256
#define POOL_MAX 1024
#define SETUP_BYTES_MAX (100 << 10)
#define ROOT_DIGITS 32
#define VERSION_DIGITS 16

static const struct member template_members[] = {
    { MEMBER(node_template, root, MEMBER_STRING) },
    { MEMBER(node_template, version, MEMBER_STRING) },
    { MEMBER(node_template, digest, MEMBER_STRING) },
    { MEMBER(node_template, runtime, MEMBER_INT) },
    { MEMBER(node_template, pool, MEMBER_INT) },
    { MEMBER(node_template, defaults, MEMBER_JSON) },
    { MEMBER(node_template, deleting, MEMBER_BOOL) },
    { 0 },
};

static void template_done(void *record)
{
    g_free(((struct node_template *)record)->failure);
}

const struct record_type node_template_type = { "template", sizeof(struct node_template),
                                                template_members, template_done };

/* A template_put that has passed its checks. */
struct put {
    struct call *call;
    int64_t runtime;
    json_object *defaults, *setup_settings;
};

static void put_free(struct put *put)
{
    if (!put)
        return;
    json_object_put(put->defaults);
    json_object_put(put->setup_settings);
    g_free(put);
}
DEFINE_AUTO(put)

struct node_template *template_find(const struct manager *manager, const char *name)
{
    return name ? ledger_find(manager->ledger, &node_template_type, name) : NULL;
}

const char *template_state(const struct node_template *tpl)
{
    return tpl->deleting ? DELETING : build_find(tpl->manager, tpl->root)->record.state;
}

static json_object *template_view(const struct node_template *tpl)
{
    const struct build *build = build_find(tpl->manager, tpl->root);
    json_object *view = json_object_new_object();

    json_set_string(view, "name", tpl->record.key);
    json_set_string(view, "digest", tpl->digest);
    json_set_string(view, "version", tpl->version);
    json_set_string(view, "state", template_state(tpl));
    json_set_string(view, "failure", IN_STATE(build, FAILED) ? build->failure : tpl->failure);
    json_set_string(view, "tail", build->tail);
    json_set_int(view, "pool", tpl->pool);
    json_set_int(view, "warm", pool_warm(tpl));
    json_set_int(view, "sandboxes", tpl->sandboxes.length);
    json_set_int(view, "undeclared", tpl->undeclared);
    return view;
}

void method_template_list(struct manager *manager, struct call *call)
{
    static const struct param params[] = { { 0 } };
    g_autoptr(GPtrArray) templates = NULL;
    json_object *result, *list;

    if (!params_check(call, call->params, params))
        return;
    templates = records_sorted(manager, &node_template_type);
    list = json_object_new_array();
    EACH(const struct node_template, tpl, templates)
        json_object_array_add(list, template_view(tpl));
    result = json_object_new_object();
    json_set(result, "templates", list);
    call_reply(call, result);
}

static bool put_image_check(struct call *call)
{
    const char *image = json_get_string(call->params, "image");

    if (!image && !json_get(call->params, "image_digest"))
        return call_deny(call, STATUS_INVALID_ARGUMENT, "give image or image_digest");
    return !image || str_equal(image, IMAGE_HOST) || g_path_is_absolute(image) ||
           call_deny(call, STATUS_INVALID_ARGUMENT,
                     "image must be `host` or an absolute path on the node");
}

static struct put *put_read(struct call *call)
{
    static const struct param params[] = {
        { "name", json_type_string, true },
        { "image", json_type_string, .most = PATH_MAX },
        { "image_digest", json_type_string, .most = 256 },
        { "consume", json_type_boolean },
        { "runtime", json_type_string },
        { "setup", json_type_string, .most = SETUP_BYTES_MAX },
        { "setup_network", json_type_null, .most = SETTINGS_BYTES_MAX },
        { "pool", json_type_int, .most = POOL_MAX },
        { "defaults", json_type_object, .most = SETTINGS_BYTES_MAX },
        { "digest", json_type_string, .most = 256 },
        { "retry", json_type_boolean },
        { "wait_ms", json_type_int, .most = DAYS(1) },
        { 0 },
    };
    json_object *network = json_get(call->params, "setup_network");
    g_autoptr(json_object) for_setup = json_object_new_object();
    AUTO(put) put = g_new0(struct put, 1);

    put->call = call;
    if (network)
        json_set(for_setup, "network", json_object_get(network));
    if (!params_check(call, call->params, params) ||
        !params_check_name(call, "name", json_get_string(call->params, "name")) ||
        !put_image_check(call) || !params_runtime(call, &put->runtime) ||
        !(put->setup_settings = params_settings(call, "setup_network", for_setup)) ||
        !(put->defaults = params_settings(call, "defaults", json_get(call->params, "defaults"))))
        return NULL;
    return g_steal_pointer(&put);
}

static const char *put_setup(const struct put *put)
{
    const char *setup = json_get_string(put->call->params, "setup");

    return setup && *setup ? setup : NULL;
}

static char *put_root_key(const struct put *put, const char *image_digest)
{
    g_autoptr(json_object) recipe = json_object_new_object();

    json_set_string(recipe, "image", image_digest);
    if (put_setup(put)) {
        json_set_string(recipe, "setup", put_setup(put));
        json_set(recipe, "settings", json_object_get(put->setup_settings));
        json_set_int(recipe, "runtime", put->runtime);
    }
    return json_fingerprint(recipe, ROOT_DIGITS);
}

static char *put_version(const struct put *put, const char *root)
{
    g_autoptr(json_object) whole = json_object_new_object();

    json_set_string(whole, "root", root);
    json_set_int(whole, "runtime", put->runtime);
    json_set(whole, "defaults", json_object_get(put->defaults));
    return json_fingerprint(whole, VERSION_DIGITS);
}

static bool put_builds(const struct put *put, const struct build *build)
{
    return !build || IN_STATE(build, DELETING) ||
           (IN_STATE(build, FAILED) && json_get_bool(put->call->params, "retry"));
}

static bool put_possible(struct manager *manager, const struct put *put, const struct build *build)
{
    struct call *call = put->call;
    const char *name = json_get_string(call->params, "name");
    const struct node_template *tpl = template_find(manager, name);
    struct error err = { 0 };
    struct sandbox_settings *defaults = settings_read(put->defaults, &err);
    bool runnable = defaults && settings_runnable(manager, put->runtime, defaults, &err);
    json_object *metadata;

    g_clear_pointer(&defaults, spec_object_free);
    if (!runnable)
        return call_deny(call, STATUS_FAILED_PRECONDITION, "template %s: %s", name, err.text);
    if (tpl && tpl->deleting)
        return call_deny(call, STATUS_UNAVAILABLE, "template %s is being deleted", name);
    if (!tpl && ledger_list(manager->ledger, &node_template_type)->len >= TEMPLATES_MAX)
        return call_deny(call, STATUS_RESOURCE_EXHAUSTED, "this node has its limit of %d templates",
                         TEMPLATES_MAX);
    if (build && build->foreign && manager->strays)
        return call_deny(call, STATUS_FAILED_PRECONDITION,
                         "sandboxes that the journal lost may be using the root of template %s; "
                         "delete the quarantined ones",
                         name);
    if (!put_builds(put, build) || json_get(call->params, "image"))
        return true;
    metadata = json_object_new_object();
    json_set_bool(metadata, "need_image", true);
    call_refuse(call, STATUS_FAILED_PRECONDITION, metadata,
                "this node does not have the image of template %s", name);
    return false;
}

static void put_build(struct manager *manager, const struct put *put, const char *key)
{
    struct build *build = ledger_get(manager->ledger, &build_type, key, NULL);

    build->manager = manager;
    manager_change(manager, &build->record);
    str_set(&build->source, json_get_string(put->call->params, "image"));
    build->consume = json_get_bool(put->call->params, "consume");
    str_set(&build->setup, put_setup(put));
    json_replace(&build->setup_settings, json_object_get(put->setup_settings));
    build->runtime = put->runtime;
    build->foreign = false;
    str_set(&build->failure, NULL);
    str_set(&build->tail, NULL);
    ledger_move(manager->ledger, &build->record, BUILDING, NULL);
}

static bool wait_for_template(struct wait *wait, const struct error *failure)
{
    const json_object *params = wait->call->params;
    const struct node_template *tpl = template_find(wait->manager, json_get_string(params, "name"));

    if (failure)
        return wait_unwritten(wait, failure);
    if (tpl && str_equal(template_state(tpl), BUILDING) &&
        loop_now_ms(wait->manager->loop) < wait->until_ms)
        return false;
    if (json_get_bool(params, "consume"))
        build_consume(wait->manager, json_get_string(params, "image"));
    if (tpl)
        call_reply(wait->call, template_view(tpl));
    else
        call_deny(wait->call, STATUS_ABORTED, "the template was deleted while it was built");
    return true;
}

static void put_admit(struct manager *manager, const struct put *put, const char *image_digest)
{
    const json_object *params = put->call->params;
    g_autofree char *root = put_root_key(put, image_digest);
    g_autofree char *version = put_version(put, root);
    const struct build *build = build_find(manager, root);
    int64_t wait_ms = json_get_int(params, "wait_ms");
    struct node_template *tpl;

    if (!put_possible(manager, put, build))
        return;
    wait_propose(manager);
    if (put_builds(put, build))
        put_build(manager, put, root);
    tpl = ledger_get(manager->ledger, &node_template_type, json_get_string(params, "name"), NULL);
    tpl->manager = manager;
    manager_change(manager, &tpl->record);
    if (!str_equal(tpl->version, version) || json_get_bool(params, "retry"))
        pool_report(tpl, NULL);
    str_set(&tpl->root, root);
    str_set(&tpl->version, version);
    str_set(&tpl->digest, json_get_string(params, "digest"));
    tpl->runtime = put->runtime;
    tpl->pool = json_get_int(params, "pool");
    json_replace(&tpl->defaults, json_object_get(put->defaults));
    manager->templates_changed = true;
    wait_begin(manager,
               &(struct wait){ put->call, wait_for_template,
                               .until_ms = wait_ms ? loop_now_ms(manager->loop) + wait_ms : 0 });
}

static void put_digested(struct manager *manager, struct future *future, void *arg)
{
    AUTO(put) put = arg;
    const struct error *err = future_error(future);

    if (manager->draining)
        call_refuse_draining(put->call);
    else if (err)
        call_deny(put->call, STATUS_INVALID_ARGUMENT, "image: %s", err->text);
    else
        put_admit(manager, put, future_value(future));
}

void method_template_put(struct manager *manager, struct call *call)
{
    const char *image_digest = json_get_string(call->params, "image_digest");
    AUTO(put) put = put_read(call);

    if (put && image_digest)
        put_admit(manager, put, image_digest);
    else if (put)
        manager_then(manager,
                     manager->seams->digest(manager->arg, json_get_string(call->params, "image")),
                     put_digested, g_steal_pointer(&put));
}

/* The first whose cleanup has been given up, unless any is still under way. */
static const struct sandbox *template_stuck(const struct node_template *tpl)
{
    const GQueue *queues[] = { &tpl->sandboxes, &tpl->clones };
    const struct sandbox *stuck = NULL;

    for (size_t i = 0; i < G_N_ELEMENTS(queues); i++) {
        EACH_QUEUED(const struct sandbox, sandbox, queues[i]) {
            if (!IN_STATE(sandbox, QUARANTINED))
                return NULL;
            stuck = stuck ? stuck : sandbox;
        }
    }
    return stuck;
}

static bool wait_for_removal(struct wait *wait, const struct error *failure)
{
    const char *name = json_get_string(wait->call->params, "name");
    const struct node_template *tpl = template_find(wait->manager, name);
    const struct build *build = build_find(wait->manager, json_object_get_string(wait->data));
    const struct sandbox *stuck = tpl ? template_stuck(tpl) : NULL;

    if (failure)
        return wait_unwritten(wait, failure);
    if (tpl && tpl->deleting && !stuck)
        return false;
    if (tpl && tpl->deleting)
        call_deny(wait->call, STATUS_INTERNAL,
                  "template %s stays, since sandbox %s is quarantined: %s", name, stuck->id,
                  stuck->failure);
    else if (build && IN_STATE(build, DELETING) && build->task)
        return false;
    else
        call_reply(wait->call, NULL);
    return true;
}

static void template_condemn(struct node_template *tpl)
{
    const struct cleanup cleanup = { .deletes = true, .reason = "template" };

    manager_change(tpl->manager, &tpl->record);
    tpl->deleting = true;
    tpl->manager->templates_changed = true;
    EACH_QUEUED(struct sandbox, sandbox, &tpl->sandboxes)
        cleanup_admit(sandbox, &cleanup);
    EACH_QUEUED(struct sandbox, clone, &tpl->clones)
        cleanup_admit(clone, &cleanup);
}

void method_template_delete(struct manager *manager, struct call *call)
{
    static const struct param params[] = {
        { "name", json_type_string, true },
        { "force", json_type_boolean },
        { 0 },
    };
    struct node_template *tpl = template_find(manager, json_get_string(call->params, "name"));

    if (!params_check(call, call->params, params))
        return;
    if (tpl && tpl->sandboxes.length && !json_get_bool(call->params, "force")) {
        call_deny(call, STATUS_FAILED_PRECONDITION,
                  "template %s still has sandboxes (%u); delete them, or give force",
                  tpl->record.key, tpl->sandboxes.length);
        return;
    }
    wait_propose(manager);
    if (tpl)
        template_condemn(tpl);
    wait_begin(manager, &(struct wait){ call, wait_for_removal,
                                        .data = tpl ? json_object_new_string(tpl->root) : NULL });
}
