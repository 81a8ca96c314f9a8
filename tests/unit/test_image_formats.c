/*
 * test_image_formats.c - each kind of source, the choice among images, damage and limits.
 */
#include "providers/runtimes/image_hash.h"
#include "providers/runtimes/image_manifest.h"
#include "tests/support/image_rig.h"
#include "tests/support/unit.h"

#define LAYERS(...) ((const char *const[]){ __VA_ARGS__, NULL })
#define INDEX(...) rig_index("image", (json_object *[]){ __VA_ARGS__, NULL })
#define IMAGE(entries) rig_image("image", LAYERS(entries), NULL)

static const char *const stack[] = { "a=1; b=1", "a=2; .wh.b=", "c=3; h=>a", "a=2; .wh.b=", NULL };
static const char *const stacked = "a=2; c=3; h=2";

static json_object *document(const json_object *descriptor)
{
    return json_object_from_file(rig_blob_name("image", descriptor));
}

static const char *digest(const char *source)
{
    struct error err = { 0 };
    g_autofree char *found = image_digest(rig_path(source), NULL, &err);

    CU_ASSERT(digest_check(found, &err));
    return g_intern_string(found);
}

/* Changes the first such text in a file to another as long. */
static void damage(const char *name, const char *from, const char *to)
{
    g_autofree char *data = NULL;
    size_t length = 0;
    char *found;

    g_assert(g_file_get_contents(name, &data, &length, NULL));
    found = memmem(data, length, from, strlen(from));
    g_assert(found);
    for (; *to; to++)
        *found++ = *to;
    g_assert(g_file_set_contents(name, data, (gssize)length, NULL));
}

static void assert_archives(const char *directory, const char *names, const char *entries)
{
    for (enum packing packing = PACK_PLAIN; packing <= PACK_ZSTD; packing++) {
        rig_archive(directory, names, packing, "archive");
        assert_root("archive", entries);
    }
}

/* As `docker save` wrote before version 25. A layer that repeats is a link to its first use. */
static void saved_write(void)
{
    g_autoptr(json_object) image = rig_image("image", stack, NULL), manifest = document(image);
    g_autoptr(GBytes) first = rig_tar(stack[0]), second = rig_tar(stack[1]),
                      third = rig_tar(stack[2]);
    const json_object *config = json_get(manifest, "config");
    const char *hex = json_get_string(config, "digest") + strlen("sha256:");
    g_autofree char *name = g_strdup_printf("saved/%s.json", hex);
    g_autofree char *list = g_strdup_printf(
        "[{\"Config\": \"%s.json\", \"RepoTags\": [\"a:1\"], \"Layers\": [\"z/layer.tar\", "
        "\"y/layer.tar\", \"x/layer.tar\", \"w/layer.tar\"]}]",
        hex);

    rig_write("saved/z/layer.tar", first);
    rig_write("saved/y/layer.tar", second);
    rig_write("saved/x/layer.tar", third);
    rig_write_text("saved/w/VERSION", "1.0");
    rig_write_text("saved/repositories", "{}");
    rig_write_text("saved/manifest.json", list);
    g_assert(symlink("../y/layer.tar", "saved/w/layer.tar") == 0);
    g_assert(rename(rig_blob_name("image", config), name) == 0);
}

static void test_a_layout_and_its_archives(void)
{
    rig_layout("image", stack, NULL);
    assert_root("image", stacked);
    assert_archives("image", NULL, stacked);
    assert_archives("image", "oci-layout;index.json;blobs", stacked);
    ASSERT_TEXT(digest("archive"), digest("image"));
    rig_layout("image", LAYERS("a=1"), NULL);
    CU_ASSERT(digest("archive") != digest("image"));
}

static void test_an_old_docker_archive(void)
{
    saved_write();
    assert_archives("saved", NULL, stacked);
    ASSERT_TEXT(digest("archive"), digest("saved"));
    rig_write_text("saved/x/layer.tar", "");
    rig_archive("saved", NULL, PACK_GZIP, "archive");
    assert_refused("archive", "layer 3: it is damaged");
    rig_write_text("saved/manifest.json", "[{\"Config\": \"a\"}, {\"Config\": \"b\"}]");
    assert_refused("saved", "several images");
    rig_write_text("saved/manifest.json", "[{");
    assert_refused("saved", "no usable manifest.json");
}

static void test_a_new_docker_archive_with_no_tag(void)
{
    g_autoptr(json_object) image = IMAGE("a=1"), manifest = document(image);
    g_autofree char *list =
        g_strdup_printf("[{\"Config\": \"%s\", \"Layers\": [\"%s\"]}]",
                        rig_blob_name(".", json_get(manifest, "config")),
                        rig_blob_name(".", json_at(json_get(manifest, "layers"), 0)));

    json_object_put(INDEX(NULL));
    rig_write_text("image/manifest.json", list);
    assert_archives("image", NULL, "a=1");
}

static void test_a_layer_need_not_fill_its_last_block(void)
{
    g_autoptr(GBytes) whole = rig_tar("a=1"), bare = g_bytes_new_from_bytes(whole, 0, 513);
    g_autofree char *id = digest_of(g_bytes_get_data(bare, NULL), 513);
    g_autofree char *config = g_strdup_printf("{\"rootfs\": {\"diff_ids\": [\"%s\"]}}", id);

    rig_write("saved/layer", bare);
    rig_write_text("saved/config", config);
    rig_write_text("saved/manifest.json", "[{\"Config\": \"config\", \"Layers\": [\"layer\"]}]");
    assert_archives("saved", NULL, "a=1");
}

static void test_a_plain_root_archive(void)
{
    rig_write_text("files/manifest.json", "{}");
    rig_write_text("files/.wh.a", "1");
    assert_archives("files", NULL, ".wh.a=1; manifest.json={}");
    rig_write_text("files/usr/a", "1");
    assert_archives("files", NULL, ".wh.a=1; manifest.json={}; usr/; usr/a=1");
    rig_write_text("files/usr/a", "2");
    rig_archive("files", NULL, PACK_ZSTD, "other");
    CU_ASSERT(digest("archive") != digest("other"));
}

static void test_what_is_no_archive_is_refused(void)
{
    g_autofree char *text = g_strnfill(5000, 'x');

    rig_write_text("text", text);
    assert_refused("text", "not a whole tar archive");
    rig_write_text("empty", "");
    assert_refused("empty", "empty");
    rig_write_text("files/usr/a", text);
    rig_archive("files", NULL, PACK_PLAIN, "cut");
    CU_ASSERT(truncate("cut", 3000) == 0);
    assert_refused("cut", "not a whole tar archive");
}

static void test_the_configuration_gives_env_and_workdir(void)
{
    struct error err = { 0 };
    AUTO(root) root = NULL;
    g_autofree char *list = NULL;

    rig_layout(
        "image", LAYERS(""),
        "{\"config\": {\"Env\": [\"PATH=/opt\", \"A=b=c\", \"bad\"], \"WorkingDir\": \"w/x\"}}");
    root = rig_root("image", &err);
    g_assert(root != NULL);
    ASSERT_INT(root->env->len, 3);
    ASSERT_TEXT(array_at(root->env, 0), "PATH=/opt");
    ASSERT_TEXT(array_at(root->env, 1), "A=b=c");
    ASSERT_TEXT(array_at(root->env, 2), "HOME=/root");
    ASSERT_TEXT(root->workdir, "/w/x");
    list = rig_list(root->path);
    ASSERT_TEXT(list, "w/; w/x/");
}

static void test_an_index_gives_this_machines_image(void)
{
    json_object *attestation = IMAGE("a=attestation");
    json_object *newer = rig_platform(IMAGE("a=newer"), "linux", NULL);
    json_object *index;

    json_set(attestation, "annotations",
             json_tokener_parse("{\"vnd.docker.reference.type\": \"attestation-manifest\"}"));
    json_set_string(json_get(newer, "platform"), "variant", "v9");
    index = INDEX(attestation, newer, rig_platform(IMAGE("a=other"), "linux", "s390x"),
                  rig_platform(IMAGE("a=windows"), "windows", NULL),
                  rig_platform(IMAGE("a=ours"), "linux", NULL));
    assert_root("image", "a=ours");
    json_object_put(INDEX(json_object_get(index), index));
    assert_root("image", "a=ours");
}

static void test_no_image_or_several_is_an_error(void)
{
    json_object_put(INDEX(IMAGE("a=1"), IMAGE("a=2")));
    assert_refused("image", "several images");
    json_object_put(INDEX(rig_platform(IMAGE("a=1"), "linux", "s390x")));
    assert_refused("image", "no image for linux/");
    rig_layout("image", LAYERS("a=1"), "{\"architecture\": \"s390x\"}");
    assert_refused("image", "it is for linux/s390x");
    rig_layout("image", LAYERS("a=1"), "{\"rootfs\": null}");
    assert_refused("image", "not a container image");
}

static void test_every_digest_is_checked(void)
{
    g_autoptr(json_object) image = rig_image("image", LAYERS("a=good", "b=1"), NULL);
    g_autoptr(json_object) manifest = document(image);
    const json_object *layers = json_get(manifest, "layers");
    g_autofree char *wrong =
        g_strdup_printf("{\"rootfs\": {\"diff_ids\": [\"%s\"]}}", json_get_string(image, "digest"));

    json_object_put(INDEX(json_object_get(image)));
    /* The time in gzip's header, which changes nothing that is unpacked. */
    damage(rig_blob_name("image", json_at(layers, 1)), "\x1f\x8b\x08", "\x1f\x8b\x08\x01\x01");
    assert_refused("image", "layer 2: it is damaged");
    damage(rig_blob_name("image", json_at(layers, 0)), "good", "evil");
    assert_refused("image", "layer 1: it is damaged");
    CU_ASSERT(truncate(rig_blob_name("image", json_at(layers, 0)), 1) == 0);
    assert_refused("image", "its size is not as listed");
    unlink(rig_blob_name("image", json_at(layers, 0)));
    assert_refused("image", "it lacks the file blobs/sha256/");
    damage(rig_blob_name("image", json_get(manifest, "config")), "layers", "LAYERS");
    assert_refused("image", "it is damaged");
    damage(rig_blob_name("image", image), "mediaType", "MEDIATYPE");
    assert_refused("image", json_get_string(image, "digest"));
    rig_layout("image", LAYERS("a=1"), wrong);
    assert_refused("image", "layer 1: it is damaged");
    rig_write_text("image/index.json", "{\"manifests\": [{\"digest\": \"sha256:../../../x\"}]}");
    assert_refused("image", "is not a sha256 or sha512 digest");
}

static void test_limits_are_refused(void)
{
    const char *layers[IMAGE_LAYERS_MAX + 2] = { 0 };
    json_object *nested = IMAGE("a=1");

    for (int i = 0; i < IMAGE_LAYERS_MAX; i++)
        layers[i] = "a=1";
    rig_layout("image", layers, NULL);
    assert_root("image", "a=1");
    layers[IMAGE_LAYERS_MAX] = "a=1";
    rig_layout("image", layers, NULL);
    assert_refused("image", "257 layers, and the limit is 256");
    for (int i = 0; i <= IMAGE_INDEXES_MAX; i++)
        nested = INDEX(nested);
    json_object_put(nested);
    assert_refused("image", "nest deeper than the limit of 4");
    CU_ASSERT(truncate("image/index.json", GIB(64)) == 0);
    assert_refused("image", "index.json is larger than the limit of 4 MiB");
}

const struct test tests[] = {
    { TEST(test_a_layout_and_its_archives) },
    { TEST(test_an_old_docker_archive) },
    { TEST(test_a_new_docker_archive_with_no_tag) },
    { TEST(test_a_layer_need_not_fill_its_last_block) },
    { TEST(test_a_plain_root_archive) },
    { TEST(test_what_is_no_archive_is_refused) },
    { TEST(test_the_configuration_gives_env_and_workdir) },
    { TEST(test_an_index_gives_this_machines_image) },
    { TEST(test_no_image_or_several_is_an_error) },
    { TEST(test_every_digest_is_checked) },
    { TEST(test_limits_are_refused) },
    { 0 },
};
