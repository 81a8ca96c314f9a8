/*
 * whole.c - nodes that their provider makes and ends only together, as CLOUD_FABRIC_WHOLE says.
 *
 * 1. A whole is ordered only for all of a cluster's ranks.
 * 2. A plan that would take some of its members and keep others is refused.
 * 3. Its members are doomed in one commit, after each has taken leave, and only then is it ended.
 */
#include "reconcile/cluster/fleet.h"

#define MUSTER_MS MINUTES(60)

bool choice_is_whole(const struct choice *choice)
{
    return choice->candidate->fabric == FABRIC_RDMA &&
           (choice->place->provider->ops->features & CLOUD_FABRIC_WHOLE);
}

bool node_is_of_whole(const struct node *node)
{
    return node->identity.fabric && node_provider_has(node, CLOUD_FABRIC_WHOLE);
}

/* A create that was sent twice can make two wholes of one attempt, which their ids tell apart. */
static bool nodes_share_whole(const struct node *node, const struct node *other)
{
    g_autofree char *own = member_whole(node->instance_id);
    g_autofree char *theirs = member_whole(other->instance_id);

    return node_is_of_whole(other) && !other->record.removed &&
           str_equal(node->identity.attempt, other->identity.attempt) && str_equal(own, theirs);
}

GPtrArray *node_fellows(const struct node *node)
{
    GPtrArray *fellows = g_ptr_array_new();

    if (!node_is_of_whole(node)) {
        g_ptr_array_add(fellows, (void *)node);
        return fellows;
    }
    EACH(struct node, other, node->cluster->nodes)
        if (other == node || nodes_share_whole(node, other))
            g_ptr_array_add(fellows, other);
    return fellows;
}

bool fellows_any_arrived(const struct node *node)
{
    g_autoptr(GPtrArray) fellows = node_fellows(node);

    EACH(const struct node, fellow, fellows)
        if (fellow->was_ready)
            return true;
    return false;
}

bool fellows_all_arrived(const struct node *node)
{
    g_autoptr(GPtrArray) fellows = node_fellows(node);

    EACH(const struct node, fellow, fellows)
        if (!fellow->was_ready)
            return false;
    return true;
}

bool node_is_failed_replacement(const struct node *node)
{
    g_autoptr(GPtrArray) fellows = node_fellows(node);

    EACH(const struct node, fellow, fellows)
        if (fellow->replaces)
            return !fellows_all_arrived(node);
    return false;
}

bool whole_is_missized(const struct node *node)
{
    g_autoptr(GPtrArray) fellows = node_is_of_whole(node) ? node_fellows(node) : NULL;

    return fellows && fellows->len != node->cluster->size;
}

static bool node_is_targeted(const struct node *node)
{
    return engine_targets(node->cluster->fleet->engine, node->record.address, false);
}

static bool node_is_to_go(const struct node *node)
{
    return node_is_targeted(node) &&
           (node->role == ROLE_OUTDATED || node->role == ROLE_SUPERSEDED ||
            node->role == ROLE_SURPLUS || node->role == ROLE_LEAVING);
}

static const char *split_fix(const struct node *node, const struct node *fellow, struct plan *plan)
{
    const char *address = node->cluster->record.address;

    if (node->role == fellow->role)
        return plan_text(plan, "name them all with --target %s", address);
    if (node->role == ROLE_OUTDATED && fellow->role == ROLE_MEMBER)
        return plan_text(plan, "replace them all with --replace %s", address);
    return plan_text(plan, "end them all with `destroy --target %s`, and apply again", address);
}

const char *whole_refusal(const struct node *node, struct plan *plan)
{
    const struct cluster *cluster = node->cluster;
    g_autoptr(GPtrArray) fellows = node_is_of_whole(node) ? node_fellows(node) : NULL;
    bool holds_rank = node->role == ROLE_MEMBER || node->role == ROLE_OUTDATED;

    if (fellows && cluster->want && holds_rank && fellows->len != cluster->size)
        return plan_text(plan,
                         "provider %s sold its %u nodes as a whole, which cannot be resized; end "
                         "them all with `destroy --target %s`, and apply again",
                         node->place->provider_name, fellows->len, cluster->record.address);
    EACH(const struct node, fellow, node_is_to_go(node) ? fellows : NULL)
        if (fellow->role != node->role || !node_is_targeted(fellow))
            return plan_text(plan, "provider %s ends its %u nodes only together; %s",
                             node->place->provider_name, fellows->len,
                             split_fix(node, fellow, plan));
    return NULL;
}

/* Those of a launch hold no data, and are all released when one is. */
bool fellows_muster(struct task *teardown, struct step *step)
{
    const struct node *node = teardown->data;
    g_autoptr(GPtrArray) fellows = node_fellows(node);
    int64_t now_ms = loop_now_ms(node->cluster->fleet->engine->loop);
    struct error err = { 0 };

    EACH(const struct node, fellow, node->launching ? NULL : fellows) {
        if (fellow->parted || fellow->doomed)
            continue;
        error_set(&err, ERR_FAILED, "it is kept, since it ends only together with %s",
                  fellow->record.address);
        if (!fellow->teardown || fellow->teardown->outcome ||
            now_ms > teardown->entered_ms + MUSTER_MS)
            *step = step_halt(teardown, &err);
        else
            *step = step_wait("the nodes that end with it", 100);
        return false;
    }
    return true;
}

/* Each fellow is handed the call, and takes it in place of sending its own. */
struct future *whole_end(struct node *node)
{
    g_autoptr(GPtrArray) fellows = node_fellows(node);

    if (!node->ending) {
        AUTO(future) call = place_batch(node, CLOUD_DELETE, true);

        EACH(struct node, fellow, fellows) {
            future_free(fellow->ending);
            fellow->ending = future_ref(call);
        }
    }
    return g_steal_pointer(&node->ending);
}
