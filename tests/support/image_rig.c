#include "tests/support/image_rig.h"

#include <archive.h>
#include <archive_entry.h>

#include "base/file.h"
#include "providers/runtimes/image_directory.h"
#include "providers/runtimes/image_hash.h"
#include "tests/support/unit.h"

#ifdef __aarch64__
#define OWN_ARCHITECTURE "arm64"
#else
#define OWN_ARCHITECTURE "amd64"
#endif

static la_ssize_t output_append(struct archive *writer, void *out, const void *data, size_t length)
{
    g_byte_array_append(out, data, (guint)length);
    return (la_ssize_t)length;
}

static struct archive *writer_new(int (*format)(struct archive *), enum packing packing,
                                  GByteArray *out)
{
    struct archive *writer = archive_write_new();

    format(writer);
    if (packing != PACK_PLAIN)
        (packing == PACK_GZIP ? archive_write_add_filter_gzip
                              : archive_write_add_filter_zstd)(writer);
    if (packing == PACK_GZIP) /* so that the same layer is the same blob a second later */
        archive_write_set_filter_option(writer, "gzip", "timestamp", NULL);
    archive_write_set_bytes_in_last_block(writer, 1);
    g_assert(archive_write_open(writer, out, NULL, output_append, NULL) == ARCHIVE_OK);
    return writer;
}

static struct archive_entry *header_new(const char *path, mode_t mode, size_t size)
{
    struct archive_entry *header = archive_entry_new();

    archive_entry_set_pathname(header, path);
    archive_entry_set_mode(header, mode);
    archive_entry_set_size(header, (la_int64_t)size);
    archive_entry_set_mtime(header, RIG_MTIME, 0);
    return header;
}

static void header_write(struct archive *writer, struct archive_entry *header, const void *data)
{
    g_assert(archive_write_header(writer, header) >= ARCHIVE_WARN);
    if (archive_entry_size(header) > 0)
        archive_write_data(writer, data, (size_t)archive_entry_size(header));
    archive_entry_free(header);
}

static void entry_write(struct archive *writer, const char *entry)
{
    g_auto(GStrv) words = g_strsplit(entry, " ", 3);
    char *mark = strstr(words[0], "->") ? strstr(words[0], "->") : strpbrk(words[0], "=|#");
    g_autofree char *path = mark ? g_strndup(words[0], mark - words[0]) : g_strdup(words[0]);
    struct archive_entry *header = header_new(path, mark ? S_IFREG | 0644 : S_IFDIR | 0755, 0);

    if (mark && *mark == '-') {
        archive_entry_set_filetype(header, S_IFLNK);
        archive_entry_set_symlink(header, mark + 2);
    } else if (mark && *mark != '=') {
        archive_entry_set_filetype(header, *mark == '|' ? S_IFIFO : S_IFCHR);
    } else if (mark && mark[1] == '>') {
        archive_entry_set_hardlink(header, mark + 2);
    } else if (mark) {
        archive_entry_set_size(header, (la_int64_t)strlen(mark + 1));
    }
    if (words[1])
        archive_entry_set_perm(header, (mode_t)strtol(words[1], NULL, 8));
    if (words[1] && words[2]) {
        archive_entry_set_uid(header, strtol(words[2], NULL, 10));
        archive_entry_set_gid(header, strtol(words[2], NULL, 10));
    }
    header_write(writer, header, mark ? mark + 1 : NULL);
}

GBytes *rig_tar(const char *entries)
{
    g_auto(GStrv) list = g_strsplit(entries, ";", 0);
    GByteArray *out = g_byte_array_new();
    struct archive *writer = writer_new(archive_write_set_format_pax_restricted, PACK_PLAIN, out);

    for (char **entry = list; *entry; entry++)
        if (*g_strstrip(*entry))
            entry_write(writer, *entry);
    archive_write_free(writer);
    return g_byte_array_free_to_bytes(out);
}

GBytes *rig_compress(GBytes *data, enum packing packing)
{
    GByteArray *out = g_byte_array_new();
    struct archive *writer = writer_new(archive_write_set_format_raw, packing, out);

    header_write(writer, header_new("data", S_IFREG, g_bytes_get_size(data)),
                 g_bytes_get_data(data, NULL));
    archive_write_free(writer);
    return g_byte_array_free_to_bytes(out);
}

const char *rig_path(const char *name)
{
    g_autofree char *path = g_canonicalize_filename(name, unit_directory());

    return g_intern_string(path);
}

void rig_write(const char *name, GBytes *data)
{
    g_autofree char *parent = g_path_get_dirname(rig_path(name));

    g_assert(g_mkdir_with_parents(parent, 0755) == 0);
    unlink(rig_path(name));
    g_assert(g_file_set_contents_full(rig_path(name), g_bytes_get_data(data, NULL),
                                      (gssize)g_bytes_get_size(data), G_FILE_SET_CONTENTS_NONE,
                                      0644, NULL));
}

void rig_write_text(const char *name, const char *text)
{
    g_autoptr(GBytes) data = g_bytes_new(text, strlen(text));

    rig_write(name, data);
}

static bool file_archive(void *writer, const struct found *found, struct error *err)
{
    struct archive_entry *header = header_new(found->entry.path, found->entry.mode, 0);
    g_autofree char *data = g_malloc(found->status.st_size);

    archive_entry_set_symlink(header, found->entry.target);
    if (S_ISREG(found->entry.mode)) {
        AUTO_FD fd = found_open(found, err);

        archive_entry_set_size(header, read(fd, data, found->status.st_size));
    }
    header_write(writer, header, data);
    return true;
}

void rig_archive(const char *directory, const char *names, enum packing packing, const char *to)
{
    g_auto(GStrv) list = g_strsplit(names ? names : ".", ";", 0);
    GByteArray *out = g_byte_array_new();
    struct archive *writer = writer_new(archive_write_set_format_pax_restricted, packing, out);
    g_autoptr(GBytes) data = NULL;
    struct error err = { 0 };

    for (char **name = list; *name; name++) {
        g_autofree char *path = g_build_filename(rig_path(directory), *name, NULL);

        g_assert(directory_each(path, *name, false, file_archive, writer, &err));
    }
    archive_write_free(writer);
    data = g_byte_array_free_to_bytes(out);
    rig_write(to, data);
}

const char *rig_blob_name(const char *layout, const json_object *descriptor)
{
    g_autofree char *name =
        g_strconcat(layout, "/blobs/", json_get_string(descriptor, "digest"), NULL);

    return g_intern_string(g_strdelimit(name, ":", '/'));
}

json_object *rig_blob(const char *layout, const char *type, GBytes *data)
{
    g_autofree char *digest = digest_of(g_bytes_get_data(data, NULL), g_bytes_get_size(data));
    json_object *descriptor = json_object_new_object();

    json_set_string(descriptor, "mediaType", type);
    json_set_string(descriptor, "digest", digest);
    json_set_int(descriptor, "size", (int64_t)g_bytes_get_size(data));
    rig_write(rig_blob_name(layout, descriptor), data);
    return descriptor;
}

static json_object *json_blob(const char *layout, const char *type, json_object *value)
{
    g_autoptr(GBytes) data = g_bytes_new(json_text(value), strlen(json_text(value)));

    return rig_blob(layout, type, data);
}

static json_object *document_new(const char *type, const char *list)
{
    json_object *document = json_object_new_object();

    json_set_int(document, "schemaVersion", 2);
    json_set_string(document, "mediaType", type);
    json_set(document, list, json_object_new_array());
    return document;
}

json_object *rig_image(const char *layout, const char *const *layers, const char *config)
{
    static const char *const types[] = { "application/vnd.oci.image.layer.v1.tar",
                                         "application/vnd.oci.image.layer.v1.tar+gzip",
                                         "application/vnd.oci.image.layer.v1.tar+zstd" };
    const char *type = "application/vnd.oci.image.manifest.v1+json";
    g_autoptr(json_object) manifest = document_new(type, "layers");
    g_autoptr(json_object) settings =
        json_tokener_parse("{\"architecture\": \"" OWN_ARCHITECTURE "\", \"os\": \"linux\","
                           " \"rootfs\": {\"type\": \"layers\", \"diff_ids\": []}}");
    g_autoptr(json_object) changes = json_tokener_parse(config ? config : "{}");

    for (unsigned i = 0; layers[i]; i++) {
        g_autoptr(GBytes) tar = rig_tar(layers[i]), packed = rig_compress(tar, i % 3);
        g_autofree char *digest = digest_of(g_bytes_get_data(tar, NULL), g_bytes_get_size(tar));

        json_object_array_add(json_get(manifest, "layers"), rig_blob(layout, types[i % 3], packed));
        json_object_array_add(json_get(json_get(settings, "rootfs"), "diff_ids"),
                              json_object_new_string(digest));
    }
    json_object_object_foreach(changes, key, value)
        json_set(settings, key, json_object_get(value));
    json_set(manifest, "config",
             json_blob(layout, "application/vnd.oci.image.config.v1+json", settings));
    return json_blob(layout, type, manifest);
}

json_object *rig_index(const char *layout, json_object *const *descriptors)
{
    const char *type = "application/vnd.oci.image.index.v1+json";
    g_autoptr(json_object) index = document_new(type, "manifests");
    g_autofree char *name = g_strconcat(layout, "/index.json", NULL);
    g_autofree char *marker = g_strconcat(layout, "/oci-layout", NULL);

    for (; *descriptors; descriptors++)
        json_object_array_add(json_get(index, "manifests"), *descriptors);
    rig_write_text(name, json_text(index));
    rig_write_text(marker, "{\"imageLayoutVersion\": \"1.0.0\"}");
    return json_blob(layout, type, index);
}

json_object *rig_platform(json_object *descriptor, const char *os, const char *architecture)
{
    json_object *platform = json_object_new_object();

    json_set_string(platform, "os", os);
    json_set_string(platform, "architecture", architecture ? architecture : OWN_ARCHITECTURE);
    json_set(descriptor, "platform", platform);
    return descriptor;
}

void rig_layout(const char *layout, const char *const *layers, const char *config)
{
    json_object_put(
        rig_index(layout, (json_object *[]){ rig_image(layout, layers, config), NULL }));
}

struct root *rig_root(const char *source, struct error *err)
{
    static unsigned count;
    AUTO(loop) loop = loop_new();
    const struct site site = { loop, rig_path("state/sandboxes"), .ids = id_map_own() };
    g_autofree char *directory = g_strdup_printf("%s/roots/%u", site.directory, ++count);
    AUTO(future) built =
        root_build(&site, str_equal(source, IMAGE_HOST) ? source : rig_path(source), directory);
    struct error absent = { 0 };

    if (future_wait(built, err))
        return root_load(directory, err);
    CU_ASSERT_PTR_NULL(root_load(directory, &absent));
    return NULL;
}

static bool entry_list(void *list, const struct found *found, struct error *err)
{
    static const char *const given[] = {
        "",     "dev",  "etc", "etc/hostname", "etc/hosts", "etc/resolv.conf",
        "proc", "root", "run", "sys",          "tmp",       NULL,
    };
    const struct tree_entry *entry = &found->entry;
    char text[256] = "";

    if (g_strv_contains(given, entry->path))
        return true;
    if (S_ISREG(entry->mode)) {
        AUTO_FD fd = found_open(found, err);

        if (read(fd, text, sizeof text - 1) < 0)
            return false;
    }
    g_string_append_printf(list, "%s%s%s%s", ((GString *)list)->len ? "; " : "", entry->path,
                           S_ISDIR(entry->mode)    ? "/"
                           : S_ISREG(entry->mode)  ? "="
                           : S_ISLNK(entry->mode)  ? "->"
                           : S_ISFIFO(entry->mode) ? "|"
                                                   : "#",
                           entry->target ? entry->target : text);
    return true;
}

char *rig_list(const char *directory)
{
    GString *list = g_string_new(NULL);
    struct error err = { 0 };

    directory_each(rig_path(directory), "", false, entry_list, list, &err);
    ASSERT_TEXT(err.text, "");
    return g_string_free(list, false);
}

void assert_root(const char *source, const char *entries)
{
    struct error err = { 0 };
    AUTO(root) root = rig_root(source, &err);
    g_autofree char *list = root ? rig_list(root->path) : NULL;

    ASSERT_TEXT(err.text, "");
    ASSERT_TEXT(list, entries);
}

void assert_refused(const char *source, const char *message)
{
    struct error err = { 0 };
    AUTO(root) root = rig_root(source, &err);

    CU_ASSERT_PTR_NULL(root);
    ASSERT_INT(err.kind, ERR_INVALID);
    ASSERT_CONTAINS(err.text, message);
}
