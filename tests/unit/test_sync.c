/*
 * What a push copies, and what it leaves alone. find and cksum are the judges.
 */
#include "tests/support/sync_rig.h"

#include <sys/stat.h>
#include <unistd.h>

#define CHUNK (64 << 10)

static void test_a_tree_arrives_as_it_was(void)
{
    AUTO(pair) pair = pair_new(NULL);

    script(
        "mkdir -p src/empty src/a/b src/locked; cd src; echo one >a/b/one; : >nothing;"
        "head -c 3000001 /dev/urandom >a/large; echo x >'new\nline'; echo y >\"$(printf '\\377')\";"
        "echo z >$(printf %0255d 1); echo s >locked/secret; ln -s a/b/one link; ln -s /no/where "
        "far;"
        "chmod 751 a/b/one; chmod 666 nothing; chmod 400 locked/secret; chmod 1777 empty;"
        "touch -h -d '1969-02-03 04:05:06.789' link a/b/one a; chmod 555 locked");
    ASSERT_PUSHED(pair, .tag = "job");
    ASSERT_SAME_TREES("src", "dst");
    ASSERT_INT(pair->stats.files, 9);
    ASSERT_INT(pair->stats.files_changed, 9);
    ASSERT_INT(pair->stats.directories, 5);
    ASSERT_INT(pair->stats.bytes, 3000013);
    ASSERT_INT(pair->stats.bytes_done, 3000013);
    ASSERT_INT(pair->stats.bytes_changed, 3000013);
    const char *heard = pair_heard(pair);

    ASSERT_CONTAINS(heard, "[job] /");
    ASSERT_CONTAINS(heard, "/dst: ok");

    ASSERT_PUSHED(pair, .delete_extra = true);
    ASSERT_INT(pair->stats.files_changed + pair->stats.bytes_changed + pair->stats.deleted, 0);
    script(
        "cd src; chmod 755 locked; echo more >locked/more; rm -f locked/secret; chmod 555 locked");
    ASSERT_PUSHED(pair, .delete_extra = true);
    ASSERT_SAME_TREES("src", "dst");
}

static void test_more_files_than_the_listing_runs_ahead(void)
{
    AUTO(pair) pair = pair_new(NULL);

    /* Names of one file are far quicker to make than files. */
    script("mkdir -p src/many; cd src; seq 300 | xargs mkdir; seq -f %g/f 300 | xargs touch; : >f");
    for (int i = 0; i < 33000; i++) {
        g_autofree char *name = g_strdup_printf("src/many/%d", i);

        CU_ASSERT_FATAL(link("src/f", name) == 0);
    }
    script("mkdir -p dst/many; cp -a src/many/16 src/many/17 dst/many; : >dst/many/extra");
    ASSERT_PUSHED(pair, .dry_run = true, .delete_extra = true);
    ASSERT_INT(pair->stats.files, 33301);
    ASSERT_INT(pair->stats.files_changed, 33299);
    ASSERT_INT(pair->stats.deleted, 1);
    script("rm -r src/many dst/many");
    ASSERT_PUSHED(pair, 0);
    ASSERT_TEXT(script("find dst -name f | wc -l"), "301");
}

static void test_paths_longer_than_the_kernel_takes(void)
{
    AUTO(pair) pair = pair_new(NULL);

    script("mkdir -p src/$(for i in $(seq 30); do printf %0200d/ $i; done);"
           "PATH=/usr/bin:/bin find src -empty -execdir sh -c 'echo deep >$0/file' {} ';'");
    ASSERT_PUSHED(pair, 0);
    ASSERT_INT(pair->stats.bytes_changed, 5);
    ASSERT_SAME_TREES("src", "dst");
    script("rm -r src/*; mkdir -p src/$(for i in $(seq 1000); do printf d/; done)");
    ASSERT_PUSH_FAILS(pair, ERR_INVALID, "d/d: more than 1000 directories deep", 0);
}

static void test_only_changed_chunks_are_sent(void)
{
    AUTO(pair) pair = pair_new(NULL);

    script("mkdir src; head -c 9000000 /dev/urandom >src/f; echo after >src/g");
    ASSERT_PUSHED(pair, 0);
    script("ln dst/f old; cp src/f was;"
           "for at in 70000 8000000; do echo edit | dd of=src/f bs=1 seek=$at conv=notrunc "
           "status=none; done");
    ASSERT_PUSHED(pair, 0);
    ASSERT_INT(pair->stats.bytes_changed, 2 * CHUNK);
    ASSERT_INT(pair->stats.overwritten, 1);
    ASSERT_SAME_TREES("src", "dst");
    script("cmp old was; echo tail >>src/f");
    ASSERT_PUSHED(pair, 0);
    ASSERT_INT(pair->stats.bytes_changed, 9000005 % CHUNK);
    ASSERT_SAME_TREES("src", "dst");
    script("truncate -s 100000 src/f");
    ASSERT_PUSHED(pair, 0);
    ASSERT_INT(pair->stats.bytes_changed, 0);
    ASSERT_INT(pair->stats.files_changed, 1);
    ASSERT_SAME_TREES("src", "dst");
}

/* Large files are summed on another thread, and more of them than it queues. */
static void test_verdicts_stay_in_order_among_large_files(void)
{
    AUTO(pair) pair = pair_new(NULL);

    script(
        "mkdir src dst; for i in $(seq 10 79); do echo $i | tee src/$i src/$i-small >dst/$i; done;"
        "echo no >dst/42; truncate -s 9M src/?? dst/??");
    ASSERT_PUSHED(pair, .dry_run = true);
    ASSERT_INT(pair->stats.files_changed, 71);
    ASSERT_PUSHED(pair, 0);
    ASSERT_INT(pair->stats.overwritten, 1);
    ASSERT_TEXT(script("head -n 1 dst/42; cat dst/79-small"), "42\n79");
}

static void test_a_new_time_or_mode_costs_no_data(void)
{
    AUTO(pair) pair = pair_new(NULL);

    script("mkdir src; echo a >src/a; echo b >src/b; echo c >src/c");
    ASSERT_PUSHED(pair, 0);
    g_autofree char *inode = g_strdup(script("stat -c %i dst/a"));

    script("ln dst/c outside; touch -d 2001-01-01 src/a; chmod 600 src/b src/c");
    ASSERT_PUSHED(pair, 0);
    ASSERT_INT(pair->stats.bytes_changed + pair->stats.files_changed, 0);
    ASSERT_SAME_TREES("src", "dst");
    ASSERT_TEXT(script("stat -c %i dst/a"), inode);
    ASSERT_TEXT(script("stat -c %a outside"), "644");
}

static void test_a_change_that_keeps_size_and_time_is_found(void)
{
    AUTO(pair) pair = pair_new(NULL);

    script("mkdir src; echo old >src/f");
    ASSERT_PUSHED(pair, 0);
    script("echo new >src/f; touch -r dst/f src/f");
    ASSERT_PUSHED(pair, 0);
    ASSERT_TEXT(script("cat dst/f"), "new");
}

static void test_holes_stay_holes(void)
{
    AUTO(pair) pair = pair_new(NULL);
    struct stat status;

    script("mkdir src; truncate -s 100G src/f; truncate -s 500K src/small;"
           "for at in 5 50000000000; do echo data | dd of=src/f bs=1 seek=$at conv=notrunc "
           "status=none; done");
    ASSERT_PUSHED(pair, 0);
    CU_ASSERT(pair->stats.bytes_changed < MIB(5));
    script("echo more | dd of=src/f bs=1 seek=70000000000 conv=notrunc status=none");
    ASSERT_PUSHED(pair, 0);
    CU_ASSERT(stat("dst/f", &status) == 0 && status.st_blocks * 512 < MIB(8));
    ASSERT_INT(status.st_size, GIB(100));
    ASSERT_TEXT(script("cmp src/small dst/small; for at in 5 50000000000 70000000000; do"
                       " dd if=dst/f bs=1 skip=$at count=4 status=none; done"),
                "datadatamore");
    script("touch src/f");
    ASSERT_PUSHED(pair, 0);
    ASSERT_INT(pair->stats.files_changed, 0);
}

static void test_special_files_and_set_id_bits_are_left_out(void)
{
    AUTO(pair) pair = pair_new(NULL);

    script("mkdir src dst; mkfifo src/pipe dst/f; echo f >src/f; chmod 4755 src/f; echo keep "
           ">dst/pipe");
    ASSERT_PUSHED(pair, .delete_extra = true);
    ASSERT_INT(pair->stats.skipped, 1);
    ASSERT_TEXT(script("cat dst/pipe; stat -c '%a %F' dst/f"), "keep\n755 regular file");
    ASSERT_PUSH_FAILS(pair, ERR_INVALID, "neither a file nor a directory", .source = "src/pipe");
}

static void test_each_type_replaces_each_other(void)
{
    AUTO(pair) pair = pair_new(NULL);

    script("mkdir src dst outside; echo safe >outside/f; for old in f l d; do"
           " echo new >src/$old-f; ln -s new src/$old-l; mkdir src/$old-d; echo new >src/$old-d/f; "
           "done;"
           "for new in f l d; do echo old >dst/f-$new; mkdir dst/d-$new; done;"
           "ln -s ../outside dst/l-d; ln -s ../outside/f dst/l-f; ln -s ../outside dst/l-l");
    g_autofree char *outside = tree_describe("outside");

    ASSERT_PUSHED(pair, .dry_run = true);
    ASSERT_INT(pair->stats.overwritten, 8);
    ASSERT_PUSHED(pair, 0);
    ASSERT_INT(pair->stats.overwritten, 8);
    ASSERT_SAME_TREES("src", "dst");
    ASSERT_TREE("outside", outside);
}

static void test_a_directory_with_content_yields_only_to_delete(void)
{
    static const char *const excludes[] = { "precious", NULL };
    AUTO(pair) pair = pair_new(NULL);

    script("mkdir -p src dst/x/deep; echo new >src/x; echo other >src/y; echo old "
           ">dst/x/deep/precious");
    ASSERT_PUSH_FAILS(pair, ERR_EXISTS, "dst/x: a directory with content is in the way", 0);
    ASSERT_PUSH_FAILS(pair, ERR_EXISTS, "holds what may not be deleted", .delete_extra = true,
                      .excludes = excludes);
    ASSERT_TEXT(tree_names("dst"), "x x/deep x/deep/precious y ");
    ASSERT_PUSHED(pair, .delete_extra = true);
    ASSERT_INT(pair->stats.deleted, 3);
    ASSERT_SAME_TREES("src", "dst");
}

static void test_delete_spares_what_is_excluded_or_outside(void)
{
    static const char *const excludes[] = { "*.log", "cache/", NULL };
    AUTO(pair) pair = pair_new(NULL);

    script(
        "mkdir -p src/sub dst/sub dst/gone/locked dst/mixed dst/cache outside; echo '*.o' "
        ">src/sub/.gitignore;"
        "touch src/a src/new.log outside/f; cd dst; touch extra a.o sub/a.o gone/locked/f mixed/f"
        " mixed/x.log cache/f; ln -s ../outside out; chmod 0 gone/locked");
    ASSERT_PUSHED(pair, .excludes = excludes, .gitignore = true);
    script("test -e dst/extra");
    ASSERT_PUSHED(pair, .excludes = excludes, .gitignore = true, .delete_extra = true);
    ASSERT_INT(pair->stats.deleted, 7);
    ASSERT_TEXT(tree_names("dst"), "a cache cache/f mixed mixed/x.log sub sub/.gitignore sub/a.o ");
    ASSERT_TEXT(tree_names("outside"), "f ");
    script("touch src/cache");
    ASSERT_PUSH_FAILS(pair, ERR_EXISTS, "excluded is in the way", .excludes = excludes,
                      .delete_extra = true);
}

static void test_nothing_is_deleted_after_a_read_error(void)
{
    static const char *const breakages[] = { "chmod 0 src/m/f", "chmod 0 src/m" };
    AUTO(pair) pair = pair_new(NULL);

    script("mkdir -p src/a src/m src/z dst/a dst/m dst/z; touch src/m/f src/z/new dst/a/x dst/m/x "
           "dst/z/x");
    for (size_t i = 0; i < G_N_ELEMENTS(breakages); i++) {
        script(breakages[i]);
        ASSERT_PUSH_FAILS(pair, ERR_FAILED, "Permission denied", .delete_extra = true);
        ASSERT_INT(pair->stats.failed, 1);
        ASSERT_CONTAINS(pair_heard(pair), "could not read all of the source");
        ASSERT_TEXT(tree_names("dst"), "a a/x m m/x z z/new z/x ");
    }
}

static void test_a_missing_source_is_not_an_empty_tree(void)
{
    AUTO(pair) pair = pair_new(NULL);

    script("mkdir dst; touch dst/f; ln -s nowhere dangling");
    ASSERT_PUSH_FAILS(pair, ERR_GONE, "src: No such file", .delete_extra = true);
    ASSERT_PUSH_FAILS(pair, ERR_GONE, "dangling: No such file", "dangling", .delete_extra = true);
    ASSERT_TEXT(tree_names("dst"), "f ");
}

static const char differing_trees[] =
    "mkdir -p src/new src/clash dst/old; echo 1 >src/new/f; echo same | tee src/same >dst/same;"
    "echo ours >src/edited; echo theirs >dst/edited; touch dst/old/f dst/clash;"
    "ln -s a src/link; ln -s b dst/link; chmod 700 dst";

static void test_a_dry_run_counts_what_a_real_one_does(void)
{
    AUTO(pair) pair = pair_new(NULL);

    script(differing_trees);
    g_autofree char *before = tree_describe(".");

    ASSERT_PUSHED(pair, .dest = "no/such/place", .dry_run = true);
    ASSERT_INT(pair->stats.files_changed, 4);
    for (int dry_run = 1; dry_run >= 0; dry_run--) {
        ASSERT_PUSHED(pair, .dry_run = dry_run, .delete_extra = true);
        ASSERT_INT(pair->stats.files_changed, 3);
        ASSERT_INT(pair->stats.bytes_changed, 7);
        ASSERT_INT(pair->stats.overwritten, 3);
        ASSERT_INT(pair->stats.deleted, 2);
        if (dry_run)
            ASSERT_TREE(".", before);
    }
    ASSERT_SAME_TREES("src", "dst");
}

static void test_add_only_counts_what_it_holds_back(void)
{
    AUTO(pair) pair = pair_new(NULL);

    script(differing_trees);
    ASSERT_PUSHED(pair, .add_only = true, .delete_extra = true);
    ASSERT_INT(pair->stats.held_back, 5);
    ASSERT_INT(pair->stats.files_changed, 1);
    ASSERT_INT(pair->stats.bytes_changed, 2);
    ASSERT_INT(pair->stats.overwritten + pair->stats.deleted, 0);
    ASSERT_TEXT(tree_names("dst"), "clash edited link new new/f old old/f same ");
    ASSERT_TEXT(script("cat dst/edited; readlink dst/link; stat -c %a dst"), "theirs\nb\n700");
}

static void test_where_a_copy_lands(void)
{
    static const struct {
        const char *source, *dest;
        bool like_cp;
        const char *names;
    } cases[] = {
        { "src", "dst", true, "src src/f " },
        { "src/", "dst", true, "src src/f " },
        { "src/.", "dst", true, "f " },
        { "src", "dst/new", true, "new new/f " },
        { "src", "dst/new/", true, "new new/src new/src/f " },
        { "latest", "dst", true, "latest latest/f " },
        { "src/f", "dst", true, "f " },
        { "src/f", "dst/a/b", true, "a a/b " },
        { "src", "dst/", false, "f " },
        { "latest", "to-dst", false, "f " },
        { "src/f", "dst/g", false, "g " },
        { "src/f", "dst/", false, "f " },
    };
    AUTO(pair) pair = pair_new(NULL);

    script("mkdir src; echo f >src/f; ln -s src latest; ln -s dst to-dst");
    for (size_t i = 0; i < G_N_ELEMENTS(cases); i++) {
        script("rm -rf dst; mkdir dst");
        ASSERT_PUSHED(pair, cases[i].source, cases[i].dest, .like_cp = cases[i].like_cp);
        ASSERT_TEXT(tree_names("dst"), cases[i].names);
    }
}

static void test_wrong_dests_are_refused(void)
{
    AUTO(pair) pair = pair_new(NULL);

    script(
        "mkdir -p src/sub dst outside; echo f >src/f; echo file >file; ln -s ../outside dst/src");
    g_autofree char *before = tree_describe(".");

    ASSERT_PUSH_FAILS(pair, ERR_CREDENTIALS, "receiver: sender may not", .dest = "forbidden");
    ASSERT_PUSH_FAILS(pair, ERR_EXISTS, "is a directory and this is not", .dest = "file");
    ASSERT_PUSH_FAILS(pair, ERR_EXISTS, "is a directory and this is not", .like_cp = true);
    ASSERT_PUSH_FAILS(pair, ERR_EXISTS, "is a file and this is not", "file", .delete_extra = true);
    ASSERT_PUSH_FAILS(pair, ERR_FAILED, "Not a directory", .dest = "file/below");
    ASSERT_PUSH_FAILS(pair, ERR_INVALID, "the same directory", .dest = "src");
    ASSERT_PUSH_FAILS(pair, ERR_INVALID, "source is inside dest", "src/sub", "src",
                      .delete_extra = true);
    ASSERT_PUSH_FAILS(pair, ERR_INVALID, "needs a source and a dest", .dest = "");
    ASSERT_TREE(".", before);
}

static void test_a_dest_inside_the_source_is_passed_over(void)
{
    AUTO(pair) pair = pair_new(NULL);

    script("mkdir src; echo f >src/f");
    for (int i = 0; i < 2; i++)
        ASSERT_PUSHED(pair, .dest = "src/backup", .delete_extra = true);
    ASSERT_TEXT(tree_names("src"), "backup backup/f f ");
}

static void test_owners_messages_arrive_in_order(void)
{
    AUTO(pair) pair = pair_new(NULL);
    struct sync_service *service = pair->sender.service;

    CU_ASSERT(sync_send(service, pair->sender.peer, "one", 3, &pair->err));
    CU_ASSERT(sync_send(service, pair->sender.peer, "", 0, &pair->err));
    ASSERT_TEXT(pair_heard(pair), "sender: 3: one");
    ASSERT_TEXT(pair_heard(pair), "sender: 0: ");
    CU_ASSERT_FALSE(
        sync_send(service, pair->sender.peer, "", SYNC_MESSAGE_BYTES_MAX + 1, &pair->err));
    ASSERT_CONTAINS(pair->err.text, "over the limit");
}

const struct test tests[] = {
    { TEST(test_a_tree_arrives_as_it_was) },
    { TEST(test_more_files_than_the_listing_runs_ahead) },
    { TEST(test_paths_longer_than_the_kernel_takes) },
    { TEST(test_only_changed_chunks_are_sent) },
    { TEST(test_verdicts_stay_in_order_among_large_files) },
    { TEST(test_a_new_time_or_mode_costs_no_data) },
    { TEST(test_a_change_that_keeps_size_and_time_is_found) },
    { TEST(test_holes_stay_holes) },
    { TEST(test_special_files_and_set_id_bits_are_left_out) },
    { TEST(test_each_type_replaces_each_other) },
    { TEST(test_a_directory_with_content_yields_only_to_delete) },
    { TEST(test_delete_spares_what_is_excluded_or_outside) },
    { TEST(test_nothing_is_deleted_after_a_read_error) },
    { TEST(test_a_missing_source_is_not_an_empty_tree) },
    { TEST(test_a_dry_run_counts_what_a_real_one_does) },
    { TEST(test_add_only_counts_what_it_holds_back) },
    { TEST(test_where_a_copy_lands) },
    { TEST(test_wrong_dests_are_refused) },
    { TEST(test_a_dest_inside_the_source_is_passed_over) },
    { TEST(test_owners_messages_arrive_in_order) },
    { 0 },
};
