/*
 * offers.c - each project's presets, with the capacity advisor's stock and the calculator's prices.
 *
 * Both need rights that a launch does not, so an offer does without them. Only the advisor names
 * the fabrics.
 */
#include "providers/clouds/nebius/nebius.h"

const char *nebius_gpu(const char *platform)
{
    return platform && g_str_has_prefix(platform, "gpu-rtx6000") ? "RTX PRO 6000" : platform;
}

json_object *nebius_resources(const struct offer *offer)
{
    g_auto(GStrv) parts = g_strsplit(offer->instance_type, "/", 2);
    json_object *spec = OBJECT(
        { "resources", OBJECT({ "platform", TEXT(parts[0]) }, { "preset", TEXT(parts[1]) }) });

    if (offer->spot) {
        json_set(spec, "preemptible", OBJECT({ "onPreemption", TEXT("STOP") }));
        json_set(spec, "followsSpotPrice", json_object_new_object());
        json_set_string(spec, "recoveryPolicy", "FAIL");
    }
    return spec;
}

static bool facts_ask(struct cloud_call *call, struct error *err)
{
    const struct candidate *candidate = call->in.candidate;

    if (candidate->volumes)
        nebius_list_all(call, "/compute/v1/filesystems", rest_note_each, "volumes");
    if (candidate->subnet)
        nebius_list_all(call, "/vpc/v1/subnets", rest_note_each, "subnets");
    REST(call, .path = "/capacity/v1/resource-advice?parentId={}",
         .parts = { rest_session(call)->account }, .items = "items", .paging = &nebius_paging,
         .read = rest_note_each, .arg = (char *)"advice",
         .tolerate = candidate->fabric == FABRIC_RDMA ? 0 : TOLERATE_ALL);
    return true;
}

/* The first volume or subnet of the candidate's that is not in the region, or with NULL in any. */
static const char *need_missing(const struct cloud_call *call, const char *region)
{
    const struct candidate *candidate = call->in.candidate;

    if (candidate->subnet && !nebius_find(call, "subnets", candidate->subnet, region))
        return candidate->subnet;
    if (!candidate->volumes)
        return NULL;
    json_object_object_foreach(candidate->volumes, name, path)
        if (path && !nebius_find(call, "volumes", name, region))
            return name;
    return NULL;
}

static bool advice_is_for(json_object *advice, const struct offer *offer)
{
    g_autofree char *type =
        g_strjoin("/", json_path_text(advice, "spec.computeInstance.platform"),
                  json_path_text(advice, "spec.computeInstance.preset.name"), NULL);

    return str_equal(type, offer->instance_type) &&
           str_equal(json_path_text(advice, "spec.region"), offer->region) &&
           (!offer->zone || str_equal(json_path_text(advice, "spec.fabric"), offer->zone));
}

/* Sold out only if fresh advice says so of every fabric. Without one named, a reservation may
 * serve. */
static enum stock stock_find(const struct cloud_call *call, const struct offer *offer)
{
    bool advised = false, doubtful = false;

    EACH_JSON(advice, call->in.candidate->reservation ? NULL : json_get(call->notes, "advice")) {
        json_object *level =
            json_path(advice, offer->spot ? "status.preemptible" : "status.onDemand");

        if (!advice_is_for(advice, offer))
            continue;
        advised = true;
        if (!str_equal(json_path_text(level, "dataState"), "DATA_STATE_FRESH"))
            doubtful = true;
        else if (json_path_int(level, "available") > 0 ||
                 (!offer->spot && json_path_int(advice, "status.reserved.available") > 0))
            return STOCK_YES;
    }
    return advised && !doubtful ? STOCK_NO : STOCK_UNKNOWN;
}

static void markets_add(struct cloud_call *call, struct offer offer, json_object *platform)
{
    offer.stock = stock_find(call, &offer);
    offer_add(call, &offer);
    offer.spot = true;
    offer.stock = stock_find(call, &offer);
    if (json_get_bool(json_get(platform, "status"), "allowedForPreemptibles") &&
        !call->in.candidate->reservation)
        offer_add(call, &offer);
}

static void preset_add(struct cloud_call *call, const char *region, json_object *platform,
                       json_object *preset)
{
    const char *name = json_path_text(platform, "metadata.name");
    g_autofree char *type = g_strjoin("/", name, json_path_text(preset, "name"), NULL);
    struct offer offer = { .region = (char *)region,
                           .instance_type = type,
                           .gpu = (char *)nebius_gpu(name),
                           .gpu_count = json_path_int(preset, "resources.gpuCount"),
                           .price_microusd = PRICE_UNKNOWN };

    if (!strchr(type, '/'))
        return;
    if (call->in.candidate->fabric != FABRIC_RDMA) {
        markets_add(call, offer, platform);
        return;
    }
    EACH_JSON(advice, json_get(call->notes, "advice")) {
        offer.zone = (char *)json_path_text(advice, "spec.fabric");
        if (offer.zone && json_get_bool(preset, "allowGpuClustering") &&
            advice_is_for(advice, &offer))
            markets_add(call, offer, platform);
    }
}

static bool platform_read(struct cloud_call *call, json_object *platform, void *region,
                          struct error *err)
{
    EACH_JSON(preset, json_path(platform, "spec.presets"))
        preset_add(call, region, platform, preset);
    return true;
}

/* A platform need not name the project that it was listed under, so the request keeps the region.
 */
static bool platforms_ask(struct cloud_call *call, struct error *err)
{
    const char *missing = need_missing(call, NULL);

    if (missing)
        return error_set(err, ERR_INVALID, "no project has the file system or subnet %s", missing);
    json_object_object_foreach(nebius_projects(call), region, project)
        if (!need_missing(call, region))
            nebius_list(call, "/compute/v1/platforms", json_object_get_string(project),
                        platform_read, g_intern_string(region));
    return true;
}

static bool price_read(struct cloud_call *call, json_object *cost, void *arg, struct error *err)
{
    struct offer *offer = arg;

    offer->price_microusd = json_path_price(cost, "", DOLLARS);
    return true;
}

/* Each by itself, so that one that cannot be priced does not spoil the rest. */
static bool prices_ask(struct cloud_call *call, struct error *err)
{
    EACH(struct offer, offer, call->out.offers) {
        json_object *asked = OBJECT(
            { "@type", TEXT("type.googleapis.com/nebius.compute.v1.CreateInstanceRequest") },
            { "metadata", OBJECT({ "parentId", TEXT(nebius_project(call, offer->region)) }) },
            { "spec", nebius_resources(offer) });
        json_object *hourly =
            OBJECT({ "filterAggregationUnitValues", LIST(TEXT("FILTER_AGGREGATION_UNIT_HOUR")) });

        REST(call, .path = "/billing/v1/calculator/estimate-batch", .immediate = true,
             .body = OBJECT({ "resourceSpecs", LIST(OBJECT({ "spec", asked })) },
                            { "filterAggregationUnit", hourly }),
             .needs = "resourceCosts.0.general.total.cost", .read = price_read, .arg = offer,
             .tolerate = TOLERATE_ALL);
    }
    return true;
}

const cloud_stage nebius_offers[] = { facts_ask, platforms_ask, prices_ask, offers_sort, NULL };
