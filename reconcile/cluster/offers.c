/*
 * offers.c - a cluster's offers in the order to try them, and which one is next.
 */
#include "reconcile/cluster/fleet.h"

#include "base/text.h"

struct inquiry {
    struct cluster *cluster;
    struct place *place;
    const struct candidate *candidate;
    struct future *call;
};

/* Those with no price come last. The sort is stable, so equal prices keep the file's order. */
static int choice_compare_price(const void *left, const void *right)
{
    const struct choice *a = left, *b = right;

    return price_compare(a->offer->price_microusd, b->offer->price_microusd);
}

/* Whether only the user can end an error of this kind. */
static bool kind_is_final(enum error_kind kind)
{
    return kind == ERR_CREDENTIALS || kind == ERR_INVALID || kind == ERR_BALANCE;
}

static void inquiry_read(const struct inquiry *inquiry)
{
    struct cluster *cluster = inquiry->cluster;
    const struct error *err = future_error(inquiry->call);
    const struct cloud_output *out = future_value(inquiry->call);

    if (!out || !out->offers->len) {
        cluster->offers_may_come |= !err || !kind_is_final(err->kind);
        g_ptr_array_add(cluster->no_offers,
                        g_strdup_printf("%s: %s", inquiry->place->label,
                                        err ? err->text : "no such machine is sold there"));
        return;
    }
    EACH(const struct offer, offer, out->offers) {
        struct choice choice = { inquiry->place, inquiry->candidate, offer };

        g_array_append_val(cluster->choices, choice);
    }
}

static void inquiries_start(struct cluster *cluster, const struct candidate *candidate,
                            GArray *inquiries)
{
    g_autoptr(GPtrArray) places = candidate_places(cluster->fleet, candidate);

    /* One that names no region covers the cluster's own too, whatever the default is today. */
    EACH(const struct node, node, array_length(candidate->regions) ? NULL : cluster->nodes)
        if (node_stays(node) && node_fit(node, NULL) == candidate &&
            !g_ptr_array_find(places, node->place, NULL))
            g_ptr_array_add(places, node->place);
    EACH(struct place, place, places) {
        struct inquiry inquiry = { cluster, place, candidate, NULL };
        struct cloud_input input = { .candidate = candidate,
                                     .count = cluster->size,
                                     .disk = cluster->want->disk };

        if (place->known)
            inquiry.call = place_call(place, CLOUD_OFFERS, input, NULL);
        else
            inquiry.call = future_failed(cluster->fleet->engine->loop, &place->err);
        g_ptr_array_add(cluster->fleet->kept, inquiry.call);
        g_array_append_val(inquiries, inquiry);
    }
}

void offers_gather(struct fleet *fleet, const GPtrArray *clusters)
{
    g_autoptr(GArray) inquiries = g_array_new(false, false, sizeof(struct inquiry));

    EACH(struct cluster, cluster, clusters) {
        const struct candidate *candidate;

        g_assert(cluster->want != NULL);
        cluster->choices = g_array_new(false, false, sizeof(struct choice));
        cluster->no_offers = g_ptr_array_new_with_free_func(g_free);
        for (guint i = 0; (candidate = cluster_candidate(cluster->want, i)); i++)
            inquiries_start(cluster, candidate, inquiries);
    }
    for (guint i = 0; i < inquiries->len; i++) {
        const struct inquiry *inquiry = &g_array_index(inquiries, struct inquiry, i);

        if (engine_wait(fleet->engine, inquiry->call))
            inquiry_read(inquiry);
    }
    EACH(struct cluster, cluster, clusters)
        if (cluster->want->strategy == STRATEGY_CHEAPEST)
            g_array_sort(cluster->choices, choice_compare_price);
}

char *choice_label(const struct choice *choice)
{
    const struct offer *offer = choice->offer;
    const char *words[] = {
        offer->zone ? offer->zone : offer_region(offer, choice->place),
        offer->instance_type,
        offer->spot ? "spot" : NULL,
        choice->candidate->fabric == FABRIC_RDMA ? "rdma" : NULL,
        offer->image,
        offer->reservation,
        offer->subnet,
    };
    GString *label = g_string_new(choice->place->provider_name);

    for (size_t i = 0; i < G_N_ELEMENTS(words); i++)
        if (words[i])
            g_string_append_printf(label, " %s", words[i]);
    return g_string_free(label, false);
}

char *region_label(const struct offer *offer, const struct place *place)
{
    return g_strjoin(" ", place->provider_name, offer_region(offer, place), NULL);
}

char *budget_refusal(const struct fleet *fleet, int64_t spent_microusd, int64_t price_microusd,
                     int64_t count)
{
    const struct project_spec *project = spec_project(fleet->engine->options.spec);
    int64_t total = spent_microusd + price_microusd * count;
    g_autofree char *cost = NULL;
    g_autofree char *limit = NULL;

    if (!spec_given(project, "max_hourly_cost") || price_microusd == 0)
        return NULL;
    if (price_microusd == PRICE_UNKNOWN)
        return g_strdup("its price is unknown, and max_hourly_cost is set");
    if (total <= project->max_hourly_cost)
        return NULL;
    cost = text_money(total);
    limit = text_money(project->max_hourly_cost);
    return g_strdup_printf("the project would cost %s/h, above max_hourly_cost %s", cost, limit);
}

static char *offer_refusal(const struct choice *choice)
{
    int64_t price = choice->offer->price_microusd, most = choice->candidate->max_price;
    g_autofree char *cost = text_money(price);
    g_autofree char *limit = text_money(most);

    if (choice->offer->stock == STOCK_NO)
        return g_strdup("it is out of stock");
    if (most && price == PRICE_UNKNOWN)
        return g_strdup("its price is unknown, and max_price is set");
    return most && price > most ? g_strdup_printf("%s/h is above max_price %s", cost, limit) : NULL;
}

/* A node that stays, which new ones must join. */
static const struct node *cluster_anchor(const struct cluster *cluster)
{
    if (cluster->want->placement != PLACEMENT_TOGETHER)
        return NULL;
    EACH(const struct node, node, cluster->nodes)
        if ((node_stays(node) || (node->role == ROLE_OUTDATED && !node->replaced)) &&
            !node->successor)
            return node;
    return NULL;
}

static bool choice_joins(const struct choice *choice, const struct node *anchor)
{
    const struct candidate *fit = anchor->identity.fabric ? node_fit(anchor, NULL) : NULL;

    return choice->place == anchor->place &&
           (!choice->offer->region || str_equal(choice->offer->region, anchor->offer.region)) &&
           (!choice->offer->zone || str_equal(choice->offer->zone, anchor->offer.zone)) &&
           (choice->candidate->fabric == FABRIC_RDMA || !fit || fit->fabric != FABRIC_RDMA);
}

/* Ruled out by itself, with its region or with its provider. */
static bool choice_was_tried(const struct choice *choice, const char *label,
                             const json_object *tried)
{
    g_autofree char *region = region_label(choice->offer, choice->place);

    return json_get(tried, label) || json_get(tried, region) ||
           json_get(tried, choice->place->provider_name);
}

bool choices_may_improve(const struct cluster *cluster)
{
    for (guint i = 0; i < cluster->choices->len; i++) {
        const struct place *place = g_array_index(cluster->choices, struct choice, i).place;
        const char *kind = json_get_string(json_get(cluster->tried, place->provider_name), "kind");

        if (!kind_is_final(error_kind_from_name(kind)))
            return true;
    }
    return cluster->offers_may_come;
}

const struct choice *choice_next(const struct cluster *cluster, struct search *search)
{
    const struct node *anchor = cluster_anchor(cluster);
    bool elsewhere = false;

    for (guint i = 0; i < cluster->choices->len; i++) {
        const struct choice *choice = &g_array_index(cluster->choices, struct choice, i);
        g_autofree char *label = choice_label(choice);
        g_autofree char *refusal = NULL;

        if (anchor && !choice_joins(choice, anchor)) {
            elsewhere = true;
            continue;
        }
        if (choice_was_tried(choice, label, search->tried))
            continue;
        if (choice_is_whole(choice) && search->count != cluster->size)
            refusal = g_strdup_printf("it is sold only for all %d nodes at once; use --replace %s, "
                                      "and no --target within it",
                                      (int)cluster->size, cluster->record.address);
        else
            refusal = offer_refusal(choice);
        if (!refusal)
            refusal = budget_refusal(cluster->fleet, search->spent_microusd,
                                     choice->offer->price_microusd, search->count);
        if (!refusal)
            return choice;
        g_string_append_printf(search->reasons, "\n  %s: %s", label, refusal);
    }
    EACH(const char, reason, cluster->no_offers)
        g_string_append_printf(search->reasons, "\n  %s", reason);
    if (elsewhere)
        g_string_append_printf(search->reasons,
                               "\n  elsewhere: new nodes must join the others in %s; to move them "
                               "all, use --replace %s",
                               anchor->offer.zone     ? anchor->offer.zone
                               : anchor->offer.region ? anchor->offer.region
                                                      : anchor->place->label,
                               cluster->record.address);
    return NULL;
}
