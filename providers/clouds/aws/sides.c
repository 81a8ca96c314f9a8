/*
 * sides.c - list, make and delete what is not an instance, by one table.
 *
 * 1. Whatever is made is tagged by the same request, so nothing of ours is ever anonymous.
 * 2. Names are unique, so a repeated request finds what the first made instead of making another.
 */
#include "providers/clouds/aws/aws.h"

/* List prices in us-east-1: gp3 at $0.08 a GiB and month, and a public IPv4 address. */
#define DISK_MICROUSD_PER_GIB 110
#define ADDRESS_MICROUSD 5000

struct side_type {
    const char *describe, *list, *id, *name;
    const char *page_size;          /* where the action takes one */
    const char *delete, *delete_by; /* the id's parameter, or NULL to delete by name */
    /* Of the kinds that aws_side_make() makes. */
    const char *make, *made_id, *resource_type, *name_parameter, *name_filter;
};

static const struct side_type side_types[] = {
    [SIDE_DISK] = { "DescribeVolumes", "volumeSet", "volumeId", "volumeId", "500", "DeleteVolume",
                    "VolumeId" },
    [SIDE_ADDRESS] = { "DescribeAddresses", "addressesSet", "allocationId", "publicIp", NULL,
                       "ReleaseAddress", "AllocationId" },
    [SIDE_PLACEMENT_GROUP] = { "DescribePlacementGroups", "placementGroupSet", "groupId",
                               "groupName", NULL, "DeletePlacementGroup", NULL,
                               "CreatePlacementGroup", "placementGroup/groupId", "placement-group",
                               "GroupName", "group-name" },
    [SIDE_FIREWALL] = { "DescribeSecurityGroups", "securityGroupInfo", "groupId", "groupName",
                        "1000", "DeleteSecurityGroup", "GroupId", "CreateSecurityGroup", "groupId",
                        "security-group", "GroupName", "group-name" },
    [SIDE_KEY] = { "DescribeKeyPairs", "keySet", "keyPairId", "keyName", NULL, "DeleteKeyPair",
                   NULL, "ImportKeyPair", "keyPairId", "key-pair", "KeyName", "key-name" },
};

static struct aws_side *side_add(struct cloud_call *call, enum side_kind kind, const char *id,
                                 const char *name, const char *vpc)
{
    struct aws_side *found = g_new0(struct aws_side, 1);

    found->side = (struct side){ .kind = kind, .id = g_strdup(id), .name = g_strdup(name) };
    if (kind == SIDE_FIREWALL)
        found->side.rules = g_ptr_array_new_with_free_func(g_free);
    g_strlcpy(found->vpc, vpc ? vpc : "", sizeof found->vpc);
    g_ptr_array_add(call->out.sides, found);
    return found;
}

static struct side *side_read(struct cloud_call *call, enum side_kind kind, const struct xml *item)
{
    const struct side_type *type = &side_types[kind];
    struct aws_side *found = side_add(call, kind, xml_text(item, type->id),
                                      xml_text(item, type->name), xml_text(item, "vpcId"));
    struct side *side = &found->side;
    g_autoptr(json_object) tags = aws_tags(item);

    identity_from_tags(&side->identity, tags);
    if (kind == SIDE_DISK) {
        side->instance_id = g_strdup(xml_text(item, "attachmentSet/item/instanceId"));
        side->price_microusd = (int32_t)xml_int(item, "size") * (int64_t)DISK_MICROUSD_PER_GIB;
    } else if (kind == SIDE_ADDRESS) {
        /* One that somebody has moved to a gateway or the like is not lying idle either. */
        side->instance_id =
            g_strdup(xml_text(item, xml_text(item, "instanceId") ? "instanceId" : "associationId"));
        side->price_microusd = ADDRESS_MICROUSD;
    } else if (kind == SIDE_FIREWALL) {
        aws_rules_read(found, item);
    }
    return side;
}

static bool is_going(const struct xml *item)
{
    const char *state = xml_text(item, xml_find(item, "status") ? "status" : "state");

    return str_equal(state, "deleting") || str_equal(state, "deleted");
}

static bool side_listed(struct cloud_call *call, const struct xml *item, void *kind,
                        struct error *err)
{
    if (!is_going(item))
        side_read(call, GPOINTER_TO_INT(kind), item);
    return true;
}

static struct query side_query(enum side_kind kind, GString *form)
{
    const struct side_type *type = &side_types[kind];

    form_add(form, type->page_size, "MaxResults");
    return (struct query){
        .action = type->describe, .form = form, .list = type->list, .needs = type->id
    };
}

void aws_sides_list(struct cloud_call *call, enum side_kind kind, const char *project)
{
    struct query query = side_query(kind, form_of_filter("tag:" TAG_PROJECT, project));

    query.read = side_listed;
    query.arg = GINT_TO_POINTER(kind);
    query_send(call, &query);
}

bool aws_side_is_ours(const struct cloud_call *call, const struct side *side)
{
    if (str_equal(side->identity.owner, call->in.identity->owner))
        return true;
    EACH(const struct side, given, call->in.sides)
        if (str_equal(given->id, side->id))
            return true;
    return false;
}

void aws_side_tag(struct cloud_call *call, struct side *side, const struct identity *identity)
{
    g_autoptr(json_object) tags = identity_to_tags(identity);
    GString *form = form_of("ResourceId.1", side->id);

    members_copy(identity_members, &side->identity, identity);
    form_add_tags(form, "", tags);
    query_send(call, &(struct query){ .action = "CreateTags", .form = form, .lagging = true });
}

struct making {
    enum side_kind kind;
    char *name;
    char *vpc;
    struct identity identity;
};

static struct making *making_new(enum side_kind kind, const char *name, const char *vpc,
                                 const struct identity *identity)
{
    struct making *making = g_new(struct making, 1);

    *making = (struct making){ kind, g_strdup(name), g_strdup(vpc) };
    members_copy(identity_members, &making->identity, identity);
    return making;
}

static void making_free(void *pointer)
{
    struct making *making = pointer;

    g_free(making->name);
    g_free(making->vpc);
    members_done(identity_members, &making->identity);
    g_free(making);
}

static bool side_made(struct cloud_call *call, const struct xml *reply, void *arg,
                      struct error *err)
{
    const struct making *making = arg;
    struct aws_side *made =
        side_add(call, making->kind, xml_text(reply, side_types[making->kind].made_id),
                 making->name, making->vpc);

    members_copy(identity_members, &made->side.identity, &making->identity);
    return true;
}

/* The name proves that we made it. Since then it may have lost its tags, or been adopted. */
static bool duplicate_read(struct cloud_call *call, const struct xml *item, void *arg,
                           struct error *err)
{
    const struct making *making = arg;
    struct side *side = side_read(call, making->kind, item);

    if (side->identity.owner && !aws_side_is_ours(call, side))
        return error_set(err, ERR_INVALID, "%s %s now belongs to owner %s; --adopt takes it back",
                         side_kind_name(side->kind), making->name, side->identity.owner);
    if (!side->identity.owner || !str_equal(side->identity.project, making->identity.project) ||
        !str_equal(side->identity.cluster, making->identity.cluster) ||
        (making->identity.fabric && !side->identity.fabric))
        aws_side_tag(call, side, &making->identity);
    return true;
}

static bool duplicate_look(struct cloud_call *call, void *arg, struct error *err)
{
    const struct making *making = arg;
    GString *form = form_of_filter(side_types[making->kind].name_filter, making->name);
    struct query query;

    if (making->vpc)
        form_add_filter(form, 2, "vpc-id", making->vpc);
    query = side_query(making->kind, form);
    query.read = duplicate_read;
    query.arg = making_new(making->kind, making->name, making->vpc, &making->identity);
    query.arg_free = making_free;
    query.lagging = true;
    query_send(call, &query);
    return true;
}

void aws_side_make(struct cloud_call *call, enum side_kind kind, const char *name,
                   const struct identity *identity, const char *vpc, GString *form)
{
    const struct side_type *type = &side_types[kind];
    g_autoptr(json_object) tags = identity_to_tags(identity);

    form_add(form, name, "%s", type->name_parameter);
    form_add(form, vpc, "VpcId");
    form_add_tag_specification(form, 1, type->resource_type, tags);
    query_send(call, &(struct query){ .action = type->make,
                                      .form = form,
                                      .needs = type->made_id,
                                      .read = side_made,
                                      .tolerate = TOLERATE(ERR_EXISTS),
                                      .recover = duplicate_look,
                                      .arg = making_new(kind, name, vpc, identity),
                                      .arg_free = making_free });
}

static void side_delete(struct cloud_call *call, const struct side *side)
{
    const struct side_type *type = &side_types[side->kind];

    query_send(call,
               &(struct query){ .action = type->delete,
                                .form = type->delete_by ? form_of(type->delete_by, side->id)
                                                        : form_of(type->name_parameter, side->name),
                                .tolerate = TOLERATE(ERR_GONE) });
}

static bool sides_delete(struct cloud_call *call, enum side_kind kind)
{
    EACH(const struct side, side, call->in.sides)
        if (side->kind == kind)
            side_delete(call, side);
    return true;
}

static bool groups_delete(struct cloud_call *call, bool of_clusters)
{
    EACH(const struct side, side, call->in.sides)
        if (side->kind == SIDE_FIREWALL && (side->identity.cluster != NULL) == of_clusters)
            side_delete(call, side);
    return true;
}

static bool cleanup_disks(struct cloud_call *call, struct error *err)
{
    return sides_delete(call, SIDE_DISK);
}

static bool cleanup_addresses(struct cloud_call *call, struct error *err)
{
    return sides_delete(call, SIDE_ADDRESS);
}

static bool cleanup_placement_groups(struct cloud_call *call, struct error *err)
{
    return sides_delete(call, SIDE_PLACEMENT_GROUP);
}

static bool rule_holds_a_side(const char *text, const GPtrArray *sides)
{
    EACH(const struct side, side, sides)
        if (side->kind == SIDE_FIREWALL && g_str_has_suffix(text, side->id))
            return true;
    return false;
}

/* A group cannot go while a rule names it, and hand-made rules may do so in a circle. */
static bool cleanup_references(struct cloud_call *call, struct error *err)
{
    EACH(const struct side, side, call->in.sides) {
        g_autoptr(GPtrArray) holding = g_ptr_array_new();

        EACH(char, rule, side->rules)
            if (rule_holds_a_side(rule, call->in.sides))
                g_ptr_array_add(holding, rule);
        aws_rules_revoke(call, side->id, holding, NULL);
    }
    return true;
}

static bool cleanup_cluster_groups(struct cloud_call *call, struct error *err)
{
    return groups_delete(call, true);
}

static bool cleanup_project_groups(struct cloud_call *call, struct error *err)
{
    return groups_delete(call, false);
}

static bool cleanup_keys(struct cloud_call *call, struct error *err)
{
    return sides_delete(call, SIDE_KEY);
}

const cloud_stage aws_cleanup[] = {
    cleanup_disks,
    cleanup_addresses,
    cleanup_placement_groups,
    cleanup_references,
    cleanup_cluster_groups,
    cleanup_project_groups,
    cleanup_keys,
    NULL,
};
