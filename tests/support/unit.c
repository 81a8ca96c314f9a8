#include "tests/support/unit.h"

#include <CUnit/Basic.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/file.h"

static char *directory;

void unit_assert_int(int64_t actual, int64_t expected, const char *what, const char *file, int line)
{
    g_autofree char *text = g_strdup_printf("%s is %" G_GINT64_FORMAT ", not %" G_GINT64_FORMAT,
                                            what, actual, expected);

    CU_assertImplementation(actual == expected, line, text, file, "", CU_FALSE);
}

void unit_assert_text(const char *actual, const char *expected, bool whole, const char *file,
                      int line)
{
    bool good = whole ? str_equal(actual, expected) : actual && strstr(actual, expected);
    g_autofree char *text =
        g_strdup_printf("\"%s\" %s \"%s\"", actual ? actual : "(null)", whole ? "is not" : "lacks",
                        expected ? expected : "(null)");

    CU_assertImplementation(good, line, text, file, "", CU_FALSE);
}

const char *unit_directory(void)
{
    return directory;
}

static void test_begin(void)
{
    g_autofree char *path = g_strdup(g_getenv("PATH"));

    directory = g_strdup("/tmp/gpuprov-test-XXXXXX");
    if (!g_mkdtemp(directory) || chdir(directory) != 0)
        g_error("cannot make a directory for the test");
    clearenv();
    g_setenv("PATH", path, true);
    g_setenv("HOME", directory, true);
    g_setenv("AWS_EC2_METADATA_DISABLED", "true", true);
}

static void test_end(void)
{
    struct error err = { 0 };

    if (chdir("/") != 0 || !file_remove_tree(directory, &err))
        g_error("cannot remove %s: %s", directory, err.text);
    g_clear_pointer(&directory, g_free);
}

int main(int argc, char **argv)
{
    CU_pSuite suite;
    unsigned failures;

    signal(SIGPIPE, SIG_IGN);
    setvbuf(stdout, NULL, _IONBF, 0);
    CU_initialize_registry();
    suite =
        CU_add_suite_with_setup_and_teardown(basename(argv[0]), NULL, NULL, test_begin, test_end);
    for (const struct test *test = tests; test->name; test++)
        if (argc < 2 || strstr(test->name, argv[1]))
            CU_add_test(suite, test->name, test->run);
    CU_basic_set_mode(CU_BRM_VERBOSE);
    CU_basic_run_tests();
    failures = CU_get_number_of_failures();
    CU_cleanup_registry();
    return failures ? 1 : 0;
}
