/*
 * hyperstack.c - Hyperstack.
 *
 * 1. VMs and keys live in an environment, which fixes the region. A project has one in each.
 * 2. Each VM has its own firewall rules. Those for outbound traffic are never touched.
 * 3. A VM that is shut off is billed in full, so stopping is hibernation, which frees its address.
 */
#include "providers/clouds/rest/rest.h"

#define VMS "/core/virtual-machines"
#define USUAL_IMAGE "Ubuntu Server 24.04 LTS R570 CUDA 12.8 with Docker"
#define NOTE_PRICES "prices"
#define NOTE_REFUSAL "refusal"

/* The texts of a stock-out and of a limit are not documented. */
static const struct error_rule errors[] = {
    { .message = "*insufficient balance*", .kind = ERR_BALANCE },
    { .message = "*cannot be deleted yet*", .kind = ERR_BUSY },
    { 400, .message = "*quota*", .kind = ERR_QUOTA },
    { 400, .message = "*limit exceeded*", .kind = ERR_QUOTA },
    { 400, .message = "*stock*", .kind = ERR_CAPACITY },
    { 400, .message = "*capacity*", .kind = ERR_CAPACITY },
    { 400, .message = "*not enough*", .kind = ERR_CAPACITY },
    { 400, .message = "*not available*", .kind = ERR_CAPACITY },
    { .code = "already_exist", .kind = ERR_EXISTS },
    { .status = 409, .kind = ERR_TRANSIENT },
    { 0 },
};

static const struct state_name states[] = {
    { "ACTIVE", INSTANCE_RUNNING },       { "SHUTOFF", INSTANCE_STOPPED },
    { "HIBERNATING", INSTANCE_STOPPING }, { "HIBERNATED", INSTANCE_STOPPED },
    { "DELETING", INSTANCE_DELETING },    { "DELETED", INSTANCE_GONE },
    { "ERROR", INSTANCE_FAILED },         { 0 },
};

static bool flavor_is_spot(json_object *flavor)
{
    const char *name = json_path_text(flavor, "name");

    return name && strstr(name, "spot");
}

static void instance_read(struct instance *instance, json_object *item)
{
    json_object *flavor = json_get(item, "flavor");

    offer_set_gpus(&instance->offer, json_path_text(flavor, "gpu"),
                   json_path_int(flavor, "gpu_count"), 0);
    instance->offer.spot = flavor_is_spot(flavor);
    instance->unfinished = instance->state == INSTANCE_RUNNING && !instance->access.public_address;
}

/* NULL for one that lets nothing in. The caller frees it. */
static char *rule_read(json_object *rule)
{
    const char *protocol = json_path_text(rule, "protocol");
    const char *source = json_path_text(rule, "remote_ip_prefix");
    const char *status = json_path_text(rule, "status");

    if (!str_equal(json_path_text(rule, "direction"), "ingress") ||
        (status && g_ascii_strncasecmp(status, "delet", strlen("delet")) == 0))
        return NULL;
    if (!protocol || str_equal(protocol, "any"))
        return rule_text("all", 0, 0, source ? source : "?");
    return rule_text(protocol, (int)json_path_int(rule, "port_range_min"),
                     (int)json_path_int(rule, "port_range_max"), source ? source : "?");
}

static void rules_read(GPtrArray *rules, json_object *item)
{
    EACH_JSON(rule, json_get(item, "security_rules")) {
        char *text = rule_read(rule);

        if (text)
            g_ptr_array_add(rules, text);
    }
}

static const struct rest_paging paging = { PAGING_NUMBER,          "page",      .total = "count",
                                           .size = "pageSize=100", .full = 100, .exact = true };

static const struct rest_side sides[] = {
    { SIDE_KEY, "/core/keypairs", "keypairs", &paging, .id = "id", .name = "name",
      .region = "environment.region", .delete_path = "/core/keypair/{}", .of_project = true },
    { SIDE_NETWORK, "/core/environments", "environments", &paging, .id = "id", .name = "name",
      .region = "region", .delete_path = "/core/environments/{}", .of_project = true },
    { 0 },
};

static const struct key_source keys[] = {
    { .variable = "HYPERSTACK_API_KEY" },
    { 0 },
};

static const struct rest_api api = {
    .url = "https://infrahub-api.nexgencloud.com/v1",
    .auth = "api_key: ",
    .keys = keys,
    .error_code = { "error_reason" },
    .error_message = { "message" },
    .success = "status",
    .label_key = "^[^\\s:]+$",
    .label_value = "^\\S*$",
    .instances = { VMS, "instances", &paging, .one_path = VMS "/{}", .one_item = "instance",
                   .id = "id", .name = "name", .tags = "labels", .status = "status",
                   .created = "created_at", .region = "environment.region", .type = "flavor.name",
                   .public_address = "floating_ip", .private_address = "fixed_ip", .states = states,
                   .user = "ubuntu", .read = instance_read, .read_rules = rules_read },
    .sides = sides,
};

static bool prices_ask(struct cloud_call *call, struct error *err)
{
    REST(call, .path = "/pricebook", .items = "", .read = rest_note_each,
         .arg = (char *)NOTE_PRICES);
    return true;
}

/* The price book is by the GPU. */
static int64_t price_find(const struct cloud_call *call, const struct offer *offer)
{
    bool suffixed = offer->gpu && offer->spot && !g_str_has_suffix(offer->gpu, "-spot");
    g_autofree char *name = g_strconcat(offer->gpu, suffixed ? "-spot" : "", NULL);

    EACH_JSON(price, name ? json_get(call->notes, NOTE_PRICES) : NULL)
        if (str_equal(json_path_text(price, "name"), name))
            return json_path_price(price, "value", DOLLARS * CLAMP(offer->gpu_count, 0, 1024));
    return PRICE_UNKNOWN;
}

static bool flavor_read(struct cloud_call *call, json_object *flavor, void *unused,
                        struct error *err)
{
    struct offer offer = {
        .instance_type = (char *)json_path_text(flavor, "name"),
        .region = (char *)json_path_text(flavor, "region_name"),
        .gpu = (char *)json_path_text(flavor, "gpu"),
        .gpu_count = json_path_int(flavor, "gpu_count"),
        .spot = flavor_is_spot(flavor),
    };

    offer.price_microusd = price_find(call, &offer);
    if (json_get(flavor, "stock_available"))
        offer.stock = json_path_int(flavor, "stock_available") ? STOCK_YES : STOCK_NO;
    if (offer.instance_type && offer.region)
        offer_add(call, &offer);
    return true;
}

static bool offers_ask(struct cloud_call *call, struct error *err)
{
    REST(call, .path = "/core/flavors", .items = "data", .within = "flavors", .read = flavor_read);
    return true;
}

static json_object *rule_build(const struct rule *rule)
{
    bool all = str_equal(rule->protocol, "all");

    return OBJECT({ "direction", TEXT("ingress") },
                  { "ethertype", TEXT(strchr(rule->source, ':') ? "IPv6" : "IPv4") },
                  { "protocol", TEXT(all ? "any" : rule->protocol) },
                  { "remote_ip_prefix", TEXT(rule->source) },
                  { "port_range_min", all ? NULL : NUMBER(rule->first) },
                  { "port_range_max", all ? NULL : NUMBER(rule->last) });
}

static void rules_correct(struct cloud_call *call, const struct instance *instance)
{
    g_autoptr(GHashTable) missing = g_hash_table_new(g_str_hash, g_str_equal);
    struct rule rule;

    EACH(char, text, call->in.rules)
        g_hash_table_add(missing, text);
    EACH_JSON(listed, json_get(instance->listed, "security_rules")) {
        g_autofree char *text = rule_read(listed);

        if (text && !g_hash_table_remove(missing, text))
            REST(call, .method = "DELETE", .path = VMS "/{}/sg-rules/{}",
                 .parts = { instance->id, json_path_text(listed, "id") },
                 .tolerate = TOLERATE(ERR_GONE));
    }
    EACH(const char, text, call->in.rules)
        if (g_hash_table_contains(missing, text) && rule_parse(text, &rule))
            REST(call, .path = VMS "/{}/sg-rules", .parts = { instance->id },
                 .body = rule_build(&rule), .tolerate = TOLERATE(ERR_EXISTS) | TOLERATE(ERR_GONE));
}

static bool prepare_look(struct cloud_call *call, struct error *err)
{
    return call->in.firewall_only ? rest_list_instances(call, err) : rest_sides_list(call, err);
}

static bool firewalls_correct(struct cloud_call *call, struct error *err)
{
    EACH(const struct instance, instance, call->out.instances)
        if (instance->state < INSTANCE_DELETING &&
            str_equal(instance->identity.owner, call->in.identity->owner) &&
            str_equal(instance->identity.cluster, call->in.identity->cluster) &&
            str_equal(instance->offer.region, call->in.offer->region))
            rules_correct(call, instance);
    return true;
}

static bool environment_need(struct cloud_call *call, struct error *err)
{
    g_autofree char *name = rest_side_name(call, SIDE_NETWORK, NULL);
    g_autofree char *region = g_ascii_strup(call->in.offer->region, -1);

    if (!call->in.firewall_only)
        rest_side_need(call, SIDE_NETWORK, NULL,
                       OBJECT({ "name", TEXT(name) }, { "region", TEXT(region) }));
    return true;
}

static bool key_need(struct cloud_call *call, struct error *err)
{
    const char *environment = rest_prepared(call, SIDE_NETWORK, "name");
    g_autofree char *content = g_strjoin("\n", call->in.public_key, environment, NULL);
    g_autofree char *name = rest_side_name(call, SIDE_KEY, content);

    if (call->in.firewall_only)
        return true;
    rest_side_need(call, SIDE_KEY, content,
                   OBJECT({ "name", TEXT(name) }, { "environment_name", TEXT(environment) },
                          { "public_key", TEXT(call->in.public_key) }));
    json_set(call->out.prepared, "rules", json_from_strings(call->in.rules));
    return true;
}

static bool create(struct cloud_call *call, struct error *err)
{
    const struct offer *offer = call->in.offer;
    g_autofree char *name = stamp_node(call->in.identity);
    g_autofree char *script = boot_script(call, NULL);
    json_object *rules = json_object_new_array();
    struct rule rule;

    EACH_JSON(text, json_get(call->in.prepared, "rules"))
        if (rule_parse(json_object_get_string(text), &rule))
            json_object_array_add(rules, rule_build(&rule));
    REST(call, .path = VMS, .creates = true,
         .body = OBJECT({ "name", TEXT(name) }, { "count", NUMBER(1) },
                        { "environment_name", TEXT(rest_prepared(call, SIDE_NETWORK, "name")) },
                        { "key_name", TEXT(rest_prepared(call, SIDE_KEY, "name")) },
                        { "flavor_name", TEXT(offer->instance_type) },
                        { "image_name", TEXT(offer->image ? offer->image : USUAL_IMAGE) },
                        { "assign_floating_ip", BOOLEAN(true) },
                        { "enable_port_randomization", BOOLEAN(false) },
                        { "labels", tags_as_words(stamp_tags(call->in.identity)) },
                        { "security_rules", rules }, { "user_data", TEXT(script) }),
         .needs = "instances.0.id", .read = rest_created);
    return true;
}

/* It is refused if an address has come meanwhile. */
static bool address_attach(struct cloud_call *call, struct error *err)
{
    EACH(const struct instance, target, call->in.targets)
        if (!str_equal(json_path_text(target->listed, "floating_ip_status"), "ATTACHING"))
            REST(call, .method = "POST", .path = VMS "/{}/attach-floatingip",
                 .parts = { target->id }, .tolerate = TOLERATE(ERR_INVALID));
    return true;
}

static bool tag(struct cloud_call *call, struct error *err)
{
    EACH(const struct instance, target, call->in.targets)
        REST(call, .method = "PUT", .path = VMS "/{}/label", .parts = { target->id },
             .body = OBJECT({ "labels", tags_as_words(stamp_retag(call, target)) }));
    return true;
}

static bool status_check(struct cloud_call *call, json_object *status, void *arg, struct error *err)
{
    const struct instance *target = arg;

    return !json_object_equal(status, json_get(target->listed, "status")) ||
           error_set(err, ERR_INVALID, "%s", json_get_string(call->notes, NOTE_REFUSAL));
}

/* The repeat of a request that worked is refused, so a change of status counts as success. */
static bool action_refused(struct cloud_call *call, void *arg, struct error *err)
{
    const struct instance *target = arg;

    json_set_string(call->notes, NOTE_REFUSAL, err->text);
    REST(call, .path = VMS "/{}", .parts = { target->id }, .needs = "instance.status",
         .read = status_check, .arg = arg);
    return true;
}

static void action_send(struct cloud_call *call, struct instance *target, const char *action)
{
    REST(call, .path = VMS "/{}/{}", .parts = { target->id, action }, .needs = "status",
         .tolerate = target->listed ? TOLERATE(ERR_INVALID) : 0, .recover = action_refused,
         .arg = target);
}

static bool start(struct cloud_call *call, struct error *err)
{
    EACH(struct instance, target, call->in.targets) {
        bool off = str_equal(json_path_text(target->listed, "status"), "SHUTOFF");

        action_send(call, target, off ? "start" : "hibernate-restore");
    }
    return true;
}

static bool hibernate(struct cloud_call *call, struct error *err)
{
    EACH(struct instance, target, call->in.targets)
        action_send(call, target, "hibernate");
    return true;
}

static bool destroy(struct cloud_call *call, struct error *err)
{
    static const struct error_rule conflict[] = { { .status = 409, .kind = ERR_BUSY }, { 0 } };

    return rest_for_targets(
        call, (struct rest_request){ .method = "DELETE", .path = VMS "/{}", .errors = conflict });
}

static const struct schema schema = {
    .name = "hyperstack",
    .doc = "Hyperstack, with the key in HYPERSTACK_API_KEY.",
    .size = sizeof(struct provider_spec),
    .fields = rest_fields,
};

const struct cloud_ops hyperstack_ops = {
    REST_OPS(api),
    .schema = &schema,
    .features = REST_FEATURES | CLOUD_HAS_REGIONS | CLOUD_HAS_IMAGES | CLOUD_HAS_LABELS |
                CLOUD_HAS_SPOT | CLOUD_HAS_FIREWALL | CLOUD_RULES_BY_ADDRESS |
                CLOUD_HAS_PRIVATE_NETWORK | CLOUD_HAS_USER_DATA,
    .listing_lag_ms = SECONDS(15),
    .create_lag_ms = MINUTES(3),
    .request_gap_ms = 150,
    .request_burst = 20,
    .stages[CLOUD_LOGIN] = rest_login,
    .stages[CLOUD_OFFERS] = STAGES(prices_ask, offers_ask, offers_sort),
    .stages[CLOUD_LIST] = rest_list,
    .stages[CLOUD_PREPARE] = STAGES(prepare_look, firewalls_correct, environment_need, key_need),
    .stages[CLOUD_CREATE] = STAGES(create),
    .stages[CLOUD_FINISH] = STAGES(address_attach),
    .stages[CLOUD_TAG] = STAGES(tag),
    .stages[CLOUD_START] = STAGES(start),
    .stages[CLOUD_STOP] = STAGES(hibernate),
    .stages[CLOUD_DELETE] = STAGES(destroy),
    .stages[CLOUD_CLEANUP] = rest_cleanup,
    .errors = errors,
    .check = rest_check,
};
