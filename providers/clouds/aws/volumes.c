/*
 * volumes.c - the user's own EBS volumes, which are attached once an instance runs.
 *
 * They are never tagged, so no sweep finds them, and one that is attached after the launch is not
 * deleted with its instance.
 */
#include "providers/clouds/aws/aws.h"
#include "providers/clouds/boot.h"

/* Nitro shows a volume's id, less its hyphen, as the disk's serial number. */
#define DEVICE_PREFIX "/dev/disk/by-id/nvme-Amazon_Elastic_Block_Store_"

static bool volume_read(struct cloud_call *call, const struct xml *item, void *unused,
                        struct error *err)
{
    const char *zone = xml_text(item, "availabilityZone");
    const char *others = json_get_string(call->notes, "volume zone");
    g_autoptr(json_object) tags = aws_tags(item);

    if (json_get(tags, TAG_PROJECT))
        return error_set(err, ERR_INVALID,
                         "volume %s was a node's own disk, which a sweep would delete; remove its "
                         "gpuprov: tags first",
                         xml_text(item, "volumeId"));
    if (others && !str_equal(others, zone))
        return error_set(err, ERR_INVALID, "the volumes are in both %s and %s", others, zone);
    json_set_string(call->notes, "volume zone", zone);
    return true;
}

void aws_volumes_look(struct cloud_call *call, json_object *volumes)
{
    GString *form;
    int count = 0;

    if (!volumes)
        return;
    form = g_string_new(NULL);
    json_object_object_foreach(volumes, id, path)
        if (path)
            form_add(form, id, "VolumeId.%d", ++count);
    query_send(call, &(struct query){ .action = "DescribeVolumes",
                                      .form = form,
                                      .list = "volumeSet",
                                      .needs = "availabilityZone",
                                      .read = volume_read });
}

char *aws_volumes_tag(const struct cloud_call *call)
{
    GString *ids;

    if (!call->in.offer->volumes)
        return NULL;
    ids = g_string_new(NULL);
    json_object_object_foreach(call->in.offer->volumes, id, path)
        if (path)
            g_string_append_printf(ids, "%s%s", ids->len ? " " : "", id);
    return g_string_free(ids, false);
}

static char *volume_device(const struct cloud_call *call, const char *id, size_t index)
{
    GString *device = g_string_new(id);

    g_string_replace(device, "-", "", 0);
    return g_string_free(g_string_prepend(device, DEVICE_PREFIX), false);
}

char *aws_volumes_mounts(const struct cloud_call *call)
{
    return boot_mounts(call, volume_device, "auto", "defaults");
}

static char **volumes_wanted(json_object *tags)
{
    const char *ids = json_get_string(tags, TAG_VOLUMES);

    return g_strsplit(ids ? ids : "", " ", AWS_VOLUMES_MAX);
}

static bool instance_has_volume(const struct xml *instance, const char *id)
{
    for (const struct xml *item = xml_first(instance, "blockDeviceMapping"); item;
         item = item->next)
        if (str_equal(xml_text(item, "ebs/volumeId"), id))
            return true;
    return false;
}

bool aws_volumes_are_owed(const struct xml *item, json_object *tags)
{
    g_auto(GStrv) ids = volumes_wanted(tags);

    for (char **id = ids; *id; id++)
        if (!instance_has_volume(item, *id))
            return true;
    return false;
}

void aws_volumes_attach(struct cloud_call *call, const struct xml *item, json_object *tags)
{
    g_auto(GStrv) ids = volumes_wanted(tags);

    for (int i = 0; ids[i]; i++) {
        g_autofree char *device = g_strdup_printf("/dev/sd%c", 'f' + i);
        GString *form;

        if (instance_has_volume(item, ids[i]))
            continue;
        form = form_of("VolumeId", ids[i]);
        form_add(form, xml_text(item, "instanceId"), "InstanceId");
        form_add(form, device, "Device");
        query_send(call, &(struct query){ .action = "AttachVolume", .form = form });
    }
}
