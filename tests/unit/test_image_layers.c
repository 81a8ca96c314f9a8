/*
 * test_image_layers.c - what layers make of a root, and what they cannot reach.
 */
#include <sys/stat.h>

#include "providers/runtimes/image_tree.h"
#include "tests/support/image_rig.h"
#include "tests/support/unit.h"

#define LAYERS(...) ((const char *const[]){ __VA_ARGS__, NULL })
#define MODEL_SEEDS 30

static void assert_layers(const char *const *layers, const char *entries)
{
    rig_layout("image", layers, NULL);
    assert_root("image", entries);
}

static void test_whiteouts_hide_only_lower_layers(void)
{
    assert_layers(LAYERS("a=1; d/x/y=1; b=1", ".wh.a=; .wh.d=; .wh.none="), "b=1");
    assert_layers(LAYERS("a=1", "a=2; .wh.a="), "a=2");
    assert_layers(LAYERS("d/old=1", "d/new=2; .wh.d="), "d/; d/new=2");
    assert_layers(LAYERS("d/a=1", "d/.wh.=; d/.wh..=; d/.wh...="), "d/; d/a=1");
    assert_layers(LAYERS("d/a=1; l->d", ".wh.l="), "d/; d/a=1");
}

static void test_an_opaque_marker_works_wherever_it_stands(void)
{
    const char *lower = "d/a=1; d/s/a=1; e=1", *result = "d/; d/s/; d/s/b=2; e=1";

    assert_layers(LAYERS(lower, "d/.wh..wh..opq=; d/s/b=2"), result);
    assert_layers(LAYERS(lower, "d/s/b=2; d/.wh..wh..opq="), result);
    assert_layers(LAYERS(lower, "f=2; .wh..wh..opq="), "f=2");
}

static void test_entries_replace_those_of_another_type(void)
{
    assert_layers(LAYERS("a/x/y=1; b=1; c->a; d/x=1", "c=2; a=2; b/; d->b"), "a=2; b/; c=2; d->b");
    assert_layers(LAYERS("a=1; b=>a; c=>./b", "a=2; c=>c"), "a=2; b=1; c=1");
    assert_layers(LAYERS("a/; b/; l->a", "l/x=1; l->b; l/y=2"), "a/; a/x=1; b/; b/y=2; l->b");
}

static void test_ordinary_links_and_names_work(void)
{
    assert_layers(
        LAYERS("./; ./usr/bin/; /bin->usr/bin; var/run->/usr; var/up->../usr; usr/bin/old=1",
               "bin/x=1; bin/.wh.old=; /var/run/y=2; var//up/./z=3; h=>/bin/x; \xc3\xa9\xff=4"),
        "bin->usr/bin; h=1; usr/; usr/bin/; usr/bin/x=1; usr/y=2; usr/z=3; var/; "
        "var/run->/usr; var/up->../usr; \xc3\xa9\xff=4");
}

static void test_entries_that_point_outside_are_refused(void)
{
    const char *const attempts[] = {
        "../../../../../outside/new=2",
        "a/../../new=2",
        "h=>../../../../../outside/file",
        "h=>OUT/file",
        "l->OUT; h=>l/file",
        "l->OUT; l/file=2",
        "l->OUT; l/.wh.file=",
        "l->OUT; l/.wh..wh..opq=",
        "l->../../../../../outside; l/file=2",
        "d/l->../..; d/l/new=2",
        "etc->OUT",
    };
    g_autofree char *list = NULL;

    rig_write_text("outside/file", "1");
    for (size_t i = 0; i < G_N_ELEMENTS(attempts); i++) {
        g_autoptr(GString) entries = g_string_new(attempts[i]);

        g_string_replace(entries, "OUT", rig_path("outside"), 0);
        rig_layout("image", LAYERS(entries->str), NULL);
        assert_refused("image", "it points outside the root");
    }
    list = rig_list("outside");
    ASSERT_TEXT(list, "file=1");
}

static void test_a_link_in_the_way_is_replaced_and_not_written_through(void)
{
    g_autofree char *links =
        g_strdup_printf("f->%s/file; etc/resolv.conf->%s/file; proc->%s", rig_path("outside"),
                        rig_path("outside"), rig_path("outside"));
    g_autofree char *list = NULL;

    rig_write_text("outside/file", "1");
    assert_layers(LAYERS(links, "f=2"), "f=2");
    list = rig_list("outside");
    ASSERT_TEXT(list, "file=1");
}

static void test_loops_and_depth_are_bounded(void)
{
    g_autoptr(GString) deep = g_string_new("f=1");

    rig_layout("image", LAYERS("a->b; b->a; a/x=1"), NULL);
    assert_refused("image", "more than 40 links");
    for (int i = 0; i <= TREE_DEPTH_MAX; i++)
        g_string_prepend(deep, "d/");
    rig_layout("image", LAYERS(deep->str), NULL);
    assert_refused("image", "deeper than the limit of 128");
}

static struct stat status_of(const struct root *root, const char *name)
{
    g_autofree char *path = g_build_filename(root->path, name, NULL);
    struct stat status = { 0 };

    lstat(path, &status);
    return status;
}

static void test_modes_owners_and_times_are_kept_but_no_privilege(void)
{
    const struct id_map ids = id_map_own();
    mode_t mask = umask(077);
    struct error err = { 0 };
    AUTO(root) root = NULL;

    rig_layout(
        "image",
        LAYERS("shut/ 0; shut/in/ 0; shut/in/old=1 0; ro/ 555; ro/old=1 444; su=1 6755; null#",
               "shut/in/.wh.old=; shut/in/new=2; ro/old=2 400 33; far=1 644 100000; "
               "implied/l->x 777 33; shared/ 3777; p| 640"),
        NULL);
    root = rig_root("image", &err);
    umask(mask);
    ASSERT_TEXT(err.text, "");
    g_assert(root != NULL);
    ASSERT_INT(status_of(root, "shut").st_mode, S_IFDIR);
    ASSERT_INT(status_of(root, "ro").st_mode, S_IFDIR | 0555);
    ASSERT_INT(status_of(root, "ro").st_mtime, RIG_MTIME);
    ASSERT_INT(status_of(root, "ro/old").st_mode, S_IFREG | 0400);
    ASSERT_INT(status_of(root, "ro/old").st_mtime, RIG_MTIME);
    ASSERT_INT(status_of(root, "ro/old").st_gid, ids.gid + (ids.count > 1 ? 33 : 0));
    ASSERT_INT(status_of(root, "implied/l").st_uid, ids.uid + (ids.count > 1 ? 33 : 0));
    ASSERT_INT(status_of(root, "far").st_uid, ids.uid + (ids.count > 1 ? 65534 : 0));
    ASSERT_INT(status_of(root, "implied").st_uid, ids.uid);
    ASSERT_INT(status_of(root, "implied").st_mode, S_IFDIR | 0755);
    ASSERT_INT(status_of(root, "shared").st_mode, S_IFDIR | 03777);
    ASSERT_INT(status_of(root, "p").st_mode, S_IFIFO | 0640);
    ASSERT_INT(status_of(root, "su").st_mode, S_IFREG | 0755);
    ASSERT_INT(status_of(root, "null").st_mode, 0);
    CU_ASSERT(chdir(root->path) == 0 && chmod("shut", 0700) == 0 && chmod("shut/in", 0700) == 0);
    ASSERT_INT(status_of(root, "shut/in/old").st_mode, 0);
    ASSERT_INT(status_of(root, "shut/in/new").st_size, 1);
}

/* The model maps each path to its text, or to "" for a directory. Names are one letter long. */
static void model_remove(GTree *model, const char *prefix)
{
    for (GTreeNode *node; (node = g_tree_lower_bound(model, prefix)) &&
                          g_str_has_prefix(g_tree_node_key(node), prefix);)
        g_tree_remove(model, g_tree_node_key(node));
}

static int path_compare(const void *a, const void *b, void *unused)
{
    return strcmp(a, b);
}

static GTree *model_new(void)
{
    return g_tree_new_full(path_compare, NULL, g_free, g_free);
}

static gboolean model_put(void *path, void *text, void *model)
{
    const char *old = g_tree_lookup(model, path);

    if (*(char *)text || (old && *old))
        model_remove(model, path);
    g_tree_replace(model, g_strdup(path), g_strdup(text));
    return false;
}

static gboolean model_print(void *path, void *text, void *out)
{
    g_string_append_printf(out, "%s%s%s", ((GString *)out)->len ? "; " : "", (char *)path,
                           *(char *)text ? (char *)text : "/");
    return false;
}

/* Whiteouts stand anywhere among a directory's entries, and the model applies them first. */
static void layer_invent(GRand *random, const char *prefix, GString *layer, GTree *lower,
                         GTree *upper)
{
    for (int left = g_rand_int_range(random, 0, 6); left > 0; left--) {
        char name = (char)g_rand_int_range(random, 'a', 'd');
        g_autofree char *path = g_strdup_printf("%s%c", prefix, name);
        g_autofree char *under = g_strconcat(path, "/", NULL);
        g_autofree char *text =
            g_strdup_printf("%s%zu", g_rand_boolean(random) ? "=" : "->", layer->len);
        int choice = g_rand_int_range(random, 0, 12);

        if (choice == 0) {
            g_string_append_printf(layer, "%s.wh..wh..opq=;", prefix);
            model_remove(lower, prefix);
        } else if (choice < 3) {
            g_string_append_printf(layer, "%s.wh.%c=;", prefix, name);
            model_remove(lower, path);
        } else if (g_tree_lookup(upper, path)) {
            continue;
        } else if (choice < 6 || strlen(path) > 5) {
            g_string_append_printf(layer, "%s%s;", path, text);
            model_put(path, text, upper);
        } else {
            g_string_append_printf(layer, "%s;", under);
            model_put(path, (char[]){ "" }, upper);
            layer_invent(random, under, layer, lower, upper);
        }
    }
}

static void test_layering_agrees_with_a_model(void)
{
    for (guint32 seed = 1; seed <= MODEL_SEEDS; seed++) {
        g_autoptr(GRand) random = g_rand_new_with_seed(seed);
        g_autoptr(GPtrArray) layers = g_ptr_array_new_with_free_func(g_free);
        g_autoptr(GString) expected = g_string_new(NULL);
        g_autoptr(GTree) model = model_new();
        g_autofree char *name = g_strdup_printf("image%u", seed);
        unsigned failures = CU_get_number_of_failures();

        for (int left = g_rand_int_range(random, 2, 7); left > 0; left--) {
            GString *layer = g_string_new(NULL);
            g_autoptr(GTree) upper = model_new();

            layer_invent(random, "", layer, model, upper);
            g_tree_foreach(upper, model_put, model);
            g_ptr_array_add(layers, g_string_free(layer, false));
        }
        g_ptr_array_add(layers, NULL);
        g_tree_foreach(model, model_print, expected);
        rig_layout(name, (const char *const *)layers->pdata, NULL);
        assert_root(name, expected->str);
        /* Here the layers come in the order of their digests. */
        rig_archive(name, NULL, PACK_ZSTD, "image.tar.zst");
        assert_root("image.tar.zst", expected->str);
        if (CU_get_number_of_failures() > failures) {
            printf("seed %u\n", seed);
            return;
        }
    }
}

const struct test tests[] = {
    { TEST(test_whiteouts_hide_only_lower_layers) },
    { TEST(test_an_opaque_marker_works_wherever_it_stands) },
    { TEST(test_entries_replace_those_of_another_type) },
    { TEST(test_ordinary_links_and_names_work) },
    { TEST(test_entries_that_point_outside_are_refused) },
    { TEST(test_a_link_in_the_way_is_replaced_and_not_written_through) },
    { TEST(test_loops_and_depth_are_bounded) },
    { TEST(test_modes_owners_and_times_are_kept_but_no_privilege) },
    { TEST(test_layering_agrees_with_a_model) },
    { 0 },
};
