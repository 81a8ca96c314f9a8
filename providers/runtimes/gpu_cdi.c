/*
 * gpu_cdi.c - GPUs as a Container Device Interface file describes them.
 *
 * 1. The last file of NVIDIA's kind is the one that counts, so /var/run/cdi wins over /etc/cdi.
 * 2. Devices with the same nodes are one GPU under several names, and `all` is none.
 * 3. No hook runs. NVIDIA's are replaced by how gpu.c binds libraries, and any other is refused.
 */
#include "base/file.h"
#include "providers/runtimes/gpu_edits.h"
#include "spec/document.h"

#define KIND "nvidia.com/gpu"
#define FILE_BYTES_MAX MIB(4)

static const char *const directories[] = { "/etc/cdi", "/var/run/cdi" };
static const char *const needless_hooks[] = {
    "create-symlinks",
    "update-ldcache",
    "chmod",
    "enable-cuda-compat",
    "disable-device-node-modification",
    "update-application-profile",
    NULL,
};
static const char *const bind_options[] = { "ro",    "rw",     "bind",    "rbind",    "nosuid",
                                            "nodev", "noexec", "private", "rprivate", NULL };

struct reading {
    const char *prefix, *path;
    struct edits *edits;
};

static void refuse(const struct reading *reading, const char *what, const char *name)
{
    error_set(&reading->edits->problem, ERR_UNAVAILABLE,
              "%s: a sandbox cannot be given the %s %s; remove it from the file", reading->path,
              what, name ? name : "that has no name");
}

static bool path_is_sound(const char *path)
{
    return path && *path == '/' && !strstr(path, "/..");
}

static void env_read(const struct reading *reading, json_object *item)
{
    const char *entry = json_object_get_string(item);

    if (strchr(entry, '='))
        g_ptr_array_add(reading->edits->env, g_strdup(entry));
    else
        refuse(reading, "variable", entry);
}

static void node_read(const struct reading *reading, json_object *node)
{
    const char *dest = json_get_string(node, "path"), *source = json_get_string(node, "hostPath");
    const char *permissions = json_get_string(node, "permissions");

    source = source ? source : dest;
    if (!path_is_sound(dest) || !path_is_sound(source))
        refuse(reading, "device node", dest);
    else if (permissions && !(strchr(permissions, 'r') && strchr(permissions, 'w')))
        refuse(reading, "narrowed permissions of", dest);
    else
        edits_device(reading->edits, reading->prefix, source, dest);
}

static bool is_library(const char *path)
{
    return g_pattern_match_simple("lib*.so*", basename(path)) && !strstr(path, "/lib32/") &&
           !strstr(path, "/i386-linux-gnu/");
}

static void mount_read(const struct reading *reading, json_object *mount)
{
    const char *source = json_get_string(mount, "hostPath");
    const char *dest = json_get_string(mount, "containerPath");
    const char *type = json_get_string(mount, "type");
    g_autofree char *directory = g_path_get_dirname(dest ? dest : "");
    bool writable = true;

    EACH_JSON(item, json_get(mount, "options")) {
        const char *option = json_object_get_string(item);

        if (!g_strv_contains(bind_options, option))
            refuse(reading, "mount option", option);
        writable = writable && !str_equal(option, "ro");
    }
    if (!path_is_sound(source) || !path_is_sound(dest) ||
        (type && !str_equal(type, "bind") && !str_equal(type, "none")))
        refuse(reading, "mount", dest);
    else if (is_library(source))
        g_ptr_array_add(reading->edits->libraries, g_strconcat(reading->prefix, source, NULL));
    else if (g_str_has_suffix(directory, "bin"))
        edits_program(reading->edits, reading->prefix, source);
    else
        edits_bind(reading->edits, reading->prefix, source, dest)->writable = writable;
}

/* `nvidia-cdi-hook NAME`, or in older files `nvidia-ctk hook NAME`. */
static void hook_read(const struct reading *reading, json_object *hook)
{
    json_object *args = json_get(hook, "args");
    const char *path = json_get_string(hook, "path");
    const char *name = json_object_get_string(json_at(args, 1));

    if (str_equal(name, "hook"))
        name = json_object_get_string(json_at(args, 2));
    if (!path || !g_str_has_prefix(basename(path), "nvidia-c") || !name)
        refuse(reading, "hook", path);
    else if (!g_strv_contains(needless_hooks, name))
        refuse(reading, "hook", name);
}

/* NVIDIA lists those of /dev/dri, which CUDA does not use. gpu.c checks the nodes that it does. */
static void group_read(const struct reading *reading, json_object *group)
{
}

static const struct {
    const char *key;
    void (*read)(const struct reading *reading, json_object *item);
} readers[] = {
    { "env", env_read },    { "deviceNodes", node_read },     { "mounts", mount_read },
    { "hooks", hook_read }, { "additionalGids", group_read },
};

static void edits_read(const struct reading *reading, json_object *parent)
{
    json_object_object_foreach(json_get_object(parent, "containerEdits"), key, list) {
        size_t i = 0;

        while (i < G_N_ELEMENTS(readers) && !str_equal(readers[i].key, key))
            i++;
        if (!list)
            continue;
        if (i == G_N_ELEMENTS(readers) || !json_object_is_type(list, json_type_array)) {
            refuse(reading, "edit", key);
            continue;
        }
        EACH_JSON(item, list)
            readers[i].read(reading, item);
    }
}

/* The nodes that tell one GPU, or one MIG slice of it, from another. The caller frees it. */
static char *gpu_nodes(const struct gpus *gpus, const struct edits *gpu)
{
    g_autoptr(GPtrArray) nodes = g_ptr_array_new();

    EACH(const struct bind, bind, gpu->binds)
        if (bind->device && g_regex_match_simple("/nvidia(-cap)?\\d+$", bind->source, 0, 0))
            g_ptr_array_add(nodes, bind->source + strlen(gpus->prefix));
    g_ptr_array_sort(nodes, string_compare);
    g_ptr_array_add(nodes, NULL);
    return g_strjoinv(" ", (char **)nodes->pdata);
}

static void devices_read(struct gpus *gpus, const char *path, json_object *devices)
{
    g_autoptr(GHashTable) seen = g_hash_table_new_full(g_str_hash, g_str_equal, g_free, NULL);

    EACH_JSON(device, devices) {
        AUTO(edits) gpu = edits_new(json_get_string(device, "name"));
        g_autofree char *nodes = NULL, *address = NULL;
        struct edits *same;

        if (!gpu->name || str_equal(gpu->name, "all"))
            continue;
        edits_read(&(struct reading){ gpus->prefix, path, gpu }, device);
        nodes = gpu_nodes(gpus, gpu);
        address = gpu_address(gpus->prefix, nodes);
        same = g_hash_table_lookup(seen, nodes);
        if (address)
            str_set(&gpu->name, address);
        /* A UUID is longer than an index, and lasts longer. */
        if (same && strlen(gpu->name) > strlen(same->name))
            str_set(&same->name, gpu->name);
        if (same)
            continue;
        g_hash_table_insert(seen, g_steal_pointer(&nodes), gpu);
        g_ptr_array_add(gpus->each, g_steal_pointer(&gpu));
    }
}

static json_object *value_to_json(const struct value *value)
{
    json_object *json;

    if (value->kind == VALUE_TEXT)
        return json_object_new_string(value->text);
    if (!value->items)
        return NULL;
    json = value->kind == VALUE_LIST ? json_object_new_array() : json_object_new_object();
    for (guint i = 0; i < value->items->len; i++) {
        const struct value *item = value->items->pdata[i];

        if (value->kind == VALUE_LIST)
            json_object_array_add(json, value_to_json(item));
        else if (++i < value->items->len && item->text)
            json_set(json, item->text, value_to_json(value->items->pdata[i]));
    }
    return json;
}

static json_object *yaml_read(const char *path, const char *text, struct error *err)
{
    struct source *source = source_new(path, g_string_new(text), 0);
    g_autoptr(GPtrArray) whole = g_ptr_array_new_with_free_func(value_free);
    g_autoptr(GPtrArray) damaged = g_ptr_array_new_with_free_func(value_free);
    struct problems problems = { 0 };
    json_object *json = NULL;

    if (documents_parse(&(struct documents){ whole, damaged }, source, &problems) &&
        !problems.count && whole->len)
        json = value_to_json(whole->pdata[0]);
    if (!json)
        error_set(err, ERR_INVALID, "%s", problems.count ? problems_first(&problems) : "empty");
    problems_done(&problems);
    source_free(source);
    return json;
}

/* Leaves NULL for a file that is not about NVIDIA's GPUs, even a broken one. */
static bool file_parse(const char *path, json_object **json, struct error *err)
{
    g_autoptr(GString) text = g_string_new(NULL);
    bool is_json = g_str_has_suffix(path, ".json");
    struct error unreadable = { 0 };

    if ((!is_json && !g_str_has_suffix(path, ".yaml")) ||
        !file_read(path, FILE_BYTES_MAX, text, &unreadable) || !strstr(text->str, "nvidia.com"))
        return true;
    *json = is_json ? json_parse(text->str, -1, err) : yaml_read(path, text->str, err);
    if (!*json)
        return error_set(err, ERR_UNAVAILABLE,
                         "%s: %s; write it again with `nvidia-ctk cdi generate`", path, err->text);
    if (!str_equal(json_get_string(*json, "kind"), KIND))
        g_clear_pointer(json, json_object_put);
    return true;
}

bool gpus_read_cdi(struct gpus *gpus, struct error *err)
{
    for (size_t i = G_N_ELEMENTS(directories); i-- > 0;) {
        g_autofree char *directory = g_strconcat(gpus->prefix, directories[i], NULL);
        g_autoptr(GPtrArray) paths = paths_matching("", directory, "*");

        for (guint j = paths->len; j-- > 0;) {
            g_autoptr(json_object) json = NULL;

            if (!file_parse(paths->pdata[j], &json, err))
                return false;
            devices_read(gpus, paths->pdata[j], json_get(json, "devices"));
            if (!gpus->each->len)
                continue;
            edits_read(&(struct reading){ gpus->prefix, paths->pdata[j], gpus->shared }, json);
            return true;
        }
    }
    return true;
}
