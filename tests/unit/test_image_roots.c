/*
 * test_image_roots.c - roots from a directory and from the host, and their digests.
 */
#include <fcntl.h>
#include <sys/stat.h>

#include "base/file.h"
#include "providers/runtimes/image_hash.h"
#include "providers/runtimes/image_tar.h"
#include "providers/runtimes/root_host.h"
#include "tests/support/image_rig.h"
#include "tests/support/unit.h"

static void make(const char *directory, const char *entries)
{
    const struct id_map own = { geteuid(), getegid(), 1 };
    g_autoptr(GBytes) tar = rig_tar(entries);
    g_autoptr(tar_reader) reader = tar_reader_new(false);
    struct error err = { 0 };
    AUTO(tree) tree = NULL;

    CU_ASSERT(file_remove_tree(rig_path(directory), &err));
    g_mkdir_with_parents(rig_path(directory), 0755);
    tree = tree_open(rig_path(directory), &own, &err);
    archive_read_open_memory(reader, g_bytes_get_data(tar, NULL), g_bytes_get_size(tar));
    CU_ASSERT(tar_unpack(reader, tree, &err) && tree_finish(tree, &err));
}

static struct stat status_of(const char *directory, const char *name)
{
    g_autofree char *path = g_build_filename(rig_path(directory), name, NULL);
    struct stat status = { 0 };

    lstat(path, &status);
    return status;
}

static void assert_list(const char *directory, const char *entries)
{
    g_autofree char *list = rig_list(directory);

    ASSERT_TEXT(list, entries);
}

static const char *digest(const char *source, const char *cache)
{
    struct error err = { 0 };
    g_autofree char *found = image_digest(rig_path(source), cache ? rig_path(cache) : NULL, &err);

    CU_ASSERT(digest_check(found, &err));
    return g_intern_string(found);
}

static void test_a_directory_is_copied(void)
{
    struct error err = { 0 };
    AUTO(root) root = NULL;

    make("from", "bin/a=1 755; bin/b=>bin/a; l->/bin; p|; ro/ 555; ro/f=2; .wh.x=3");
    CU_ASSERT(chmod(rig_path("from/bin/a"), 06755) == 0 && symlink("from", rig_path("link")) == 0);
    root = rig_root("link", &err);
    g_assert(root != NULL);
    assert_list(root->path, ".wh.x=3; bin/; bin/a=1; bin/b=1; l->/bin; p|; ro/; ro/f=2");
    ASSERT_INT(status_of(root->path, "bin/a").st_mode, S_IFREG | 0755);
    ASSERT_INT(status_of(root->path, "bin/a").st_nlink, 2);
    ASSERT_INT(status_of(root->path, "bin/a").st_uid, id_map_own().uid);
    ASSERT_INT(status_of(root->path, "ro").st_mode, S_IFDIR | 0555);
    ASSERT_INT(status_of(root->path, "ro").st_mtime, RIG_MTIME);
    ASSERT_INT(status_of(root->path, "tmp").st_mode, S_IFDIR | 01777);
    ASSERT_INT(status_of(root->path, "..").st_mode, S_IFDIR | 0700);
    ASSERT_INT(root->binds->len, 0);
    ASSERT_CONTAINS(array_at(root->env, 0), "PATH=/usr/local/sbin:");
    ASSERT_TEXT(array_at(root->env, 1), "HOME=/root");
    ASSERT_TEXT(root->workdir, "/");
}

static void test_a_directory_that_holds_the_roots_is_refused(void)
{
    assert_refused(".", "where it would be unpacked");
}

static void test_a_missing_source_is_named(void)
{
    struct error built = { 0 }, read = { 0 };

    CU_ASSERT_PTR_NULL(rig_root("absent", &built));
    CU_ASSERT_PTR_NULL(image_digest(rig_path("absent"), NULL, &read));
    ASSERT_INT(built.kind, ERR_GONE);
    ASSERT_INT(read.kind, ERR_GONE);
    ASSERT_CONTAINS(built.text, rig_path("absent"));
    ASSERT_CONTAINS(read.text, rig_path("absent"));
}

static void test_the_digest_follows_content_and_not_place_or_time(void)
{
    const char *const others[] = { "f=2; l->f", "f=1 600; l->f", "g=1; l->f", "f=1; l->g",
                                   "f=1; l->f; d/" };

    make("a", "f=1; l->f");
    make("b", "f=1; l->f");
    utimensat(AT_FDCWD, rig_path("b/f"), NULL, 0);
    ASSERT_TEXT(digest("a", NULL), digest("b", NULL));
    for (size_t i = 0; i < G_N_ELEMENTS(others); i++) {
        g_autofree char *name = g_strdup_printf("other%zu", i);

        make(name, others[i]);
        CU_ASSERT(digest(name, NULL) != digest("a", NULL));
    }
}

static void test_the_cache_serves_only_an_unchanged_source(void)
{
    g_autofree char *name = g_compute_checksum_for_string(G_CHECKSUM_SHA256, rig_path("a"), -1);
    g_autofree char *note = g_strconcat(rig_path("cache"), "/", name, NULL), *text = NULL;
    g_autofree char *planted = digest_of("", 0);

    make("a", "d/f=1");
    for (int i = 0; i < 500 && !g_file_get_contents(note, &text, NULL, NULL); i++) {
        ASSERT_TEXT(digest("a", "cache"), digest("a", NULL));
        g_usleep(10000);
    }
    g_assert(text != NULL);
    g_strlcpy(g_strrstr(text, "sha256:"), planted, strlen(planted) + 1);
    rig_write_text(note, text);
    ASSERT_TEXT(digest("a", "cache"), planted);
    make("a", "d/f=2");
    ASSERT_TEXT(digest("a", "cache"), digest("a", NULL));
}

static void test_host_shows_the_system_and_nothing_private(void)
{
    const char *const absent[] = { "etc/shadow", "etc/ssh",        "etc/ssl/private",
                                   "etc/apt",    "etc/machine-id", "usr/bin" };
    struct error err = { 0 };
    AUTO(root) root = rig_root(IMAGE_HOST, &err);
    g_autofree char *first = image_digest(IMAGE_HOST, NULL, &err);

    ASSERT_TEXT(err.text, "");
    g_assert(root != NULL);
    CU_ASSERT(digest_check(first, &err));
    ASSERT_TEXT(((struct bind *)array_at(root->binds, 0))->dest, "/usr");
    EACH(const struct bind, bind, root->binds)
        CU_ASSERT_FALSE(bind->writable || bind->users || bind->device);
    for (size_t i = 0; i < G_N_ELEMENTS(absent); i++)
        ASSERT_INT(status_of(root->path, absent[i]).st_mode, 0);
    CU_ASSERT(status_of(root->path, "bin").st_mode != 0);
    ASSERT_INT(status_of(root->path, "etc/ld.so.cache").st_size,
               status_of("/etc", "ld.so.cache").st_size);
    CU_ASSERT(status_of(root->path, "etc/passwd").st_size < 100);
}

static void test_host_hides_state_and_homes_under_a_bound_directory(void)
{
    g_autoptr(GPtrArray) binds = g_ptr_array_new_with_free_func(bind_free);
    g_autoptr(GString) hidden = g_string_new(NULL);

    g_setenv("HOME", "/usr/include", true);
    g_setenv("GPUPROV_HOME", "/usr/include/linux", true);
    host_add_binds(binds, "/usr/share/../share", "/empty");
    g_unsetenv("GPUPROV_HOME");
    EACH(const struct bind, bind, binds)
        if (str_equal(bind->source, "/empty"))
            g_string_append_printf(hidden, "[%s]", bind->dest);
    ASSERT_CONTAINS(hidden->str, "[/usr/include]");
    ASSERT_CONTAINS(hidden->str, "[/usr/share]");
    CU_ASSERT_PTR_NULL(strstr(hidden->str, "linux"));
}

const struct test tests[] = {
    { TEST(test_a_directory_is_copied) },
    { TEST(test_a_directory_that_holds_the_roots_is_refused) },
    { TEST(test_a_missing_source_is_named) },
    { TEST(test_the_digest_follows_content_and_not_place_or_time) },
    { TEST(test_the_cache_serves_only_an_unchanged_source) },
    { TEST(test_host_shows_the_system_and_nothing_private) },
    { TEST(test_host_hides_state_and_homes_under_a_bound_directory) },
    { 0 },
};
