/*
 * cgroup_driver.c - `cgroup_driver SITE MEMORY` puts a child in a box's cgroup. It prints the
 * child's cgroups and then its own, and removes it all. A refusal is printed in their place.
 */
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>

#include "base/file.h"
#include "providers/runtimes/cgroup.h"

static bool own_print(struct error *err)
{
    g_autoptr(GString) text = g_string_new(NULL);

    return file_read("/proc/self/cgroup", MIB(1), text, err) &&
           dprintf(STDOUT_FILENO, "%s", text->str) > 0;
}

static bool box_visit(struct cgroups *cgroups, int64_t memory, struct error *err)
{
    struct cgroup_door door;
    int status = -1;

    if (!cgroup_make(cgroups, "box", &(struct box_config){ .memory = memory }, &door, err))
        return false;
    if (fork() == 0)
        _exit(!cgroup_door_enter(&door) || !own_print(err));
    wait(&status);
    cgroup_door_close(&door);
    return (status == 0 || error_set(err, ERR_FAILED, "the child could not enter")) &&
           own_print(err) && cgroup_remove(cgroups, "box", err) && cgroups_purge(cgroups, err);
}

int main(int argc, char **argv)
{
    struct cgroups *cgroups = cgroups_new(&(struct site){ .directory = argv[1] });
    struct error err = { 0 };

    if (!box_visit(cgroups, strtoll(argv[2], NULL, 10), &err))
        printf("%s: %s\n", error_kind_name(err.kind), err.text);
    cgroups_free(cgroups);
    return EXIT_SUCCESS;
}
