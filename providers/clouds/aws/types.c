#include "providers/clouds/aws/types.h"

/* Name, GPU, how many, MiB each, EFA cards, and the us-east-1 list price of January 2026. */
const struct aws_type aws_types[] = {
    { "g4dn.xlarge", "T4", 1, 16384, 0, 526000 },
    { "g4dn.2xlarge", "T4", 1, 16384, 0, 752000 },
    { "g4dn.4xlarge", "T4", 1, 16384, 0, 1204000 },
    { "g4dn.8xlarge", "T4", 1, 16384, 1, 2176000 },
    { "g4dn.12xlarge", "T4", 4, 16384, 1, 3912000 },
    { "g4dn.16xlarge", "T4", 1, 16384, 1, 4352000 },
    { "g4dn.metal", "T4", 8, 16384, 1, 7824000 },
    { "g5.xlarge", "A10G", 1, 22888, 0, 1006000 },
    { "g5.2xlarge", "A10G", 1, 22888, 0, 1212000 },
    { "g5.4xlarge", "A10G", 1, 22888, 0, 1624000 },
    { "g5.8xlarge", "A10G", 1, 22888, 1, 2448000 },
    { "g5.12xlarge", "A10G", 4, 22888, 1, 5672000 },
    { "g5.16xlarge", "A10G", 1, 22888, 1, 4096000 },
    { "g5.24xlarge", "A10G", 4, 22888, 1, 8144000 },
    { "g5.48xlarge", "A10G", 8, 22888, 1, 16288000 },
    { "g5g.xlarge", "T4g", 1, 16384, 0, 420000 },
    { "g5g.2xlarge", "T4g", 1, 16384, 0, 556000 },
    { "g5g.4xlarge", "T4g", 1, 16384, 0, 828000 },
    { "g5g.8xlarge", "T4g", 1, 16384, 0, 1372000 },
    { "g5g.16xlarge", "T4g", 2, 16384, 0, 2744000 },
    { "g5g.metal", "T4g", 2, 16384, 0, 2744000 },
    { "g6.xlarge", "L4", 1, 22888, 0, 804800 },
    { "g6.2xlarge", "L4", 1, 22888, 0, 977600 },
    { "g6.4xlarge", "L4", 1, 22888, 0, 1323200 },
    { "g6.8xlarge", "L4", 1, 22888, 1, 2014400 },
    { "g6.12xlarge", "L4", 4, 22888, 1, 4601600 },
    { "g6.16xlarge", "L4", 1, 22888, 1, 3396800 },
    { "g6.24xlarge", "L4", 4, 22888, 1, 6675200 },
    { "g6.48xlarge", "L4", 8, 22888, 1, 13350400 },
    { "g6e.xlarge", "L40S", 1, 45776, 0, 1861000 },
    { "g6e.2xlarge", "L40S", 1, 45776, 0, 2242080 },
    { "g6e.4xlarge", "L40S", 1, 45776, 0, 3004240 },
    { "g6e.8xlarge", "L40S", 1, 45776, 1, 4528560 },
    { "g6e.12xlarge", "L40S", 4, 45776, 1, 10492640 },
    { "g6e.16xlarge", "L40S", 1, 45776, 1, 7577190 },
    { "g6e.24xlarge", "L40S", 4, 45776, 2, 15065590 },
    { "g6e.48xlarge", "L40S", 8, 45776, 4, 30131180 },
    { "g7.2xlarge", "RTX PRO 4500", 1, 32768, 0, PRICE_UNKNOWN },
    { "g7.4xlarge", "RTX PRO 4500", 1, 32768, 0, PRICE_UNKNOWN },
    { "g7.8xlarge", "RTX PRO 4500", 1, 32768, 1, PRICE_UNKNOWN },
    { "g7.12xlarge", "RTX PRO 4500", 2, 32768, 1, PRICE_UNKNOWN },
    { "g7.24xlarge", "RTX PRO 4500", 4, 32768, 1, PRICE_UNKNOWN },
    { "g7.48xlarge", "RTX PRO 4500", 8, 32768, 2, PRICE_UNKNOWN },
    { "g7e.2xlarge", "RTX PRO 6000", 1, 98304, 0, 3363120 },
    { "g7e.4xlarge", "RTX PRO 6000", 1, 98304, 0, 3998160 },
    { "g7e.8xlarge", "RTX PRO 6000", 1, 98304, 1, 5268240 },
    { "g7e.12xlarge", "RTX PRO 6000", 2, 98304, 1, 8286080 },
    { "g7e.24xlarge", "RTX PRO 6000", 4, 98304, 2, 16572160 },
    { "g7e.48xlarge", "RTX PRO 6000", 8, 98304, 4, 33144320 },
    { "gr6.4xlarge", "L4", 1, 22888, 0, 1539200 },
    { "gr6.8xlarge", "L4", 1, 22888, 1, 2446400 },
    { "p3dn.24xlarge", "V100", 8, 32768, 1, 31212000, AWS_CLOSED_DRIVER },
    { "p4d.24xlarge", "A100", 8, 40960, 4, 21957642 },
    { "p4de.24xlarge", "A100", 8, 81920, 4, 27447050 },
    { "p5.4xlarge", "H100", 1, 81920, 1, 6880000 },
    { "p5.48xlarge", "H100", 8, 81920, 32, 55040000, AWS_EFA_ADDRESS_ON_FOURTHS },
    { "p5e.48xlarge", "H200", 8, 144384, 32, PRICE_UNKNOWN },
    { "p5en.48xlarge", "H200", 8, 144384, 16, 63296000 },
    { "p6-b200.48xlarge", "B200", 8, 183359, 8, 113932800 },
    { "p6-b300.48xlarge", "B300", 8, 275040, 16, PRICE_UNKNOWN, AWS_EFA_AFTER_FIRST_CARD },
    { 0 },
};

const struct aws_type *aws_type_find(const char *name)
{
    for (const struct aws_type *type = aws_types; type->name; type++)
        if (str_equal(type->name, name))
            return type;
    return NULL;
}

/* A g after the generation marks Graviton, as in m7gd and g5g. */
const char *aws_type_processor(const char *name)
{
    return g_regex_match_simple("^(a1\\.|[a-z]+[0-9]+g|p6e-gb)", name, G_REGEX_RAW, 0) ? "arm64"
                                                                                       : "x86_64";
}

bool aws_type_matches(const struct aws_type *type, const struct gpu_request *request)
{
    /* Software that was built for one processor is not handed another for being cheaper. */
    if (!request->model && !str_equal(aws_type_processor(type->name), "x86_64"))
        return false;
    return gpu_request_accepts(request, type->gpu, type->gpu_memory_mib, type->gpu_count);
}

bool aws_type_has_fabric(const struct aws_type *type, const struct candidate *candidate)
{
    return candidate->fabric == FABRIC_NONE || (type && type->efa_cards > 0);
}

bool aws_type_has_driver(const struct aws_type *type, const struct candidate *candidate)
{
    return candidate->image || !type || type->quirk != AWS_CLOSED_DRIVER;
}

void aws_type_describe(struct offer *offer, const char *name)
{
    const struct aws_type *type = aws_type_find(name);

    str_set(&offer->instance_type, name);
    offer->price_microusd = type ? type->price_microusd : PRICE_UNKNOWN;
    offer->price_estimated = offer->price_microusd != PRICE_UNKNOWN;
    if (!type)
        return;
    str_set(&offer->gpu, type->gpu);
    offer->gpu_count = type->gpu_count;
    offer->gpu_memory_mib = type->gpu_memory_mib;
}
