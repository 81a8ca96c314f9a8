/*
 * Patterns, with the outcomes that git gives.
 */
#include "tests/support/sync_rig.h"

#include "transports/sync/ignore.h"

/* As a walk would find it. A path that ends in / is a directory's. */
static bool is_ignored(const char *patterns, const char *path)
{
    AUTO(ignore) ignore = ignore_new(NULL, 0);
    g_auto(GStrv) names = g_strsplit(path, "/", -1);

    ignore_enter(ignore, "top", patterns, strlen(patterns));
    for (char **name = names; *name && **name; name++) {
        if (ignore_matches(ignore, *name, name[1] != NULL))
            return true;
        ignore_enter(ignore, *name, NULL, 0);
    }
    return false;
}

static const struct {
    const char *patterns, *path;
    bool ignored;
} cases[] = {
    { "*.o", "a/b/c.o", true },
    { "*.o", ".o", true },
    { "*.o", "c.O", false },
    { "/top", "top", true },
    { "/top", "a/top", false },
    { "a/b", "a/b", true },
    { "a/b", "x/a/b", false },
    { "a/*.c", "a/b/c.c", false },
    { "build/", "x/build/", true },
    { "build/", "x/build", false },
    { "?.[a-c]", "x.b", true },
    { "[!x]y", "xy", false },
    { "[[:digit:]]", "7", true },
    { "**/x", "x", true },
    { "**/x/y", "a/x/b/x/y", true },
    { "a/**", "a/", false },
    { "a/**", "a/b/c", true },
    { "a/**/b", "a/b", true },
    { "a/**/b", "a/x/y/b", true },
    { "a/**/b", "a/xb", false },
    { "a/**/", "a/f", false },
    { "a/**/", "a/d/", true },
    { "x/a**b", "x/a/b", false },
    { "x/a**b", "x/axb", true },
    { "*.log\n!keep.log", "keep.log", false },
    { "!keep.log\n*.log", "keep.log", true },
    { "d\n!d/keep", "d/keep", true },
    { "d/*\n!d/keep", "d/keep", false },
    { "*\n!*/\n!*.c", "d/x.c", false },
    { "#x", "#x", false },
    { "\\#x", "#x", true },
    { "\\!x", "!x", true },
    { "\\*", "x", false },
    { "x  ", "x", true },
    { "x\\ ", "x ", true },
    { " x", "x", false },
    { "x\\", "x", false },
    { "x\r\ny", "x", true },
    { "\xef\xbb\xbfx", "x", true },
    { "/\n!\n\n", "x", false },
};

static void test_each_kind_of_pattern(void)
{
    for (size_t i = 0; i < G_N_ELEMENTS(cases); i++)
        ASSERT_TEXT(is_ignored(cases[i].patterns, cases[i].path) == cases[i].ignored
                        ? ""
                        : cases[i].patterns,
                    "");
}

static void test_many_double_stars_do_not_backtrack_for_ever(void)
{
    g_autoptr(GString) pattern = g_string_new(NULL);
    g_autoptr(GString) path = g_string_new(NULL);

    for (int i = 0; i < 50; i++) {
        g_string_append(pattern, "**/a/");
        g_string_append(path, "a/a/");
    }
    CU_ASSERT_FALSE(is_ignored(g_string_append(pattern, "b")->str, path->str));
}

static void test_files_nest_and_excludes_outrank_them(void)
{
    static const char *const excludes[] = { "secret", "!wanted.log", "/.git", NULL };
    static const char *const two_lines[] = { "a\nb", NULL };
    AUTO(pair) pair = pair_new(NULL);

    script(
        "mkdir -p src/a/deep src/b src/.git; cd src; printf '*.log\\n!secret\\n' >.gitignore;"
        "printf '!x.log\\n/only\\n' >a/.gitignore; echo '*' >../all; ln -s ../../all b/.gitignore;"
        "touch secret wanted.log a/x.log a/y.log a/only a/deep/only b/x.log b/only");
    ASSERT_PUSHED(pair, .excludes = excludes, .gitignore = true);
    ASSERT_TEXT(tree_names("dst"), ".gitignore a a/.gitignore a/deep a/deep/only a/x.log b "
                                   "b/.gitignore b/only wanted.log ");
    ASSERT_PUSHED(pair, 0);
    ASSERT_SAME_TREES("src", "dst");
    ASSERT_PUSH_FAILS(pair, ERR_INVALID, "holds a newline", .excludes = two_lines);
    script("rm -r dst; chmod 0 src/a/.gitignore");
    ASSERT_PUSH_FAILS(pair, ERR_FAILED, "a/.gitignore: Permission denied", .gitignore = true);
    script("test ! -e dst/a");
}

const struct test tests[] = {
    { TEST(test_each_kind_of_pattern) },
    { TEST(test_many_double_stars_do_not_backtrack_for_ever) },
    { TEST(test_files_nest_and_excludes_outrank_them) },
    { 0 },
};
