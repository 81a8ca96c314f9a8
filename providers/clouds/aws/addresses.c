/*
 * addresses.c - give an Elastic IP to each instance that has too many interfaces to be given a
 * public address at launch. The same operation attaches its volumes.
 *
 * An address is tagged with its node's attempt and rank as it is allocated. A run that dies before
 * it has associated one leaves it to be found, and used, by the next.
 */
#include "providers/clouds/aws/aws.h"

struct claim {
    struct instance *instance;
    char *interface;
};

static void claim_free(void *pointer)
{
    struct claim *claim = pointer;

    instance_free(claim->instance);
    g_free(claim->interface);
    g_free(claim);
}

static const char *first_interface(const struct xml *instance)
{
    for (const struct xml *item = xml_first(instance, "networkInterfaceSet"); item;
         item = item->next)
        if (xml_int(item, "attachment/deviceIndex") == 0 &&
            xml_int(item, "attachment/networkCardIndex") == 0)
            return xml_text(item, "networkInterfaceId");
    return NULL;
}

static bool claims_read(struct cloud_call *call, const struct xml *reservation, void *claims,
                        struct error *err)
{
    for (const struct xml *item = xml_first(reservation, "instancesSet"); item; item = item->next) {
        g_autoptr(json_object) tags = aws_tags(item);
        struct claim *claim = g_new(struct claim, 1);

        *claim = (struct claim){ aws_instance_new(item, tags), g_strdup(first_interface(item)) };
        if (claim->instance->unfinished)
            aws_volumes_attach(call, item, tags);
        if (claim->instance->unfinished && json_get(tags, TAG_ADDRESS) &&
            !claim->instance->access.public_address && claim->instance->identity.project &&
            claim->interface)
            g_ptr_array_add(claims, claim);
        else
            claim_free(claim);
    }
    return true;
}

static bool finish_look(struct cloud_call *call, struct error *err)
{
    GPtrArray *claims = g_ptr_array_new_with_free_func(claim_free);
    g_autoptr(GPtrArray) ids = aws_target_ids(call);

    aws_state_set(call, claims, (GDestroyNotify)g_ptr_array_unref);
    aws_instances_describe(call, ids, (struct query){ .read = claims_read, .arg = claims });
    return true;
}

static bool finish_list(struct cloud_call *call, struct error *err)
{
    const struct claim *first = array_at(aws_state(call), 0);

    if (first)
        aws_sides_list(call, SIDE_ADDRESS, first->instance->identity.project);
    return true;
}

static void address_associate(struct cloud_call *call, const struct claim *claim, const char *id)
{
    GString *form = form_of("AllocationId", id);

    form_add(form, claim->interface, "NetworkInterfaceId");
    form_add(form, "false", "AllowReassociation");
    query_send(call, &(struct query){ .action = "AssociateAddress",
                                      .form = form,
                                      .lagging = true,
                                      .tolerate = TOLERATE(ERR_EXISTS) });
}

static bool address_allocated(struct cloud_call *call, const struct xml *reply, void *claim,
                              struct error *err)
{
    address_associate(call, claim, xml_text(reply, "allocationId"));
    return true;
}

/* Unlike a launch, this operation looks before it acts, so it can simply be run again. */
static bool address_in_doubt(struct cloud_call *call, void *claim, struct error *err)
{
    err->kind = ERR_TRANSIENT;
    return false;
}

static void address_allocate(struct cloud_call *call, struct claim *claim)
{
    g_autoptr(json_object) tags = identity_to_tags(&claim->instance->identity);
    GString *form = form_of("Domain", "vpc");

    form_add_tag_specification(form, 1, "elastic-ip", tags);
    query_send(call, &(struct query){ .action = "AllocateAddress",
                                      .form = form,
                                      .needs = "allocationId",
                                      .read = address_allocated,
                                      .creates = true,
                                      .tolerate = TOLERATE(ERR_OUTCOME_UNKNOWN),
                                      .recover = address_in_doubt,
                                      .arg = claim });
}

/* The one that it has, which its own listing may not show yet; else one that was meant for it. */
static const struct side *address_find(const GPtrArray *addresses, const struct instance *instance)
{
    const struct identity *node = &instance->identity;
    const struct side *spare = NULL;

    EACH(const struct side, address, addresses) {
        const struct identity *tagged = &address->identity;

        if (str_equal(address->instance_id, instance->id))
            return address;
        if (!address->instance_id && str_equal(tagged->owner, node->owner) &&
            str_equal(tagged->cluster, node->cluster) &&
            str_equal(tagged->attempt, node->attempt) && tagged->rank == node->rank)
            spare = address;
    }
    return spare;
}

static bool finish_give(struct cloud_call *call, struct error *err)
{
    EACH(struct claim, claim, aws_state(call)) {
        const struct side *address = address_find(call->out.sides, claim->instance);

        if (!address)
            address_allocate(call, claim);
        else if (!address->instance_id)
            address_associate(call, claim, address->id);
    }
    g_ptr_array_set_size(call->out.sides, 0);
    return true;
}

const cloud_stage aws_finish[] = { finish_look, finish_list, finish_give, NULL };
