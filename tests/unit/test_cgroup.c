#include <signal.h>
#include <stdio.h>
#include <sys/wait.h>

#include "base/file.h"
#include "providers/runtimes/cgroup.h"
#include "tests/support/unit.h"

DEFINE_AUTO(cgroups)

static const struct box_config limited = { .pids = 100 };

/* NULL, after saying that the test is skipped, where this user can make no cgroup. */
static struct cgroups *cgroups_at(const char *directory)
{
    AUTO(cgroups) cgroups = cgroups_new(&(struct site){ .directory = directory });
    struct error err = { 0 };

    if (cgroups_check(cgroups, &limited, &err))
        return g_steal_pointer(&cgroups);
    ASSERT_INT(err.kind, ERR_UNAVAILABLE);
    ASSERT_CONTAINS(err.text, "`pids` cannot be enforced");
    printf("skipped '%s'\n", err.text);
    return NULL;
}

/* The first that the site has recorded. */
static char *place_recorded(void)
{
    char *text = NULL;

    CU_ASSERT_FATAL(g_file_get_contents("cgroups", &text, NULL, NULL));
    return g_strdelimit(text, "\n", '\0');
}

/* A child that has entered, and stopped. */
static pid_t tenant_start(struct cgroups *cgroups)
{
    struct cgroup_door door;
    struct error err = { 0 };
    int status = 0;
    pid_t child;

    CU_ASSERT(cgroup_make(cgroups, "box", &limited, &door, &err));
    child = fork();
    if (child == 0)
        _exit(cgroup_door_enter(&door) && raise(SIGSTOP));
    cgroup_door_close(&door);
    waitpid(child, &status, WUNTRACED);
    CU_ASSERT_FATAL(WIFSTOPPED(status));
    return child;
}

static void tenant_end(pid_t child)
{
    kill(child, SIGKILL);
    waitpid(child, NULL, 0);
}

static void test_removal_waits_for_the_last_process(void)
{
    AUTO(cgroups) cgroups = cgroups_at(unit_directory());
    g_autofree char *place = NULL;
    struct error err = { 0 };
    pid_t child;

    if (!cgroups)
        return;
    child = tenant_start(cgroups);
    place = place_recorded();
    CU_ASSERT_FALSE(cgroup_remove(cgroups, "box", &err));
    ASSERT_INT(err.kind, ERR_BUSY);
    CU_ASSERT_FALSE(cgroups_purge(cgroups, &err));
    tenant_end(child);
    CU_ASSERT(cgroup_remove(cgroups, "box", &err) && cgroup_remove(cgroups, "box", &err));
    CU_ASSERT(cgroups_purge(cgroups, &err));
    CU_ASSERT_FALSE(g_file_test(place, G_FILE_TEST_EXISTS));
    CU_ASSERT_FALSE(g_file_test("cgroups", G_FILE_TEST_EXISTS));
}

static void test_places_are_found_by_the_record(void)
{
    AUTO(cgroups) earlier = cgroups_at(unit_directory());
    AUTO(cgroups) later = NULL;
    g_autofree char *place = NULL;
    struct error err = { 0 };

    if (!earlier)
        return;
    tenant_end(tenant_start(earlier));
    place = place_recorded();
    /* By another name the site has other places, as it has for an agent in another cgroup. */
    later = cgroups_at(".");
    CU_ASSERT(cgroups_purge(later, &err));
    CU_ASSERT_FALSE(g_file_test(place, G_FILE_TEST_EXISTS));
}

const struct test tests[] = {
    { TEST(test_removal_waits_for_the_last_process) },
    { TEST(test_places_are_found_by_the_record) },
    { 0 },
};
