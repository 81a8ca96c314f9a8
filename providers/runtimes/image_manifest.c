#include "providers/runtimes/image_manifest.h"

#include "providers/runtimes/image_hash.h"

enum fit {
    FIT_NONE,
    FIT_NEWER_PROCESSORS,
    FIT_ALL
};

static const char *architecture_of(const char *machine)
{
    if (str_equal(machine, "x86_64"))
        return "amd64";
    return str_equal(machine, "aarch64") ? "arm64" : machine;
}

static const char *member_text(const json_object *platform, const char *key)
{
    const char *stated = json_get_string(platform, key);

    return stated ? stated : "";
}

/* What is not stated fits. */
static bool member_fits(const json_object *platform, const char *key, const char *wanted)
{
    const char *stated = member_text(platform, key);

    return !*stated || str_equal(architecture_of(stated), wanted);
}

static bool platform_fits(const json_object *platform, const char *machine)
{
    return member_fits(platform, "os", "linux") &&
           member_fits(platform, "architecture", architecture_of(machine));
}

static enum fit descriptor_fit(const json_object *descriptor, const char *machine)
{
    const json_object *platform = json_get(descriptor, "platform");
    const char *artifact = json_get_string(descriptor, "artifactType");

    /* Attestations and signatures lie beside the images. An image may name its config's type. */
    if (json_get(json_get(descriptor, "annotations"), "vnd.docker.reference.type") ||
        (artifact && !strstr(artifact, ".image.")) || !platform_fits(platform, machine))
        return FIT_NONE;
    return member_fits(platform, "variant", str_equal(machine, "aarch64") ? "v8" : "v1")
               ? FIT_ALL
               : FIT_NEWER_PROCESSORS;
}

bool document_is_index(const json_object *document)
{
    return json_get(document, "manifests") != NULL;
}

json_object *index_choose(const json_object *index, const char *machine, bool strict,
                          struct error *err)
{
    enum fit best = FIT_NONE;
    json_object *chosen = NULL;
    bool several = false;

    EACH_JSON(descriptor, json_get(index, "manifests")) {
        enum fit fit = descriptor_fit(descriptor, machine);

        if (fit > best) {
            best = fit;
            chosen = descriptor;
            several = false;
        } else if (chosen && fit == best) {
            several |= !str_equal(json_get_string(descriptor, "digest"),
                                  json_get_string(chosen, "digest"));
        }
    }
    if (!chosen)
        error_set(err, ERR_INVALID, "it has no image for linux/%s", architecture_of(machine));
    else if (several && strict)
        error_set(err, ERR_INVALID, SEVERAL_IMAGES);
    else if (digest_check(json_get_string(chosen, "digest"), err))
        return chosen;
    return NULL;
}

static bool descriptor_check(const json_object *descriptor, struct error *err)
{
    return digest_check(json_get_string(descriptor, "digest"), err) &&
           ((json_get(descriptor, "size") && json_get_int(descriptor, "size") >= 0) ||
            error_set(err, ERR_INVALID, "its manifest gives a blob no size"));
}

bool layers_check_count(size_t count, struct error *err)
{
    return count <= IMAGE_LAYERS_MAX ||
           error_set(err, ERR_INVALID, "it has %zu layers, and the limit is %d", count,
                     IMAGE_LAYERS_MAX);
}

bool manifest_check(const json_object *manifest, struct error *err)
{
    const json_object *layers = json_get(manifest, "layers"),
                      *config = json_get(manifest, "config");

    if (json_get_int(manifest, "schemaVersion") != 2 || !config)
        return error_set(err, ERR_INVALID, "it has no image manifest of schema version 2");
    if (json_get_int(config, "size") > IMAGE_DOCUMENT_BYTES_MAX)
        return error_set(err, ERR_INVALID, "its configuration is larger than the limit of 4 MiB");
    if (!layers_check_count(json_length(layers), err))
        return false;
    for (size_t i = 0; i < json_length(layers); i++)
        if (!descriptor_check(json_at(layers, i), err))
            return false;
    return descriptor_check(config, err);
}

const char *config_diff_id(const json_object *config, size_t layer)
{
    return json_object_get_string(json_at(json_get(json_get(config, "rootfs"), "diff_ids"), layer));
}

bool config_check(const json_object *config, const char *machine, size_t layers, struct error *err)
{
    const json_object *rootfs = json_get(config, "rootfs");

    if (!rootfs)
        return error_set(err, ERR_INVALID, "it is not a container image");
    if (!platform_fits(config, machine))
        return error_set(err, ERR_INVALID, "it is for %s/%s, and the node needs linux/%s",
                         member_text(config, "os"), member_text(config, "architecture"),
                         architecture_of(machine));
    if (json_length(json_get(rootfs, "diff_ids")) != layers)
        return error_set(err, ERR_INVALID, "its manifest and configuration list different layers");
    for (size_t i = 0; i < layers; i++)
        if (!digest_check(config_diff_id(config, i), err))
            return false;
    return true;
}

char *blob_name(const char *digest)
{
    return g_strdelimit(g_strconcat("blobs/", digest, NULL), ":", '/');
}
