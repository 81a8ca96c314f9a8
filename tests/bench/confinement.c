/*
 * Prints what confines a sandbox, so that the peers can be given the same: `filter` is the compiled
 * system-call filter, and `paths` the masked and read-only paths as an OCI configuration has them.
 */
#include <stdio.h>

#include "base/json.h"
#include "base/log.h"
#include "providers/runtimes/confine.h"

static json_object *paths_to_json(const char *const *paths)
{
    json_object *array = json_object_new_array();

    for (; *paths; paths++)
        json_object_array_add(array, json_object_new_string(*paths));
    return array;
}

static bool paths_print(void)
{
    g_autoptr(json_object) paths = json_object_new_object();

    json_set(paths, "maskedPaths", paths_to_json(confine_masked_paths));
    json_set(paths, "readonlyPaths", paths_to_json(confine_readonly_paths));
    return puts(json_text(paths)) >= 0;
}

static bool filter_print(void)
{
    struct sock_fprog filter;
    struct error err = { 0 };

    if (confine_filter(&filter, &err))
        return fwrite(filter.filter, sizeof *filter.filter, filter.len, stdout) == filter.len;
    log_error("%s", err.text);
    return false;
}

int main(int argc, char **argv)
{
    return !(argc == 2 && (str_equal(argv[1], "filter") ? filter_print() : paths_print()));
}
