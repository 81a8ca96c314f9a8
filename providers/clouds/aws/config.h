/*
 * config.h - what the provider's settings, the environment and AWS's two shared files say.
 */
#pragma once

#include "providers/clouds/cloud.h"

struct aws_spec {
    struct provider_spec provider;
    char *profile;
};

enum aws_service {
    AWS_EC2,
    AWS_STS,
    AWS_PRICING,
    AWS_SERVICE_COUNT,
};

/* As it is signed, and as the shared files spell it. */
const char *aws_service_name(enum aws_service service);

enum aws_file {
    AWS_FILE_CREDENTIALS = 1 << 0,
    AWS_FILE_CONFIG = 1 << 1,
    AWS_FILE_EITHER = AWS_FILE_CREDENTIALS | AWS_FILE_CONFIG,
};

struct aws_config {
    const struct aws_spec *spec;
    const char *profile;
    struct error err; /* a file that could not be read, and so counts as empty */
    GKeyFile *credentials;
    GKeyFile *config;
    GStringChunk *strings;
};

/* The strings that are got from it live as long as it does. */
struct aws_config *aws_config_new(const struct provider *provider);
void aws_config_free(struct aws_config *config);
DEFINE_AUTO(aws_config)

/* An empty value counts as none, in both. */
const char *aws_config_variable(const struct aws_config *config, const char *name);
const char *aws_config_get(const struct aws_config *config, enum aws_file files,
                           const char *profile, const char *key);
/* Whether the variable is "true". */
bool aws_config_flag(const struct aws_config *config, const char *name);
bool aws_config_has_profile(const struct aws_config *config, const char *profile);

/* The user's usual region, else the fallback, else us-east-1. */
const char *aws_config_region(const struct aws_config *config, const char *fallback);
/* NULL for the vendor's own. Once EC2 is elsewhere, no service is the vendor's. */
const char *aws_config_endpoint(const struct aws_config *config, enum aws_service service);

/* Whether the name has a region's form, and so can be part of a host name. */
bool aws_region_valid(const char *region);
/* The region that a zone's name begins with, or NULL if it is no such name. The caller frees it. */
char *aws_zone_region(const char *zone);
