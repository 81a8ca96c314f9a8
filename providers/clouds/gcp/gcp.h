/*
 * gcp.h - what the files of the Google Compute Engine adapter share.
 */
#pragma once

#include "providers/clouds/rest/rest.h"

#define GCP_PROJECT "/projects/{project}"
#define GCP_SCOPE "https://www.googleapis.com/auth/cloud-platform"

struct gcp_spec {
    struct provider_spec base;
    char *project;
    char *token_endpoint;
    char *billing_endpoint;
};

/* A series of machines with GPUs. The catalogue prices its parts under these names. */
struct gcp_series {
    const char *pattern; /* of its types */
    const char *machine_sku, *gpu_sku;
    bool scarce; /* sold only as spot or from a reservation */
    bool hyperdisk;
    bool roce;
};

static inline const struct gcp_spec *gcp_spec(const struct cloud_call *call)
{
    return (const struct gcp_spec *)call->provider->spec;
}

/* The name at the end of the reference at a path, or NULL. */
static inline const char *gcp_name(json_object *item, const char *path)
{
    const char *link = json_path_text(item, path), *slash = link ? strrchr(link, '/') : NULL;

    return slash ? slash + 1 : link;
}

/* The caller frees it. */
static inline char *gcp_zone_region(const char *zone)
{
    const char *dash = zone ? strrchr(zone, '-') : NULL;

    return dash ? g_strndup(zone, dash - zone) : NULL;
}

extern const struct rest_paging gcp_paging;
extern const cloud_stage gcp_login[], gcp_offers[], gcp_prepare[];
extern const struct rest_side gcp_sides[];

/* Never NULL: a type of no known series gets a row of zeros. */
const struct gcp_series *gcp_series(const char *type);
/* The network tags by which firewalls know the call's nodes. */
json_object *gcp_network_tags(const struct cloud_call *call);
