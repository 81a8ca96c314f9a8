/*
 * primeintellect.c - Prime Intellect, which resells other providers' VMs and containers.
 *
 * 1. A pod has only its name to be known by, and a listing does not say where it is.
 * 2. An order repeats its offer, so the offer's handle is the order, less the name and the key.
 * 3. Community hosts are left out, and so are offers that charge for hours in advance.
 */
#include "providers/clouds/rest/rest.h"

#define USUAL_IMAGE "ubuntu_22_cuda_12"
#define CONNECTION_PATTERN "^\\s*(\\w[\\w.-]*)@([[:alnum:]][\\w.:-]*)(?:\\s+-p\\s*(\\d{1,5}))?\\s*$"
#define UNITS_MAX 1000000

/*
 * There are no codes. The text of a 5xx decides nothing, since the create may have been carried
 * out. One upstream provider's refusal says nothing of the others.
 */
static const struct error_rule create_errors[] = {
    { .status = 400, .message = "*capacity*", .kind = ERR_CAPACITY },
    { .status = 400, .message = "*out of stock*", .kind = ERR_CAPACITY },
    { .status = 400, .message = "*available*", .kind = ERR_CAPACITY },
    { .status = 400, .message = "*exceeded*", .kind = ERR_QUOTA },
    { .status = 400, .kind = ERR_UNAVAILABLE },
    { .status = 409, .kind = ERR_UNAVAILABLE },
    { 0 },
};

static const struct state_name states[] = {
    { "ACTIVE", INSTANCE_RUNNING },  { "STOPPED", INSTANCE_STOPPED },
    { "ERROR", INSTANCE_FAILED },    { "DELETING", INSTANCE_DELETING },
    { "TERMINATED", INSTANCE_GONE }, { 0 },
};

/* Each of these is of an offer or a pod, which name the same facts differently. The caller frees.
 */
static char *gpu_of(json_object *item, const char *model_key)
{
    const char *model = json_path_text(item, model_key);

    return model ? g_strjoin(" ", model, json_path_text(item, "socket"), NULL) : NULL;
}

static char *type_of(json_object *item, const char *provider_key, const char *gpu)
{
    const char *provider = json_path_text(item, provider_key);

    return provider && gpu
               ? g_strdup_printf("%s %dx %s", provider, (int)json_path_int(item, "gpuCount"), gpu)
               : NULL;
}

static void connection_read(struct access *access, json_object *pod)
{
    const char *one = json_path_text(pod, "sshConnection");
    const char *text = one ? one : json_path_text(pod, "sshConnection.0");
    g_autoptr(GRegex) regex = g_regex_new(CONNECTION_PATTERN, G_REGEX_RAW, 0, NULL);
    g_autoptr(GMatchInfo) match = NULL;
    g_autofree char *port = NULL;

    if (!text || !g_regex_match(regex, text, 0, &match))
        return;
    access->user = g_match_info_fetch(match, 1);
    access->public_address = g_match_info_fetch(match, 2);
    port = g_match_info_fetch(match, 3);
    if (port && *port)
        access->port = g_ascii_strtoll(port, NULL, 10);
}

static void instance_read(struct instance *instance, json_object *pod)
{
    g_autofree char *gpu = gpu_of(pod, "gpuName");

    if (gpu && !g_str_has_prefix(gpu, "CPU_NODE"))
        offer_set_gpus(&instance->offer, gpu, json_path_int(pod, "gpuCount"), 0);
    instance->offer.instance_type = type_of(pod, "providerType", gpu);
    instance->offer.spot = json_get_bool(pod, "isSpot");
    instance->offer.price_microusd = json_path_price(pod, "priceHr", DOLLARS);
    instance->stopped_price_microusd = json_path_price(pod, "stoppedPriceHr", DOLLARS);
    connection_read(&instance->access, pod);
    if (instance->state == INSTANCE_STOPPED && instance->offer.spot)
        instance->state = INSTANCE_PREEMPTED;
    if (instance->state <= INSTANCE_RUNNING &&
        str_equal(json_path_text(pod, "installationStatus"), "ERROR")) {
        instance->state = INSTANCE_FAILED;
        str_set(&instance->reason, "its image could not be installed");
    }
}

static const struct rest_paging by_offset = { PAGING_OFFSET, "offset", .total = "total_count",
                                              .exact = true };
static const struct rest_paging by_number = { PAGING_NUMBER, "page", .total = "totalCount" };

static const struct rest_side sides[] = {
    { SIDE_KEY, "/ssh_keys/", "data", &by_offset, .id = "id", .name = "name",
      .public_key = "publicKey", .delete_path = "/ssh_keys/{}", .of_project = true },
    { 0 },
};

static const struct key_source keys[] = {
    { .variable = "PRIME_API_KEY" },
    { .file = "~/.prime/config.json", .key = "api_key" },
    { 0 },
};

static const struct key_source teams[] = {
    { .variable = "PRIME_TEAM_ID" },
    { .file = "~/.prime/config.json", .key = "team_id" },
    { 0 },
};

static const struct rest_api api = {
    .url = "https://api.primeintellect.ai/api/v1",
    .keys = keys,
    .error_message = { "detail", "detail.0.msg", "errors.0.details" },
    .instances = { "/pods/", "data", &by_offset, .one_path = "/pods/{}", .one_item = "", .id = "id",
                   .name = "name", .status = "status", .created = "createdAt", .states = states,
                   .read = instance_read },
    .sides = sides,
};

/* The image to order, or NULL if the offer lacks the one that is wanted. */
static const char *image_choose(json_object *item, const char *wanted)
{
    EACH_JSON(image, json_get(item, "images"))
        if (str_equal(json_object_get_string(image), wanted ? wanted : USUAL_IMAGE))
            return json_object_get_string(image);
    return wanted ? NULL : json_path_text(item, "images.0");
}

static int64_t units_read(json_object *range, const char *key)
{
    int64_t units = json_path_int(range, key);

    return CLAMP(units, 0, UNITS_MAX);
}

/* The size to order: 0 where the default is enough, and negative if none is. */
static int64_t disk_choose(json_object *range, int64_t least_gb)
{
    int64_t told = units_read(range, "step"), step = MAX(told, 1);
    int64_t first = units_read(range, "minCount");
    int64_t size = first + (MAX(least_gb - first, 0) + step - 1) / step * step;

    if (least_gb <= units_read(range, "defaultCount"))
        return 0;
    return size <= units_read(range, "maxCount") ? size : -1;
}

/* What disk, processors or memory add to the price. A count of 0 is the default. */
static int64_t extra_price(json_object *range, int64_t count)
{
    json_object *included = json_get(range, "defaultIncludedInPrice");
    int64_t usual = units_read(range, "defaultCount");
    int64_t covered = !included || json_object_get_boolean(included) ? usual : 0;

    return (MAX(count, usual) - covered) * MAX(json_path_price(range, "pricePerUnit", DOLLARS), 0);
}

static int64_t price_read(json_object *item, int64_t disk_gb)
{
    int64_t base = json_path_price(item, "prices.onDemand", DOLLARS);

    if (base == PRICE_UNKNOWN || !str_equal(json_path_text(item, "prices.currency"), "USD"))
        return PRICE_UNKNOWN;
    return base + extra_price(json_get(item, "disk"), disk_gb) +
           extra_price(json_get(item, "vcpu"), 0) + extra_price(json_get(item, "memory"), 0);
}

static json_object *order_build(json_object *item, const char *image, int64_t disk_gb)
{
    return OBJECT({ "provider", OBJECT({ "type", TEXT(json_path_text(item, "provider")) }) },
                  { "pod", OBJECT({ "cloudId", TEXT(json_path_text(item, "cloudId")) },
                                  { "gpuType", TEXT(json_path_text(item, "gpuType")) },
                                  { "socket", TEXT(json_path_text(item, "socket")) },
                                  { "gpuCount", NUMBER(json_path_int(item, "gpuCount")) },
                                  { "dataCenterId", TEXT(json_path_text(item, "dataCenter")) },
                                  { "country", TEXT(json_path_text(item, "country")) },
                                  { "image", TEXT(image) },
                                  { "diskSize", disk_gb ? NUMBER(disk_gb) : NULL }) });
}

static bool offer_read(struct cloud_call *call, json_object *item, void *unused, struct error *err)
{
    const char *image = image_choose(item, call->in.candidate->image);
    const char *centre = json_path_text(item, "dataCenter");
    int64_t disk_gb = disk_choose(json_get(item, "disk"), rest_disk_gib(call, 0));
    bool sold_out = str_equal(json_path_text(item, "stockStatus"), "Unavailable");
    g_autofree char *gpu = gpu_of(item, "gpuType");
    g_autofree char *type = type_of(item, "provider", gpu);
    g_autofree char *zone = centre ? g_ascii_strdown(centre, -1) : NULL;
    g_autoptr(json_object) order = order_build(item, image, disk_gb);

    if (!type || !image || disk_gb < 0 || json_path_int(item, "prepaidTime") > 0 ||
        !str_equal(json_path_text(item, "security"), "secure_cloud"))
        return true;
    /* `gpuMemory` is not read, since the model's name gives the size of one GPU beyond doubt. */
    offer_add(call, &(struct offer){ .instance_type = type,
                                     .gpu = g_str_has_prefix(gpu, "CPU_NODE") ? NULL : gpu,
                                     .gpu_count = json_path_int(item, "gpuCount"),
                                     .spot = json_get_bool(item, "isSpot"),
                                     .price_microusd = price_read(item, disk_gb),
                                     .price_estimated = json_path_int(item, "prices.isVariable"),
                                     .region = (char *)json_path_text(item, "region"),
                                     .zone = zone,
                                     .stock = sold_out ? STOCK_NO : STOCK_YES,
                                     .handle = (char *)json_text(order) });
    return true;
}

static bool offers_ask(struct cloud_call *call, struct error *err)
{
    REST(call, .path = "/availability/gpus", .items = "items", .paging = &by_number,
         .read = offer_read);
    return true;
}

static bool prepare(struct cloud_call *call, struct error *err)
{
    rest_key_need(call, "publicKey");
    return true;
}

static bool create(struct cloud_call *call, struct error *err)
{
    g_autofree char *name = stamp_node(call->in.identity);
    g_autofree char *team = key_find(teams, &(struct error){ 0 });
    json_object *order = json_parse(call->in.offer->handle, -1, err);

    if (!order)
        return false;
    json_set_string(json_get(order, "pod"), "name", name);
    json_set_string(json_get(order, "pod"), "sshKeyId", rest_prepared(call, SIDE_KEY, "id"));
    if (team)
        json_set(order, "team", OBJECT({ "teamId", TEXT(team) }));
    REST(call, .path = "/pods/", .body = order, .creates = true, .errors = create_errors,
         .needs = "id", .read = rest_created);
    return true;
}

static bool terminate(struct cloud_call *call, struct error *err)
{
    return rest_for_targets(call, (struct rest_request){ "DELETE", .path = "/pods/{}" });
}

static const struct schema schema = {
    .name = "primeintellect",
    .doc = "Prime Intellect, with the key in PRIME_API_KEY.",
    .size = sizeof(struct provider_spec),
    .fields = rest_fields,
};

const struct cloud_ops primeintellect_ops = {
    REST_OPS(api),
    .schema = &schema,
    .features = REST_FEATURES | CLOUD_HAS_REGIONS | CLOUD_HAS_ZONES | CLOUD_HAS_IMAGES |
                CLOUD_HAS_DISKS | CLOUD_HAS_SPOT,
    .listing_lag_ms = SECONDS(15),
    .create_lag_ms = MINUTES(3),
    .request_gap_ms = 500,
    .request_burst = 4,
    .stages[CLOUD_LOGIN] = rest_login,
    .stages[CLOUD_OFFERS] = STAGES(offers_ask, offers_sort),
    .stages[CLOUD_LIST] = rest_list,
    .stages[CLOUD_PREPARE] = STAGES(rest_sides_list, prepare),
    .stages[CLOUD_CREATE] = STAGES(create),
    .stages[CLOUD_DELETE] = STAGES(terminate),
    .stages[CLOUD_CLEANUP] = rest_cleanup,
    .check = rest_check,
};
