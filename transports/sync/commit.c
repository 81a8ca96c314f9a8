#include "transports/sync/commit.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>

#include "transports/sync/monitor.h"

#define GROUP_ITEMS 512 /* are worth starting on; so are fewer, once they have waited */
#define GROUP_WAIT_MS 100
#define GROUP_ITEMS_MAX 16384
#define GROUP_DESCRIPTORS_MAX 256
#define FEW_FILES 16 /* are flushed one by one, which does not wait for other programs' writes */

struct item {
    struct dir *dir;
    int fd;
    mode_t mode;
    struct timespec mtime;
    struct temp_name temp; /* empty for the directory itself */
    char name[];
};

struct commit {
    struct failures *failures;
    bool add_only;
    GThread *thread;

    struct monitor monitor;
    GPtrArray *queued;
    unsigned descriptors; /* that the queued items keep open */
    bool busy, hurry, closing;
};

static void item_free(void *data)
{
    struct item *item = data;

    fd_close(&item->fd);
    dir_free(item->dir);
    g_free(item);
}

static bool item_is_file(const struct item *item)
{
    return *item->temp.text;
}

/* Some file systems cannot flush, and say so with other codes. */
static bool flushed(int result)
{
    return result == 0 || (errno != EIO && errno != ENOSPC && errno != EDQUOT);
}

static bool item_flush(const struct item *item)
{
    if (item->fd >= 0)
        return flushed(fsync(item->fd));
    AUTO_FD fd = dir_open_file(item->dir, item->temp.text, O_RDONLY);

    return flushed(fd >= 0 ? fsync(fd) : syncfs(item->dir->fd));
}

/* Flushes the directories of the group's files, or the whole of their file systems. */
static bool group_flush_directories(const GPtrArray *group, bool whole)
{
    const struct dir *last = NULL;
    dev_t device = 0;

    EACH(const struct item, item, group) {
        struct stat status;

        if (!item_is_file(item) || item->dir == last)
            continue;
        last = item->dir;
        if (fstat(last->fd, &status) != 0 ||
            (whole ? status.st_dev != device && !flushed(syncfs(last->fd))
                   : !flushed(fsync(last->fd))))
            return false;
        device = status.st_dev;
    }
    return true;
}

static bool item_rename(const struct item *item, bool add_only)
{
    int dir = item->dir->fd;

    if (!add_only)
        return renameat(dir, item->temp.text, dir, item->name) == 0;
    if (renameat2(dir, item->temp.text, dir, item->name, RENAME_NOREPLACE) == 0)
        return true;
    /* NFS does not have that flag. */
    return errno == EINVAL && linkat(dir, item->temp.text, dir, item->name, 0) == 0 &&
           unlinkat(dir, item->temp.text, 0) == 0;
}

/* A directory that belongs to somebody else, such as a mount point, keeps its mode and time. */
static bool item_finish_directory(const struct item *item)
{
    const struct timespec times[] = { { .tv_nsec = UTIME_OMIT }, item->mtime };
    int fd = item->dir->fd;
    struct stat status;

    return (fstat(fd, &status) == 0 &&
            ((status.st_mode & ALLPERMS) == item->mode || fchmod(fd, item->mode) == 0) &&
            (time_equal(status.st_mtim, item->mtime) || futimens(fd, times) == 0)) ||
           errno == EPERM;
}

static void group_run(const struct commit *commit, const GPtrArray *group)
{
    unsigned files = 0;

    EACH(const struct item, item, group)
        files += item_is_file(item);
    bool many = files > FEW_FILES;
    int flush_error = many && !group_flush_directories(group, true) ? errno : 0;

    EACH(const struct item, item, group) {
        if (!item_is_file(item)) {
            if (!item_finish_directory(item))
                failures_add_errno(commit->failures, item->dir, NULL);
            continue;
        }
        errno = flush_error;
        if (flush_error || (!many && !item_flush(item)) || !item_rename(item, commit->add_only)) {
            failures_add_errno(commit->failures, item->dir, item->name);
            unlinkat(item->dir->fd, item->temp.text, 0);
        }
    }
    if (!group_flush_directories(group, many))
        failures_add_errno(commit->failures, ((struct item *)group->pdata[0])->dir, NULL);
}

/* Under the lock. NULL once there will be no more. */
static GPtrArray *commit_take_group(struct commit *commit)
{
    while (commit->queued->len == 0 && !commit->closing)
        monitor_wait(&commit->monitor);
    if (commit->queued->len == 0)
        return NULL;
    int64_t deadline_us = g_get_monotonic_time() + GROUP_WAIT_MS * G_TIME_SPAN_MILLISECOND;

    while (!commit->hurry &&
           monitor_wait_until(&commit->monitor, &commit->monitor.changed, deadline_us))
        continue;
    GPtrArray *group = commit->queued;

    commit->queued = g_ptr_array_new_with_free_func(item_free);
    commit->descriptors = 0;
    commit->hurry = false;
    return group;
}

static void *commit_run(void *data)
{
    struct commit *commit = data;
    HOLD(&commit->monitor);

    for (GPtrArray *group; (group = commit_take_group(commit));) {
        commit->busy = true;
        monitor_wake(&commit->monitor);
        monitor_leave(&commit->monitor);
        group_run(commit, group);
        g_ptr_array_unref(group);
        monitor_enter(&commit->monitor);
        commit->busy = false;
        monitor_wake(&commit->monitor);
    }
    return NULL;
}

static void commit_add(struct commit *commit, const struct item *head, const char *name)
{
    size_t size = strlen(name) + 1;
    struct item *item = g_malloc(sizeof *item + size);
    HOLD(&commit->monitor);

    *item = *head;
    memcpy(item->name, name, size);
    while (commit->queued->len >= GROUP_ITEMS_MAX || commit->descriptors >= GROUP_DESCRIPTORS_MAX)
        monitor_wait(&commit->monitor);
    const struct item *last = array_at(commit->queued, commit->queued->len - 1);

    commit->descriptors += (item->fd >= 0) + (!last || last->dir != item->dir);
    g_ptr_array_add(commit->queued, item);
    bool enough =
        commit->queued->len >= GROUP_ITEMS || commit->descriptors >= GROUP_DESCRIPTORS_MAX;

    if (!last || (enough && !commit->hurry))
        monitor_wake(&commit->monitor);
    commit->hurry |= enough;
}

void commit_file(struct commit *commit, struct dir *dir, const struct temp_name *temp,
                 const char *name, int fd)
{
    commit_add(commit, &(struct item){ dir_ref(dir), fd, .temp = *temp }, name);
}

void commit_directory(struct commit *commit, struct dir *dir, mode_t mode, struct timespec mtime)
{
    commit_add(commit, &(struct item){ dir_ref(dir), -1, mode, mtime }, "");
}

void commit_wait(struct commit *commit)
{
    HOLD(&commit->monitor);

    commit->hurry = commit->queued->len > 0;
    monitor_wake(&commit->monitor);
    while (commit->queued->len > 0 || commit->busy)
        monitor_wait(&commit->monitor);
}

struct commit *commit_new(struct failures *failures, bool add_only)
{
    struct commit *commit = g_new0(struct commit, 1);

    commit->failures = failures;
    commit->add_only = add_only;
    commit->queued = g_ptr_array_new_with_free_func(item_free);
    commit->monitor = (struct monitor)MONITOR_INIT;
    commit->thread = g_thread_new("sync-commit", commit_run, commit);
    return commit;
}

void commit_free(struct commit *commit)
{
    if (!commit)
        return;
    monitor_enter(&commit->monitor);
    commit->closing = commit->hurry = true;
    monitor_wake(&commit->monitor);
    monitor_leave(&commit->monitor);
    g_thread_join(commit->thread);
    g_ptr_array_unref(commit->queued);
    g_free(commit);
}
