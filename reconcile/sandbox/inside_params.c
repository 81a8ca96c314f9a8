#include "reconcile/sandbox/inside_params.h"

static bool member_check(const struct param *table, const char *name, json_object *value,
                         struct error *err)
{
    while (table->name && !str_equal(table->name, name))
        table++;
    if (!table->name)
        return str_equal(name, "role") || error_set(err, ERR_INVALID, "unknown param `%s`", name);
    if (!json_object_is_type(value, table->type))
        return error_set(err, ERR_INVALID, "%s must be of type %s", name,
                         json_type_to_name(table->type));
    return table->type != json_type_string || table->bytes ||
           strlen(json_object_get_string(value)) == (size_t)json_object_get_string_len(value) ||
           error_set(err, ERR_INVALID, "%s must be text without NUL", name);
}

static bool members_check(json_object *params, const struct param *table, struct error *err)
{
    for (const struct param *param = table; param->name; param++)
        if (param->needed && !json_get(params, param->name))
            return error_set(err, ERR_INVALID, "%s is needed", param->name);
    if (!json_object_is_type(params, json_type_object))
        return !params || error_set(err, ERR_INVALID, "the params must be an object");
    json_object_object_foreach(params, name, value)
        if (!member_check(table, name, value, err))
            return false;
    return true;
}

bool inside_params_check(struct call *call, const struct param *table)
{
    struct error err = { 0 };

    if (members_check(call->params, table, &err))
        return true;
    call_fail(call, &err);
    return false;
}
