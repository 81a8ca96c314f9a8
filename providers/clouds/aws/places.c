/*
 * places.c - look up the subnet or the reservation that ties a launch to a zone.
 */
#include <string.h>

#include "providers/clouds/aws/aws.h"

static bool subnet_read(struct cloud_call *call, const struct xml *reply, void *key,
                        struct error *err)
{
    const struct xml *item = xml_first(reply, "subnetSet");
    json_object *subnet;

    if (!xml_find(reply, "subnetSet"))
        return error_set(err, ERR_TRANSIENT, "the reply lists no subnets");
    if (!xml_text(item, "subnetId") || !xml_text(item, "vpcId"))
        return error_set(err, ERR_UNAVAILABLE,
                         "%s has no default subnet; name one with subnet:, or make it with "
                         "`aws ec2 create-default-vpc` or `aws ec2 create-default-subnet`",
                         (const char *)key);
    subnet = json_object_new_object();
    json_set_string(subnet, "id", xml_text(item, "subnetId"));
    json_set_string(subnet, "vpc", xml_text(item, "vpcId"));
    json_set_string(subnet, "zone", xml_text(item, "availabilityZone"));
    json_set(call->notes, "subnet", subnet);
    aws_remember(call, "subnet", key, json_object_get(subnet));
    return true;
}

void aws_subnet_look(struct cloud_call *call, const char *id, const char *zone)
{
    const char *key = id ? id : zone;
    json_object *known = aws_recall(call, "subnet", key);
    GString *form;

    if (known) {
        json_set(call->notes, "subnet", json_object_get(known));
        return;
    }
    form = id ? form_of("SubnetId.1", id) : form_of_filter("availability-zone", zone);
    if (!id)
        form_add_filter(form, 2, "default-for-az", "true");
    query_send(call, &(struct query){ .action = "DescribeSubnets",
                                      .form = form,
                                      .read = subnet_read,
                                      .arg = (char *)key });
}

static bool reservation_read(struct cloud_call *call, const struct xml *reply, void *id,
                             struct error *err)
{
    const struct xml *item = xml_first(reply, "capacityReservationSet");
    const char *group = xml_text(item, "placementGroupArn");
    json_object *reservation;

    if (!xml_text(item, "availabilityZone") || !xml_text(item, "instanceType"))
        return error_set(err, ERR_UNAVAILABLE, "there is no reservation %s in %s", (const char *)id,
                         call->in.region);
    reservation = json_object_new_object();
    json_set_string(reservation, "zone", xml_text(item, "availabilityZone"));
    json_set_string(reservation, "type", xml_text(item, "instanceType"));
    json_set_string(reservation, "state", xml_text(item, "state"));
    json_set_bool(reservation, "block",
                  str_equal(xml_text(item, "reservationType"), "capacity-block"));
    if (group && strchr(group, '/'))
        json_set_string(reservation, "placement_group", strchr(group, '/') + 1);
    json_set(call->notes, "reservation", reservation);
    return true;
}

void aws_reservation_look(struct cloud_call *call, const char *id)
{
    query_send(call, &(struct query){ .action = "DescribeCapacityReservations",
                                      .form = form_of("CapacityReservationId.1", id),
                                      .read = reservation_read,
                                      .arg = (char *)id });
}
