/*
 * nebius.c - Nebius AI Cloud, through its REST gateway: its instances, its settings and its table.
 *
 * 1. A boot disk is a managed one, and an address a dynamic one, so both go with their instance.
 * 2. A preempted instance is stopped. A new one is too for a moment, while it is being reconciled.
 */
#include "providers/clouds/nebius/nebius.h"

#define INSTANCES "/compute/v1/instances"
#define USER "ubuntu"
#define DISK_USUAL_GIB 100
#define LABEL_FABRIC "gpuprov-zone" /* an instance names only its GPU cluster */

/* A code is the name of an error's detail, or else its gRPC number. */
static const struct error_rule errors[] = {
    { .code = "notEnoughResources", .kind = ERR_CAPACITY },
    { .message = "*not enough resources*", .kind = ERR_CAPACITY },
    { .code = "quotaFailure", .kind = ERR_QUOTA },
    { .code = "8", .message = "*quota*", .kind = ERR_QUOTA },
    { .code = "3", .kind = ERR_INVALID },
    { .code = "5", .kind = ERR_GONE },
    { .code = "6", .kind = ERR_EXISTS },
    { .code = "7", .kind = ERR_CREDENTIALS },
    { .code = "9", .kind = ERR_TRANSIENT },
    { .code = "10", .kind = ERR_TRANSIENT },
    { .code = "13", .kind = ERR_TRANSIENT },
    { .code = "14", .kind = ERR_TRANSIENT },
    { 0 },
};

static const struct error_rule create_errors[] = { { .code = "6", .kind = ERR_OUTCOME_UNKNOWN },
                                                   { 0 } };
static const struct error_rule delete_errors[] = { { .code = "10", .kind = ERR_BUSY }, { 0 } };

/* These share their number with throttling. */
static const char *code_of(json_object *reply)
{
    EACH_JSON(detail, json_get(reply, "details")) {
        if (json_get(detail, "notEnoughResources"))
            return "notEnoughResources";
        if (json_get(detail, "quotaFailure"))
            return "quotaFailure";
    }
    return NULL;
}

static const struct state_name states[] = {
    { "RUNNING", INSTANCE_RUNNING },
    { "UPDATING", INSTANCE_RUNNING },
    { "STOPPING", INSTANCE_STOPPING },
    { "STOPPED", INSTANCE_STOPPED },
    { "DELETING", INSTANCE_DELETING },
    { "ERROR", INSTANCE_FAILED },
    { 0 },
};

static void instance_read(struct instance *instance, json_object *item)
{
    struct offer *offer = &instance->offer;
    json_object *spec = json_get(item, "spec");
    const char *platform = json_path_text(spec, "resources.platform");
    const char *preset = json_path_text(spec, "resources.preset");

    if (instance->state == INSTANCE_STOPPED &&
        json_get_bool(json_get(item, "status"), "reconciling"))
        instance->state = INSTANCE_BOOTING;
    offer->instance_type = g_strjoin("/", platform, preset, NULL);
    offer->zone = g_strdup(json_get_string(instance->tags, LABEL_FABRIC));
    offer->spot = json_get(spec, "preemptible") != NULL;
    offer->reservation = g_strdup(json_path_text(spec, "reservationPolicy.reservationIds.0"));
    offer->subnet = g_strdup(json_path_text(spec, "networkInterfaces.0.subnetId"));
    offer->instance_profile = g_strdup(json_path_text(spec, "serviceAccountId"));
    if (preset && strstr(preset, "gpu-"))
        offer_set_gpus(offer, nebius_gpu(platform), g_ascii_strtoll(preset, NULL, 10), 0);
}

static bool operation_is_pending(json_object *operation)
{
    return !json_get(operation, "status");
}

static json_object *operation_failure(json_object *operation)
{
    return json_path_int(operation, "status.code") ? json_get(operation, "status") : NULL;
}

static const struct rest_operations operations = {
    .id = "id",
    .scope = "^.*/(compute|vpc)/v1/[a-z-]+",
    .key_header = "X-Idempotency-Key",
    .pending = operation_is_pending,
    .failure = operation_failure,
};

const struct rest_paging nebius_paging = { PAGING_TOKEN, "pageToken", .next = "nextPageToken",
                                           .size = "pageSize=100" };

static const struct rest_api api = {
    .url = "https://api.nebius.cloud",
    .error_code = { "code" },
    .error_message = { "message" },
    .code_of = code_of,
    .omits_empty = true,
    .operations = &operations,
    .instances = { .id = "metadata.id",
                   .name = "metadata.name",
                   .tags = "metadata.labels",
                   .status = "status.state",
                   .created = "metadata.createdAt",
                   .region = "region",
                   .public_address = "status.networkInterfaces.0.publicIpAddress.address",
                   .private_address = "status.networkInterfaces.0.ipAddress.address",
                   .states = states,
                   .user = USER,
                   .read = instance_read },
    .sides = nebius_sides,
};

const char *nebius_region(const struct cloud_call *call, json_object *item)
{
    json_object_object_foreach(nebius_projects(call), region, project)
        if (json_object_equal(project, json_path(item, "metadata.parentId")))
            return region;
    return NULL;
}

void nebius_list(struct cloud_call *call, const char *collection, const char *parent,
                 rest_reader read, const void *arg)
{
    g_autofree char *path = g_strconcat(collection, "?parentId={}", NULL);

    REST(call, .path = path, .parts = { parent }, .items = "items", .paging = &nebius_paging,
         .read = read, .arg = (void *)arg);
}

void nebius_list_all(struct cloud_call *call, const char *collection, rest_reader read,
                     const void *arg)
{
    json_object_object_foreach(nebius_projects(call), region, project)
        if (region)
            nebius_list(call, collection, json_object_get_string(project), read, arg);
}

json_object *nebius_find(const struct cloud_call *call, const char *key, const char *name,
                         const char *region)
{
    EACH_JSON(item, json_get(call->notes, key))
        if ((str_equal(json_path_text(item, "metadata.name"), name) ||
             str_equal(json_path_text(item, "metadata.id"), name)) &&
            (!region || str_equal(nebius_region(call, item), region)))
            return item;
    return NULL;
}

static bool item_read(struct cloud_call *call, json_object *item, void *unused, struct error *err)
{
    if (json_get(item, "metadata"))
        json_set_string(item, "region", nebius_region(call, item));
    return rest_instance_read(call, item, NULL, err);
}

static bool list_projects(struct cloud_call *call, struct error *err)
{
    call->out.account = g_strdup(rest_session(call)->account);
    nebius_list_all(call, INSTANCES, item_read, NULL);
    return true;
}

/* One that is missing may be in a project that the settings no longer name. */
static bool list_missing(struct cloud_call *call, struct error *err)
{
    static const struct error_rule unread[] = {
        { .code = "5", .kind = ERR_GONE },
        { .status = 404, .kind = ERR_TRANSIENT },
        { 0 },
    };

    EACH(const char, id, call->in.ids)
        if (!rest_has_listed(call, id))
            REST(call, .path = INSTANCES "/{}", .parts = { id }, .needs = "", .read = item_read,
                 .errors = unread, .tolerate = TOLERATE(ERR_GONE));
    return true;
}

static json_object *disk_build(const struct cloud_call *call, const char *name)
{
    const struct offer *offer = call->in.offer;
    const char *usual = offer->gpu ? "ubuntu24.04-cuda13.0" : "ubuntu24.04-driverless";
    const char *image = offer->image ? offer->image : usual;
    json_object *spec = OBJECT(
        { "type", TEXT("NETWORK_SSD") },
        { "sizeGibibytes", json_format("%" G_GINT64_FORMAT, rest_disk_gib(call, DISK_USUAL_GIB)) });

    if (g_str_has_prefix(image, "computeimage-"))
        json_set_string(spec, "sourceImageId", image);
    else
        json_set(spec, "sourceImageFamily", OBJECT({ "imageFamily", TEXT(image) }));
    return OBJECT({ "attachMode", TEXT("READ_WRITE") },
                  { "managedDisk", OBJECT({ "name", TEXT(name) }, { "spec", spec }) });
}

/* An empty object asks for an address. */
static json_object *interface_build(const struct cloud_call *call)
{
    return OBJECT({ "name", TEXT("eth0") },
                  { "subnetId", TEXT(json_path_text(call->in.prepared, "subnet")) },
                  { "ipAddress", json_object_new_object() },
                  { "publicIpAddress", call->in.private_only ? NULL : json_object_new_object() },
                  { "securityGroups",
                    LIST(OBJECT({ "id", TEXT(rest_prepared(call, SIDE_FIREWALL, "id")) })) });
}

static char *volume_tag(const struct cloud_call *call, const char *name, size_t index)
{
    return g_strdup_printf("volume%zu", index);
}

static bool volumes_add(const struct cloud_call *call, json_object *spec, struct error *err)
{
    json_object *list = json_object_new_array();

    json_set(spec, "filesystems", list);
    json_object_object_foreach(call->in.offer->volumes, name, path) {
        const char *id = json_path_text(nebius_find(call, "volumes", name, NULL), "metadata.id");
        g_autofree char *mount_tag = volume_tag(call, name, json_length(list));

        if (path && !id)
            return error_set(err, ERR_UNAVAILABLE, "%s has no file system %s",
                             call->in.offer->region, name);
        json_object_array_add(list, OBJECT({ "attachMode", TEXT("READ_WRITE") },
                                           { "mountTag", TEXT(mount_tag) },
                                           { "existingFilesystem", OBJECT({ "id", TEXT(id) }) }));
    }
    return true;
}

static bool volumes_ask(struct cloud_call *call, struct error *err)
{
    if (call->in.offer->volumes)
        nebius_list(call, "/compute/v1/filesystems", nebius_project(call, call->in.offer->region),
                    rest_note_each, "volumes");
    return true;
}

static json_object *metadata_build(const struct cloud_call *call, const char *name)
{
    json_object *labels = stamp_tags(call->in.identity);

    json_set_string(labels, LABEL_FABRIC, call->in.offer->zone);
    return OBJECT({ "parentId", TEXT(nebius_project(call, call->in.offer->region)) },
                  { "name", TEXT(name) }, { "labels", labels });
}

static bool create(struct cloud_call *call, struct error *err)
{
    const struct offer *offer = call->in.offer;
    g_autoptr(json_object) spec = nebius_resources(offer);
    g_autofree char *mounts = boot_mounts(call, volume_tag, "virtiofs", "defaults");
    g_autofree char *name = stamp_node(call->in.identity);
    g_autofree char *config = NULL;

    if (offer->volumes && !volumes_add(call, spec, err))
        return false;
    config = boot_cloud_config(call, USER, mounts);
    json_set_string(spec, "cloudInitUserData", config);
    json_set_string(spec, "serviceAccountId", offer->instance_profile);
    json_set(spec, "bootDisk", disk_build(call, name));
    json_set(spec, "networkInterfaces", LIST(interface_build(call)));
    if (offer->zone)
        json_set(spec, "gpuCluster",
                 OBJECT({ "id", TEXT(rest_prepared(call, SIDE_FABRIC, "id")) }));
    if (offer->reservation)
        json_set(spec, "reservationPolicy",
                 OBJECT({ "policy", TEXT("STRICT") },
                        { "reservationIds", LIST(TEXT(offer->reservation)) }));
    REST(call, .path = INSTANCES, .creates = true, .errors = create_errors,
         .body =
             OBJECT({ "metadata", metadata_build(call, name) }, { "spec", json_object_get(spec) }),
         .needs = "resourceId", .read = rest_created);
    return true;
}

/* An update replaces the whole instance, so all of it goes back as it came, with its version. */
static bool labels_write(struct cloud_call *call, json_object *item, void *arg, struct error *err)
{
    struct instance target = *(const struct instance *)arg;
    json_object *metadata = json_get(item, "metadata"), *spec = json_get(item, "spec");
    g_autoptr(json_object) labels = tags_read(json_get(metadata, "labels"));

    if (!json_get(metadata, "id") || !spec)
        return error_set(err, ERR_TRANSIENT, "the reply is not an instance");
    target.tags = labels;
    json_set(metadata, "labels", stamp_retag(call, &target));
    REST(call, .method = "PUT", .path = INSTANCES "/{}", .parts = { target.id },
         .body =
             OBJECT({ "metadata", json_object_get(metadata) }, { "spec", json_object_get(spec) }));
    return true;
}

static bool tag(struct cloud_call *call, struct error *err)
{
    EACH(struct instance, target, call->in.targets)
        REST(call, .path = INSTANCES "/{}", .parts = { target->id }, .needs = "",
             .read = labels_write, .arg = target);
    return true;
}

static bool targets_post(struct cloud_call *call, const char *path)
{
    EACH(const struct instance, target, call->in.targets)
        REST(call, .path = path, .body = OBJECT({ "id", TEXT(target->id) }),
             .tolerate = TOLERATE(ERR_GONE));
    return true;
}

static bool start(struct cloud_call *call, struct error *err)
{
    return targets_post(call, INSTANCES "/start");
}

static bool stop(struct cloud_call *call, struct error *err)
{
    return targets_post(call, INSTANCES "/stop");
}

static bool destroy(struct cloud_call *call, struct error *err)
{
    return rest_for_targets(
        call, (struct rest_request){ "DELETE", .path = INSTANCES "/{}", .errors = delete_errors });
}

static void check(const struct provider *provider, struct spec *spec,
                  const struct cluster_spec *cluster, const struct candidate *candidate)
{
    rest_check(provider, spec, cluster, candidate);
    rest_check_ipv4(spec, cluster, "Nebius");
    if (candidate->subnet && !g_str_has_prefix(candidate->subnet, "vpcsubnet-"))
        spec_problem(spec, candidate, "subnet",
                     "Nebius needs a subnet's id, which begins with vpcsubnet-");
    EACH(const struct port_spec, port, cluster->ports)
        if (port->last - port->first >= NEBIUS_RULE_ITEMS_MAX)
            spec_problem(spec, cluster, "ports",
                         "Nebius's firewall takes at most %d ports in a range; split %d-%d",
                         NEBIUS_RULE_ITEMS_MAX, (int)port->first, (int)port->last);
}

#define F(member) .key = #member, .offset = offsetof(struct nebius_spec, member)
static const struct field fields[] = {
    { PROVIDER_FIELD_TYPE },
    { PROVIDER_FIELD_ENDPOINT },
    { F(credentials_file), &type_path,
      .doc = "A service account's JSON file. It outranks the other credentials." },
    { F(tenant), &type_string, .doc = "The tenant's id, if the credentials see several." },
    { F(projects), &type_strings,
      .doc = "The ids of the projects to use, one for each region. The default is all of them." },
    { F(token_endpoint), &type_url, .doc = "The URL that gives tokens, in place of Nebius's." },
    { 0 },
};

static const struct schema schema = {
    .name = "nebius",
    .doc = "Nebius AI Cloud, with NEBIUS_IAM_TOKEN, a service account or the CLI's profile.",
    .size = sizeof(struct nebius_spec),
    .fields = fields,
};

const struct cloud_ops nebius_ops = {
    REST_OPS(api),
    .schema = &schema,
    .features = REST_FEATURES | CLOUD_HAS_REGIONS | CLOUD_HAS_SPOT | CLOUD_HAS_FABRIC |
                CLOUD_HAS_FIREWALL | CLOUD_RULES_BY_ADDRESS | CLOUD_HAS_RESERVATIONS |
                CLOUD_HAS_SUBNETS | CLOUD_HAS_PROFILES | CLOUD_HAS_IMAGES | CLOUD_HAS_DISKS |
                CLOUD_HAS_LABELS | CLOUD_HAS_PRIVATE_NETWORK | CLOUD_HAS_USER_DATA |
                CLOUD_HAS_VOLUMES | CLOUD_SHARES_VOLUMES,
    .listing_lag_ms = SECONDS(5),
    .create_lag_ms = MINUTES(1),
    .request_gap_ms = 100,
    .request_burst = 30,
    .user_data_max = 16000, /* of 32,768 characters, once it is encoded twice */
    .stages[CLOUD_LOGIN] = nebius_login,
    .stages[CLOUD_OFFERS] = nebius_offers,
    .stages[CLOUD_LIST] = STAGES(list_projects, list_missing, nebius_sides_list, nebius_rules_list),
    .stages[CLOUD_PREPARE] = nebius_prepare,
    .stages[CLOUD_CREATE] = STAGES(volumes_ask, create),
    .stages[CLOUD_TAG] = STAGES(tag),
    .stages[CLOUD_START] = STAGES(start),
    .stages[CLOUD_STOP] = STAGES(stop),
    .stages[CLOUD_DELETE] = STAGES(destroy),
    .stages[CLOUD_CLEANUP] = nebius_cleanup,
    .errors = errors,
    .check = check,
};
