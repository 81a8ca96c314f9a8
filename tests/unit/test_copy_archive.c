#include <fcntl.h>

#include "base/file.h"
#include "providers/runtimes/inside/tar.h"
#include "tests/support/unit.h"

/* Packs one path, for a receiver that asked for another. */
static bool copy(const char *packed, const char *asked, struct error *err)
{
    AUTO_FD archive = open("archive", O_RDWR | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
    g_autofree char *name = tar_name(asked);

    CU_ASSERT(tar_pack(packed, archive, err));
    ASSERT_INT(lseek(archive, 0, SEEK_SET), 0);
    return tar_unpack_at(archive, "home", name, err);
}

static void test_only_what_was_asked_for_arrives(void)
{
    static const char *const others[] = { "box/.profile", "box/.", "box" };
    struct error err = { 0 };

    CU_ASSERT(file_make_directory("home", &err) && file_make_directory("box", &err) &&
              file_write("box/.profile", "theirs", -1, 0644, &err));
    for (size_t i = 0; i < G_N_ELEMENTS(others); i++) {
        CU_ASSERT_FALSE(copy(others[i], "/out/result", &err));
        ASSERT_INT(err.kind, ERR_INVALID);
        ASSERT_CONTAINS(err.text, "only result may");
    }
    ASSERT_INT(rmdir("home"), 0);
    CU_ASSERT(file_make_directory("home", &err) && copy("box/", "/any/box/", &err));
    CU_ASSERT(g_file_test("home/box/.profile", G_FILE_TEST_IS_REGULAR));
}

const struct test tests[] = {
    { TEST(test_only_what_was_asked_for_arrives) },
    { 0 },
};
