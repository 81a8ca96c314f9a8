/*
 * sweep.c - remove from dest what the source lacks.
 *
 * 1. One walk both counts and deletes, so a dry run says what a real one would do.
 * 2. What is excluded stays, and so does each directory above it. So does another file system.
 */
#include "transports/sync/receive.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>

struct sweep {
    struct receiver *receiver;
    bool acts;
    bool stopped; /* the session has ended */
};

static bool sweep_entry(struct sweep *sweep, struct dir *dir, const char *name);

static uint64_t name_sum(const char *name)
{
    return sum_of(name, strlen(name)).low;
}

static int sum_order(const void *a, const void *b)
{
    uint64_t x = *(const uint64_t *)a, y = *(const uint64_t *)b;

    return (x > y) - (x < y);
}

void sweep_spare(struct receiver *receiver, const char *name)
{
    if (!receiver->level->names)
        return;
    uint64_t sum = name_sum(name);

    g_array_append_val(receiver->level->names, sum);
}

static bool is_spared(const GArray *names, const char *name)
{
    uint64_t sum = name_sum(name);

    return names->len > 0 && bsearch(&sum, names->data, names->len, sizeof sum, sum_order);
}

bool sweep_acts(const struct receiver *receiver, const struct record *record)
{
    const struct sync_request *request = &receiver->request;

    return record->head.flags & RECORD_MAY_DELETE && request->delete_extra && !request->dry_run &&
           !request->add_only && receiver->failures.count == 0;
}

/* Returns false, as for an entry that stays. */
static bool sweep_failed(struct sweep *sweep, const struct dir *dir, const char *name)
{
    failures_add_errno(&sweep->receiver->failures, dir, name);
    return false;
}

/* Whether all of them are gone, or would be. */
static bool sweep_entries(struct sweep *sweep, struct dir *dir)
{
    g_autoptr(DIR) listing = dir_list(dir);
    bool emptied = true;

    /* Counting changes no mode, so it has to leave this one to the pass that deletes. */
    if (!listing)
        return (errno == EACCES && !sweep->acts) || sweep_failed(sweep, dir, NULL);
    for (const struct dirent *entry; !sweep->stopped && (entry = dir_next(listing));)
        emptied &= sweep_entry(sweep, dir, entry->d_name);
    return !sweep->stopped && (errno == 0 || sweep_failed(sweep, dir, NULL)) && emptied;
}

static bool sweep_directory(struct sweep *sweep, struct dir *parent, const char *name,
                            const struct stat *status)
{
    AUTO(dir) dir = dir_new(parent, name);
    struct stat above;

    if (fstat(parent->fd, &above) != 0 || above.st_dev != status->st_dev || dir->depth > DEPTH_MAX)
        return false;
    bool unlocked = sweep->acts && dir_unlock(dir, status->st_mode);

    ignore_enter(sweep->receiver->ignore, name, NULL, 0);
    bool emptied = sweep_entries(sweep, dir);

    ignore_leave(sweep->receiver->ignore);
    if (unlocked && !emptied)
        fchmod(dir->fd, status->st_mode & ALLPERMS);
    return emptied;
}

/* Whether it is gone, or would be. */
static bool sweep_entry(struct sweep *sweep, struct dir *dir, const char *name)
{
    struct receiver *receiver = sweep->receiver;
    bool ours = temp_name_is_part(name) || temp_name_is_small(name);
    struct stat status;

    sweep->stopped = !session_check(receiver->session);
    if (sweep->stopped)
        return false;
    if (fstatat(dir->fd, name, &status, AT_SYMLINK_NOFOLLOW) != 0)
        return errno == ENOENT || sweep_failed(sweep, dir, name);
    bool is_directory = S_ISDIR(status.st_mode);

    if ((!ours && ignore_matches(receiver->ignore, name, is_directory)) ||
        (is_directory && !sweep_directory(sweep, dir, name, &status)))
        return false;
    if (sweep->acts && unlinkat(dir->fd, name, is_directory ? AT_REMOVEDIR : 0) != 0)
        return sweep_failed(sweep, dir, name);
    if (receiver->request.add_only)
        receiver->result.held_back += !ours;
    else if (sweep->acts || receiver->request.dry_run)
        receiver->result.deleted += !ours;
    else
        receiver->would_delete = true;
    return true;
}

bool sweep_obstacle(struct receiver *receiver, const struct record *record, bool *cleared)
{
    struct sweep sweep = { receiver, sweep_acts(receiver, record) };

    *cleared = sweep_entry(&sweep, receiver->level->dir, record->name);
    return !sweep.stopped;
}

bool sweep_level(struct receiver *receiver, const struct record *leave)
{
    const struct level *level = receiver->level;
    struct sweep sweep = { receiver, sweep_acts(receiver, leave) };
    bool tidies = !receiver->request.dry_run;
    bool prunes = level->names && leave->head.flags & RECORD_FAULTLESS;

    if (level->state != LEVEL_EXISTING || !(prunes || (tidies && level->written)))
        return true;
    g_autoptr(DIR) listing = dir_list(level->dir);

    if (!listing)
        return receive_failed(receiver, level->dir, NULL);
    if (prunes)
        g_array_sort(level->names, sum_order);
    for (const struct dirent *entry; !sweep.stopped && (entry = dir_next(listing));) {
        const char *name = entry->d_name;

        if (temp_name_is_small(name)) {
            if (tidies && !temp_name_is_from(name, receiver->session->id))
                unlinkat(level->dir->fd, name, 0);
        } else if (prunes && !is_spared(level->names, name)) {
            sweep_entry(&sweep, level->dir, name);
        }
    }
    return !sweep.stopped && (errno == 0 || receive_failed(receiver, level->dir, NULL));
}
