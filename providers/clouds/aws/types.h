/*
 * types.h - the instance types that have whole NVIDIA GPUs.
 *
 * The table is built in, so that a file can be checked offline and a listing needs no second
 * request. A type that is not in it can still be launched by name; its struct is then NULL.
 */
#pragma once

#include "providers/clouds/model.h"
#include "spec/cluster.h"

enum aws_quirk {
    AWS_NO_QUIRK,
    AWS_EFA_ADDRESS_ON_FOURTHS, /* every fourth card carries IP as well */
    AWS_EFA_AFTER_FIRST_CARD,   /* card 0 has no EFA, and is not counted */
    AWS_CLOSED_DRIVER,          /* older than NVIDIA's open driver, which the default image has */
};

struct aws_type {
    const char *name;
    const char *gpu;
    int gpu_count;
    int gpu_memory_mib;
    int efa_cards;
    int price_microusd;
    enum aws_quirk quirk;
};

/* Ends in a row of zeros. */
extern const struct aws_type aws_types[];

const struct aws_type *aws_type_find(const char *name);
/* In AWS's words: x86_64 or arm64. */
const char *aws_type_processor(const char *name);
bool aws_type_matches(const struct aws_type *type, const struct gpu_request *request);
/* Whether it has the fabric that the candidate asks for, and a driver in the image it would get. */
bool aws_type_has_fabric(const struct aws_type *type, const struct candidate *candidate);
bool aws_type_has_driver(const struct aws_type *type, const struct candidate *candidate);
/* Gives an offer its type, its GPUs and an estimate of its price. */
void aws_type_describe(struct offer *offer, const char *name);
