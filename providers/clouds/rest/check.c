/*
 * check.c - the settings and the offline checks that these vendors share.
 */
#include "providers/clouds/rest/rest.h"

const struct field rest_fields[] = {
    { PROVIDER_FIELD_TYPE },
    { PROVIDER_FIELD_ENDPOINT },
    { 0 },
};

static bool text_fits(const char *text, const char *pattern)
{
    return !pattern || g_regex_match_simple(pattern, text, G_REGEX_DOLLAR_ENDONLY, 0);
}

static void labels_check(const struct provider *provider, struct spec *spec,
                         const struct cluster_spec *cluster)
{
    const struct rest_api *api = provider->ops->api;

    if (api->labels_max && json_object_object_length(cluster->labels) > api->labels_max)
        spec_problem(spec, cluster, "labels", "provider %s has room for %d labels", provider->name,
                     api->labels_max);
    json_object_object_foreach(cluster->labels, key, value) {
        if (g_str_has_prefix(key, "gpuprov-"))
            spec_problem(spec, cluster, "labels",
                         "labels that begin with gpuprov- are gpuprov's own");
        else if (!text_fits(key, api->label_key))
            spec_problem(spec, cluster, "labels", "provider %s needs the key %s to match %s",
                         provider->name, key, api->label_key);
        else if (!text_fits(json_object_get_string(value), api->label_value))
            spec_problem(spec, cluster, "labels", "provider %s needs the value of %s to match %s",
                         provider->name, key, api->label_value);
    }
}

void rest_check(const struct provider *provider, struct spec *spec,
                const struct cluster_spec *cluster, const struct candidate *candidate)
{
    if (!candidate->instance_type && !array_length(candidate->gpus))
        spec_problem(spec, candidate, NULL,
                     "provider %s needs gpus, such as H100:8, or an instance_type", provider->name);
    if (cluster->labels)
        labels_check(provider, spec, cluster);
}

static void ranges_check(struct spec *spec, const void *object, const char *key,
                         const GPtrArray *ranges, const char *vendor)
{
    EACH(const char, range, ranges)
        if (strchr(range, ':'))
            spec_problem(spec, object, key, "%s's firewall takes no IPv6 range, such as %s", vendor,
                         range);
}

void rest_check_ipv4(struct spec *spec, const struct cluster_spec *cluster, const char *vendor)
{
    ranges_check(spec, cluster->ssh, "from", cluster->ssh->from, vendor);
    EACH(const struct port_spec, port, cluster->ports)
        ranges_check(spec, cluster, "ports", port->from, vendor);
}

void rest_check_one_volume(const struct provider *provider, struct spec *spec,
                           const struct cluster_spec *cluster, const struct candidate *candidate)
{
    rest_check(provider, spec, cluster, candidate);
    if (candidate->volumes && json_object_object_length(candidate->volumes) > 1)
        spec_problem(spec, candidate, "volumes", "provider %s mounts only one volume on a node",
                     provider->name);
}
