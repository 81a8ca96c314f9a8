/*
 * nebius.h - what the files of the Nebius adapter share.
 *
 * 1. A project lies in one region, and each region has one project here.
 * 2. An offer's type is PLATFORM/PRESET, and its zone is its InfiniBand fabric, if it asks for one.
 */
#pragma once

#include "providers/clouds/rest/rest.h"

#define NEBIUS_RULE_ITEMS_MAX 8 /* ports, and likewise sources */

struct nebius_spec {
    struct provider_spec base;
    char *credentials_file;
    char *token_endpoint;
    char *tenant;
    GPtrArray *projects;
};

/* Each region, to its project's id. */
static inline json_object *nebius_projects(const struct cloud_call *call)
{
    return json_get_object(rest_session(call)->facts, "projects");
}

static inline const char *nebius_project(const struct cloud_call *call, const char *region)
{
    return region ? json_get_string(nebius_projects(call), region) : NULL;
}

extern const struct rest_paging nebius_paging;
extern const cloud_stage nebius_login[], nebius_offers[], nebius_prepare[], nebius_cleanup[];
extern const struct rest_side nebius_sides[];

/* The region of a resource's project, or NULL. */
const char *nebius_region(const struct cloud_call *call, json_object *item);
/* Lists a collection under a parent. */
void nebius_list(struct cloud_call *call, const char *collection, const char *parent,
                 rest_reader read, const void *arg);
/* The same under every project. */
void nebius_list_all(struct cloud_call *call, const char *collection, rest_reader read,
                     const void *arg);
/* Of what was noted under a key, that with this name or id in a region, or with NULL in any. */
json_object *nebius_find(const struct cloud_call *call, const char *key, const char *name,
                         const char *region);

/* The catalogue's spelling of a platform's GPU. */
const char *nebius_gpu(const char *platform);
/* The part of an instance's spec that decides its price. The caller puts it. */
json_object *nebius_resources(const struct offer *offer);
/* The last two stages of CLOUD_LIST. */
bool nebius_sides_list(struct cloud_call *call, struct error *err);
bool nebius_rules_list(struct cloud_call *call, struct error *err);
