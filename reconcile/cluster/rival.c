/*
 * rival.c - runs that share an owner share no lock, so two may make the same rank.
 *
 * Both see the same instances in the end, and order their attempts the same way: by when the
 * provider says that each began, and then by name. So exactly one of them yields.
 */
#include "reconcile/cluster/fleet.h"

struct contest {
    const struct node **by_rank; /* of this run's attempts */
    GHashTable *known;           /* the ids of the cluster's nodes */
    GHashTable *firsts;          /* each attempt's earliest instance */
};

static const char *attempt_name(const struct identity *identity)
{
    return identity->attempt ? identity->attempt : "";
}

static const GPtrArray *cluster_instances(const struct cluster *cluster, const struct place *place)
{
    return place->known && place->wanted ? group_get(place->by_cluster, cluster->record.key) : NULL;
}

static int64_t attempt_began_ms(const struct contest *contest, const struct identity *identity)
{
    const struct instance *first = g_hash_table_lookup(contest->firsts, attempt_name(identity));

    return first ? first->launched_ms : G_MAXINT64;
}

static bool instance_came_first(const struct contest *contest, const struct instance *instance,
                                const struct identity *ours)
{
    const struct identity *theirs = &instance->identity;
    int64_t their_ms = attempt_began_ms(contest, theirs), our_ms = attempt_began_ms(contest, ours);

    if (instance->state >= INSTANCE_DELETING || !str_equal(theirs->owner, ours->owner) ||
        g_hash_table_contains(contest->known, instance->id))
        return false;
    return their_ms != our_ms ? their_ms < our_ms : g_strcmp0(theirs->attempt, ours->attempt) < 0;
}

static bool place_has_winner(const struct contest *contest, const struct cluster *cluster,
                             const struct place *place)
{
    EACH(const struct instance, instance, cluster_instances(cluster, place)) {
        int64_t rank = instance->identity.rank;
        const struct node *node = rank < cluster->size ? contest->by_rank[rank] : NULL;

        if (node && instance_came_first(contest, instance, &node->identity))
            return true;
    }
    return false;
}

bool nodes_yield(const struct cluster *cluster, const GPtrArray *nodes)
{
    g_autofree const struct node **by_rank = g_new0(const struct node *, cluster->size);
    g_autoptr(GHashTable) known = g_hash_table_new(g_str_hash, g_str_equal);
    g_autoptr(GHashTable) firsts = g_hash_table_new(g_str_hash, g_str_equal);
    struct contest contest = { by_rank, known, firsts };
    bool yields = false;

    EACH(const struct node, node, nodes)
        by_rank[node->identity.rank] = node;
    EACH(const struct node, node, cluster->nodes)
        if (node->instance_id)
            g_hash_table_add(known, node->instance_id);
    EACH(const struct place, place, cluster->fleet->places)
        EACH(struct instance, instance, cluster_instances(cluster, place))
            if (instance->launched_ms < attempt_began_ms(&contest, &instance->identity))
                g_hash_table_insert(firsts, (char *)attempt_name(&instance->identity), instance);
    EACH(const struct place, place, cluster->fleet->places) {
        if (!place_has_winner(&contest, cluster, place))
            continue;
        yields = true;
        /* The winner uses the same key and firewall, so they must outlast these nodes. */
        site_get(place, cluster->record.key)->nodes++;
        site_get(place, NULL)->nodes++;
    }
    return yields;
}
