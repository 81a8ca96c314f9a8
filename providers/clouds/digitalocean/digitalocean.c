/*
 * digitalocean.c - DigitalOcean's Droplets.
 *
 * 1. Droplets with GPUs and those without are in two lists, and both are read.
 * 2. A tag is a resource that outlives its Droplet. Those with a stamp in them are cleaned up; any
 *    other may be the user's too, and is only taken off.
 * 3. Nearly every refusal is a 422 with one code, so the texts decide.
 */
#include "providers/clouds/digitalocean/firewall.h"

#define DOCTL_FILE "$XDG_CONFIG_HOME/doctl/config.yaml"
#define DEVICE_PREFIX "/dev/disk/by-id/scsi-0DO_Volume_"
#define NOTE_VPC_REGION "vpc region"

static const struct error_rule errors[] = {
    { .message = "*not available in this region*", .kind = ERR_CAPACITY },
    { .message = "*will exceed your*limit*", .kind = ERR_QUOTA },
    { .message = "*pending event*", .kind = ERR_BUSY },
    { .message = "*invalid key identifiers*", .kind = ERR_TRANSIENT },
    { .message = "*already in use on your account*", .kind = ERR_EXISTS },
    { 0 },
};

static const struct state_name states[] = {
    { "active", INSTANCE_RUNNING },
    { "off", INSTANCE_STOPPED },
    { "archive", INSTANCE_FAILED },
    { 0 },
};

static void instance_read(struct instance *instance, json_object *item)
{
    json_object *size = json_get(item, "size");

    offer_set_gpus(&instance->offer, json_path_text(size, "gpu_info.model"),
                   json_path_int(size, "gpu_info.count"), 0);
    instance->offer.price_microusd = json_path_price(size, "price_hourly", DOLLARS);
    EACH_JSON(network, json_path(item, "networks.v4")) {
        char **address = str_equal(json_path_text(network, "type"), "public")
                             ? &instance->access.public_address
                             : &instance->access.private_address;

        if (!*address)
            *address = g_strdup(json_path_text(network, "ip_address"));
    }
    if (instance->state == INSTANCE_RUNNING && !instance->access.public_address)
        instance->state = INSTANCE_BOOTING;
}

static const struct rest_paging paging = {
    PAGING_NUMBER,          "page",       .next = "links.pages.next", .total = "meta.total",
    .size = "per_page=200", .exact = true
};

static const struct rest_side sides[] = {
    { SIDE_KEY, "/account/keys", "ssh_keys", &paging, .id = "id", .name = "name",
      .public_key = "public_key", .delete_path = "/account/keys/{}", .of_project = true },
    { SIDE_FIREWALL, "/firewalls", "firewalls", &paging, .id = "id", .name = "name",
      .delete_path = "/firewalls/{}", .read = digitalocean_firewall_read },
    { SIDE_TAG, "/tags", "tags", &paging, .id = "name", .name = "name", .delete_path = "/tags/{}",
      .is_word = true },
    { 0 },
};

static const struct key_source variables[] = {
    { .variable = "DIGITALOCEAN_TOKEN" },
    { .variable = "DIGITALOCEAN_ACCESS_TOKEN" },
    { 0 },
};

static const struct key_source doctl_context[] = {
    { .variable = "DIGITALOCEAN_CONTEXT" },
    { .file = DOCTL_FILE, .key = "context" },
    { 0 },
};

static const struct key_source keys[] = {
    { .variable = "DIGITALOCEAN_TOKEN" },
    { .variable = "DIGITALOCEAN_ACCESS_TOKEN" },
    { .file = DOCTL_FILE, .key = "access-token" },
    { 0 },
};

static const struct rest_api api = {
    .url = "https://api.digitalocean.com/v2",
    .keys = keys,
    .error_code = { "id" },
    .error_message = { "message", "error" },
    /* The first spelling of a tag fixes its case for the whole account. */
    .label_key = "^[a-z0-9_-]{1,127}$",
    .label_value = "^[a-z0-9_:-]{0,127}$",
    .instances = { "/droplets", "droplets", &paging, .one_path = "/droplets/{}",
                   .one_item = "droplet", .id = "id", .name = "name", .tags = "tags",
                   .status = "status", .created = "created_at", .region = "region.slug",
                   .type = "size_slug", .states = states, .user = "root", .read = instance_read },
    .sides = sides,
    .volumes = { "/volumes", "volumes", &paging, .id = "id", .name = "name",
                 .region = "region.slug" },
};

/* The file's access-token is the default context's, which may be another account. */
static bool login(struct cloud_call *call, struct error *err)
{
    g_autofree char *token = key_find(variables, &(struct error){ 0 });
    g_autofree char *context = key_find(doctl_context, &(struct error){ 0 });

    if (!token && context && !str_equal(context, "default"))
        return error_set(err, ERR_CREDENTIALS,
                         "doctl's context is not the default one; set DIGITALOCEAN_TOKEN to what "
                         "`doctl auth token` prints");
    return rest_login[0](call, err);
}

static bool vpc_missing(struct cloud_call *call, void *unused, struct error *err)
{
    return error_set(err, ERR_INVALID, "the account has no VPC %s", call->in.candidate->subnet);
}

static bool vpc_ask(struct cloud_call *call, struct error *err)
{
    if (call->in.candidate->subnet)
        REST(call, .path = "/vpcs/{}", .parts = { call->in.candidate->subnet },
             .needs = "vpc.region", .read = rest_note, .arg = (char *)NOTE_VPC_REGION,
             .tolerate = TOLERATE(ERR_GONE), .recover = vpc_missing);
    return true;
}

static bool size_read(struct cloud_call *call, json_object *size, void *unused, struct error *err)
{
    const char *vpc_region = json_get_string(call->notes, NOTE_VPC_REGION);
    json_object *regions = json_get(size, "regions");
    struct offer offer = {
        .instance_type = (char *)json_path_text(size, "slug"),
        .gpu = (char *)json_path_text(size, "gpu_info.model"),
        .gpu_count = json_path_int(size, "gpu_info.count"),
        .price_microusd = json_path_price(size, "price_hourly", DOLLARS),
        .stock =
            json_path_int(size, "available") && json_length(regions) ? STOCK_UNKNOWN : STOCK_NO,
    };

    if (!offer.instance_type)
        return true;
    if (!json_length(regions))
        offer_add(call, &offer);
    EACH_JSON(region, regions) {
        offer.region = (char *)json_path_text(region, "");
        if (offer.region && (!vpc_region || str_equal(vpc_region, offer.region)) &&
            !rest_volume_missing(call, offer.region))
            offer_add(call, &offer);
    }
    return true;
}

static bool offers_ask(struct cloud_call *call, struct error *err)
{
    REST(call, .path = "/sizes", .items = "sizes", .paging = &paging, .read = size_read);
    return true;
}

static bool gpu_droplets_list(struct cloud_call *call, struct error *err)
{
    REST(call, .path = "/droplets?type=gpus", .items = "droplets", .paging = &paging,
         .read = rest_instance_read);
    return true;
}

static bool key_need(struct cloud_call *call, struct error *err)
{
    rest_key_need(call, "public_key");
    return true;
}

static json_object *id_or_slug(const char *text)
{
    gint64 id;

    return text && g_ascii_string_to_signed(text, 10, 1, G_MAXINT64, &id, NULL) ? NUMBER(id)
                                                                                : TEXT(text);
}

/* The images that are named for the H100 serve every NVIDIA GPU. */
static const char *image_choose(const struct offer *offer)
{
    if (offer->image)
        return offer->image;
    if (!offer->gpu)
        return "ubuntu-24-04-x64";
    if (g_str_has_prefix(offer->instance_type, "gpu-mi"))
        return "gpu-amd-base";
    return offer->gpu_count > 1 ? "gpu-h100x8-base" : "gpu-h100x1-base";
}

/* A device is named for its volume, which the spec may give by id. */
static char *volume_device(const struct cloud_call *call, const char *key, size_t index)
{
    const char *name = json_path_text(rest_volume_find(call, key, call->in.offer->region), "name");

    return g_strconcat(DEVICE_PREFIX, name ? name : key, NULL);
}

/* No list of GPU Droplets can be filtered by the project's tag, and no run could delete it. */
static json_object *tags_trim(json_object *tags)
{
    json_object_object_del(tags, STAMP_TAG_PROJECT);
    return tags;
}

static bool create(struct cloud_call *call, struct error *err)
{
    const struct offer *offer = call->in.offer;
    g_autofree char *name = stamp_node(call->in.identity);
    g_autofree char *mounts = boot_mounts(call, volume_device, "auto", "defaults");
    g_autofree char *script = boot_script(call, mounts);
    g_autofree char *fence =
        digitalocean_firewall_tag(call, rest_prepared(call, SIDE_FIREWALL, "name"));
    json_object *tags = tags_as_words(tags_trim(stamp_tags(call->in.identity)));

    json_object_array_add(tags, TEXT(fence));
    REST(call, .path = "/droplets", .creates = true,
         .body = OBJECT({ "name", TEXT(name) }, { "region", TEXT(offer->region) },
                        { "size", TEXT(offer->instance_type) },
                        { "image", id_or_slug(image_choose(offer)) },
                        { "ssh_keys", LIST(id_or_slug(rest_prepared(call, SIDE_KEY, "id"))) },
                        { "tags", tags }, { "user_data", TEXT(script) },
                        { "vpc_uuid", TEXT(offer->subnet) }, { "volumes", rest_volume_ids(call) }),
         .needs = "droplet.id", .read = rest_created);
    return true;
}

/* The words that a target must gain, or those that it must lose. The caller puts them. */
static json_object *words_changing(const struct cloud_call *call, const struct instance *target,
                                   bool gained)
{
    g_autoptr(json_object) wanted = tags_trim(stamp_retag(call, target));

    return tags_as_words(gained ? tags_beyond(wanted, target->tags)
                                : tags_beyond(target->tags, wanted));
}

static void words_move(struct cloud_call *call, bool gained)
{
    EACH(const struct instance, target, call->in.targets) {
        g_autoptr(json_object) words = words_changing(call, target, gained);

        EACH_JSON(word, words)
            REST(call, .method = gained ? "POST" : "DELETE", .path = "/tags/{}/resources",
                 .parts = { json_object_get_string(word) },
                 .body =
                     OBJECT({ "resources", LIST(OBJECT({ "resource_id", TEXT(target->id) },
                                                       { "resource_type", TEXT("droplet") })) }),
                 .tolerate = gained ? 0 : TOLERATE(ERR_GONE));
    }
}

/* The old go first, so that a key never has two values. */
static bool tags_make_way(struct cloud_call *call, struct error *err)
{
    words_move(call, false);
    EACH(const struct instance, target, call->in.targets) {
        g_autoptr(json_object) words = words_changing(call, target, true);

        EACH_JSON(word, words)
            REST(call, .path = "/tags", .body = OBJECT({ "name", json_object_get(word) }));
    }
    return true;
}

static bool tags_put(struct cloud_call *call, struct error *err)
{
    words_move(call, true);
    return true;
}

static bool power_on(struct cloud_call *call, struct error *err)
{
    return rest_for_targets(call,
                            (struct rest_request){ .path = "/droplets/{}/actions",
                                                   .body = OBJECT({ "type", TEXT("power_on") }) });
}

static bool destroy(struct cloud_call *call, struct error *err)
{
    return rest_for_targets(call,
                            (struct rest_request){ .method = "DELETE", .path = "/droplets/{}" });
}

static const struct schema schema = {
    .name = "digitalocean",
    .doc = "DigitalOcean, with the token in DIGITALOCEAN_TOKEN.",
    .size = sizeof(struct provider_spec),
    .fields = rest_fields,
};

const struct cloud_ops digitalocean_ops = {
    REST_OPS(api),
    .schema = &schema,
    .features = REST_FEATURES | CLOUD_HAS_REGIONS | CLOUD_HAS_IMAGES | CLOUD_HAS_LABELS |
                CLOUD_HAS_FIREWALL | CLOUD_RULES_BY_ADDRESS | CLOUD_HAS_PRIVATE_NETWORK |
                CLOUD_HAS_SUBNETS | CLOUD_HAS_USER_DATA | CLOUD_HAS_VOLUMES | CLOUD_BILLS_STOPPED,
    .listing_lag_ms = SECONDS(15),
    .create_lag_ms = MINUTES(2),
    .request_gap_ms = 750,
    .request_burst = 100,
    /* Of 64 KiB, since it is encoded and follows the mounts when there are volumes. */
    .user_data_max = 45000,
    .stages[CLOUD_LOGIN] = STAGES(login),
    .stages[CLOUD_OFFERS] = STAGES(rest_volumes_ask, vpc_ask, offers_ask, offers_sort),
    .stages[CLOUD_LIST] = STAGES(gpu_droplets_list, rest_list_instances, rest_list_finish),
    .stages[CLOUD_PREPARE] = STAGES(rest_sides_list, key_need, digitalocean_firewall_tag_need,
                                    digitalocean_firewall_need),
    .stages[CLOUD_CREATE] = STAGES(rest_volumes_ask, create),
    .stages[CLOUD_TAG] = STAGES(tags_make_way, tags_put),
    .stages[CLOUD_START] = STAGES(power_on),
    .stages[CLOUD_DELETE] = STAGES(destroy),
    .stages[CLOUD_CLEANUP] = rest_cleanup,
    .errors = errors,
    .check = rest_check,
};
