#include "providers/runtimes/image_source.h"

#include <sys/utsname.h>

#include "providers/runtimes/image_hash.h"
#include "providers/runtimes/image_layers.h"
#include "providers/runtimes/image_manifest.h"

struct source {
    struct store *store;
    struct utsname system;
    /* At most one of these is set: a layout's index.json, or Docker's manifest.json. */
    json_object *index, *saved;
    json_object *manifest, *config;
    struct layer layers[IMAGE_LAYERS_MAX];
    size_t count;
};

static void source_free(struct source *source)
{
    if (!source)
        return;
    store_free(source->store);
    json_object_put(source->index);
    json_object_put(source->saved);
    json_object_put(source->manifest);
    json_object_put(source->config);
    g_free(source);
}

DEFINE_AUTO(source)

/* The digest may be NULL. */
static json_object *document_read(struct store *store, const char *name, const char *digest,
                                  struct error *err)
{
    g_autoptr(GBytes) text = store_read(store, name, err);
    json_object *document = NULL;
    const char *data;
    size_t length;

    if (!text)
        return NULL;
    data = g_bytes_get_data(text, &length);
    if (!digest || digest_verify(digest, data, length, err))
        document = json_parse(data, (gssize)length, err);
    if (!document)
        error_prefix(err, "%.200s", name);
    return document;
}

static json_object *blob_read(struct store *store, const json_object *descriptor, struct error *err)
{
    const char *digest = json_get_string(descriptor, "digest");
    g_autofree char *name = blob_name(digest);

    return document_read(store, name, digest, err);
}

static bool source_recognise(struct source *source, struct error *err)
{
    struct error absent = { 0 };
    bool layout = store_find(source->store, "oci-layout", &absent);
    g_autoptr(json_object) saved = NULL;

    if (layout && !(source->index = document_read(source->store, "index.json", NULL, err)))
        return false;
    /* Docker writes both, but leaves an image that has no tag out of the index. */
    if (json_length(json_get(source->index, "manifests")))
        return true;
    saved = document_read(source->store, "manifest.json", NULL, &absent);
    if (json_get_string(json_at(saved, 0), "Config")) {
        g_clear_pointer(&source->index, json_release);
        source->saved = g_steal_pointer(&saved);
    } else if (!layout && store_find(source->store, "repositories", &(struct error){ 0 })) {
        return error_set(err, ERR_INVALID, "it is a Docker archive with no usable manifest.json");
    }
    return true;
}

static struct source *source_open(const char *path, struct error *err)
{
    AUTO(source) source = g_new0(struct source, 1);

    uname(&source->system);
    source->store = store_open(path, err);
    return source->store && source_recognise(source, err) ? g_steal_pointer(&source) : NULL;
}

static bool layout_find_manifest(struct source *source, struct error *err)
{
    source->manifest = json_object_get(source->index);
    for (int depth = 0; depth == 0 || document_is_index(source->manifest); depth++) {
        g_autoptr(json_object) index = g_steal_pointer(&source->manifest);
        const json_object *chosen = index_choose(index, source->system.machine, depth == 0, err);

        if (depth == IMAGE_INDEXES_MAX)
            return error_set(err, ERR_INVALID, TOO_MANY_INDEXES);
        if (!chosen || !(source->manifest = blob_read(source->store, chosen, err)))
            return false;
    }
    return manifest_check(source->manifest, err);
}

static bool layout_read(struct source *source, struct error *err)
{
    if (!layout_find_manifest(source, err) ||
        !(source->config = blob_read(source->store, json_get(source->manifest, "config"), err)))
        return false;
    EACH_JSON(descriptor, json_get(source->manifest, "layers")) {
        struct layer *layer = &source->layers[source->count++];
        g_autofree char *name = blob_name(json_get_string(descriptor, "digest"));

        layer->digest = json_get_string(descriptor, "digest");
        if (!(layer->file = store_find(source->store, name, err)))
            return false;
        if (layer->file->size != json_get_int(descriptor, "size"))
            return error_set(err, ERR_INVALID, "%s: it is damaged: its size is not as listed",
                             name);
    }
    return true;
}

/* Docker names a configuration by its digest: HEX.json, sha256:HEX or blobs/sha256/HEX. */
static char *name_digest(const char *name)
{
    g_autofree char *base = g_path_get_basename(name);
    const char *hex = g_str_has_prefix(base, "sha256:") ? base + strlen("sha256:") : base;
    g_autofree char *digest = g_strdup_printf("sha256:%.*s", (int)strcspn(hex, "."), hex);

    return digest_check(digest, &(struct error){ 0 }) ? g_steal_pointer(&digest) : NULL;
}

static bool saved_read(struct source *source, struct error *err)
{
    const json_object *image = json_at(source->saved, 0), *names = json_get(image, "Layers");
    const char *config = json_get_string(image, "Config");
    g_autofree char *digest = name_digest(config);

    EACH_JSON(other, source->saved)
        if (!str_equal(json_get_string(other, "Config"), config))
            return error_set(err, ERR_INVALID, SEVERAL_IMAGES);
    if (!layers_check_count(json_length(names), err) ||
        !(source->config = document_read(source->store, config, digest, err)))
        return false;
    EACH_JSON(name, names)
        if (!(source->layers[source->count++].file =
                  store_find(source->store, json_object_get_string(name), err)))
            return false;
    return true;
}

json_object *source_unpack(const char *path, struct tree *tree, const char *scratch,
                           struct error *err)
{
    AUTO(source) source = source_open(path, err);

    if (!source)
        return NULL;
    if (!source->index && !source->saved)
        return store_unpack(source->store, tree, err) ? json_object_new_object() : NULL;
    if (!(source->index ? layout_read : saved_read)(source, err) ||
        !config_check(source->config, source->system.machine, source->count, err))
        return NULL;
    for (size_t i = 0; i < source->count; i++)
        source->layers[i].diff_id = config_diff_id(source->config, i);
    if (!layers_unpack(source->store, source->layers, source->count, tree, scratch, err))
        return NULL;
    return json_get(source->config, "config") ? json_object_get(json_get(source->config, "config"))
                                              : json_object_new_object();
}

/* It is the same on every machine, so it cannot be that of the image which this one would choose.
 */
bool source_image_digest(const char *path, char **digest, struct error *err)
{
    AUTO(source) source = source_open(path, err);
    AUTO(hash) hash = hash_new(NULL);

    *digest = NULL;
    if (!source || (source->saved && !saved_read(source, err)))
        return false;
    if (source->saved)
        hash_add_text(hash, "%s", json_text(source->config));
    EACH_JSON(descriptor, json_get(source->index, "manifests"))
        hash_add_text(hash, "%s %s", json_text(json_get(descriptor, "digest")),
                      json_text(json_get(descriptor, "platform")));
    if (source->index || source->saved)
        *digest = hash_finish(hash);
    return true;
}
