/*
 * storage_remove.c - removes a tree that somebody hostile made. It follows no link, enters no
 * mount, and holds one directory open at a time, so depth costs it nothing but memory.
 */
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <sys/stat.h>

#include "base/work.h"
#include "providers/runtimes/kernel.h"
#include "providers/runtimes/storage.h"

/* A directory that is yet to be removed. */
struct pending {
    bool entered;
    ino_t parent;
    char name[];
};

static void pending_push(GPtrArray *stack, const char *name)
{
    size_t size = strlen(name) + 1;
    struct pending *pending = g_malloc0(sizeof *pending + size);

    memcpy(pending->name, name, size);
    g_ptr_array_add(stack, pending);
}

/* Removes all but a directory that has entries, which is left for later. */
static bool entry_remove(int at, const char *name, bool directory, GPtrArray *stack)
{
    if (!directory && unlinkat(at, name, 0) == 0)
        return true;
    if ((directory || errno == EISDIR) && unlinkat(at, name, AT_REMOVEDIR) == 0)
        return true;
    if (errno != ENOTEMPTY && errno != EEXIST)
        return errno == ENOENT;
    pending_push(stack, name);
    return true;
}

static bool entries_remove(int at, GPtrArray *stack)
{
    DIR *listing = fdopendir(fcntl(at, F_DUPFD_CLOEXEC, 0));
    const struct dirent *entry;
    bool good = true;

    if (!listing)
        return false;
    /* cppcheck-suppress readdirCalled */
    while (good && (entry = readdir(listing)))
        if (!str_equal(entry->d_name, ".") && !str_equal(entry->d_name, ".."))
            good = entry_remove(at, entry->d_name, entry->d_type == DT_DIR, stack);
    closedir(listing);
    return good;
}

static ino_t inode_of(int fd)
{
    struct stat status;

    return fstat(fd, &status) == 0 ? status.st_ino : 0;
}

static bool walk_to(int *at, const char *name)
{
    int next = open_resolved(*at, name, O_DIRECTORY, RESOLVE_NO_SYMLINKS | RESOLVE_NO_XDEV);

    if (next < 0)
        return false;
    close(*at);
    *at = next;
    return true;
}

static bool walk_step(int *at, GPtrArray *stack)
{
    struct pending *pending = stack->pdata[stack->len - 1];

    if (!pending->entered) {
        pending->entered = true;
        pending->parent = inode_of(*at);
        if (geteuid() != 0 && fchmodat(*at, pending->name, S_IRWXU, 0) != 0)
            return false;
        return walk_to(at, pending->name) && entries_remove(*at, stack);
    }
    if (!walk_to(at, ".."))
        return false;
    /* If it was moved meanwhile, this could be anywhere. */
    if (inode_of(*at) != pending->parent) {
        errno = ESTALE;
        return false;
    }
    if (unlinkat(*at, pending->name, AT_REMOVEDIR) != 0)
        return false;
    g_ptr_array_set_size(stack, (int)stack->len - 1);
    return true;
}

bool storage_remove_now(const char *path, struct error *err)
{
    g_autofree char *parent = g_path_get_dirname(path);
    g_autofree char *name = g_path_get_basename(path);
    g_autoptr(GPtrArray) stack = g_ptr_array_new_with_free_func(g_free);
    AUTO_FD at = open(parent, O_PATH | O_DIRECTORY | O_CLOEXEC);
    bool good = at < 0 ? errno == ENOENT : entry_remove(at, name, false, stack);

    while (good && stack->len)
        good = walk_step(&at, stack);
    if (!good) {
        error_errno(err, "cannot remove %s", path);
        err->kind = ERR_FAILED;
    }
    return good;
}

static bool remove_work(void *path, struct error *err)
{
    return storage_remove_now(path, err);
}

struct future *storage_remove(const struct site *site, const char *path)
{
    return work_start(site->loop, remove_work, g_strdup(path), g_free);
}
