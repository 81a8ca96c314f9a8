/*
 * receive_list.c - judge each entry of the listing, and make the directories and links.
 *
 * A file is taken to be unchanged if its size, mode and mtime agree, and the source's ctime is
 * older than the copy's. Any other is compared by content, so a wrong guess costs no data.
 */
#include "transports/sync/receive.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>

#define CLOCK_TICKS_US 20000 /* a stamp can be this much older than the change that it marks */

/* What has an entry's name at dest. */
enum found {
    FOUND_NOTHING,
    FOUND_ENTRY,
    FOUND_HELD_BACK,
    FOUND_TROUBLE, /* which has been noted, or is left to the second pass */
    FOUND_THE_END, /* of the session */
};

void level_push(struct receiver *receiver, struct dir *dir, int state)
{
    struct level *level = g_new(struct level, 1);

    *level = (struct level){ receiver->level, dir_ref(dir), state };
    if (level->above && state == LEVEL_EXISTING && receiver->request.delete_extra)
        level->names = g_array_new(false, false, sizeof(uint64_t));
    receiver->level = level;
}

void level_pop(struct receiver *receiver)
{
    g_autofree struct level *level = receiver->level;

    receiver->level = level->above;
    dir_free(level->dir);
    if (level->names)
        g_array_unref(level->names);
}

static enum found found_errno(struct receiver *receiver, const char *name)
{
    return receive_failed(receiver, receiver->level->dir, name) ? FOUND_TROUBLE : FOUND_THE_END;
}

static enum found found_conflict(struct receiver *receiver, const char *name, const char *why)
{
    failures_add(&receiver->failures, receiver->level->dir, name, ERR_EXISTS, why);
    return FOUND_TROUBLE;
}

static enum found look_up(struct receiver *receiver, const struct record *record,
                          struct stat *status)
{
    static const enum found by_state[] = {
        [LEVEL_NEW] = FOUND_NOTHING,
        [LEVEL_HELD_BACK] = FOUND_HELD_BACK,
        [LEVEL_FAILED] = FOUND_TROUBLE,
    };
    const struct level *level = receiver->level;

    if (level->state != LEVEL_EXISTING)
        return by_state[level->state];
    sweep_spare(receiver, record->name);
    if (fstatat(level->dir->fd, record->name, status, AT_SYMLINK_NOFOLLOW) != 0)
        return errno == ENOENT ? FOUND_NOTHING : found_errno(receiver, record->name);
    bool is_directory = S_ISDIR(status->st_mode);

    if (is_directory == (record->head.type == RECORD_ENTER))
        return FOUND_ENTRY;
    if (receiver->request.add_only)
        return FOUND_HELD_BACK;
    if (ignore_matches(receiver->ignore, record->name, is_directory))
        return found_conflict(receiver, record->name, "something that is excluded is in the way");
    return FOUND_ENTRY;
}

static bool is_empty(struct dir *parent, const char *name)
{
    AUTO(dir) dir = dir_new(parent, name);
    g_autoptr(DIR) listing = dir_list(dir);

    return listing && !dir_next(listing);
}

/* For a file or a link, which cannot be renamed over a directory. */
static enum found look_up_and_clear(struct receiver *receiver, const struct record *record,
                                    struct stat *status)
{
    struct dir *dir = receiver->level->dir;
    enum found found = look_up(receiver, record, status);
    bool dry_run = receiver->request.dry_run, cleared;

    if (found == FOUND_HELD_BACK)
        receiver->result.held_back++;
    if (found != FOUND_ENTRY || !S_ISDIR(status->st_mode))
        return found;
    if (is_empty(dir, record->name)) {
        if (!dry_run && unlinkat(dir->fd, record->name, AT_REMOVEDIR) != 0)
            return found_errno(receiver, record->name);
        receiver->result.overwritten++;
        return FOUND_NOTHING;
    }
    if (!receiver->request.delete_extra)
        return found_conflict(receiver, record->name,
                              "a directory with content is in the way; only `delete` replaces it");
    bool gone_now = dry_run || sweep_acts(receiver, record);

    if (!sweep_obstacle(receiver, record, &cleared))
        return FOUND_THE_END;
    if (!cleared)
        return found_conflict(receiver, record->name,
                              "a directory is in the way, and holds what may not be deleted");
    return gone_now ? FOUND_NOTHING : FOUND_TROUBLE;
}

/* Directories */

/* Leaves the mode of a new directory open to its owner, until its content has arrived. */
static enum found directory_prepare(struct receiver *receiver, const struct record *record,
                                    struct dir *dir)
{
    const struct sync_request *request = &receiver->request;
    struct stat status = { 0 };
    enum found found = look_up(receiver, record, &status);
    int parent = dir->parent->fd;

    if (found == FOUND_ENTRY && S_ISDIR(status.st_mode)) {
        if (!request->dry_run && !request->add_only)
            dir_unlock(dir, status.st_mode);
        return dir_fd(dir) >= 0 ? FOUND_ENTRY : found_errno(receiver, dir->name);
    }
    if (found != FOUND_ENTRY && found != FOUND_NOTHING)
        return found;
    if (!request->dry_run &&
        ((found == FOUND_ENTRY && unlinkat(parent, dir->name, 0) != 0) ||
         mkdirat(parent, dir->name, record->head.mode | S_IRWXU) != 0 || dir_fd(dir) < 0))
        return found_errno(receiver, dir->name);
    receiver->result.overwritten += found == FOUND_ENTRY;
    return FOUND_NOTHING;
}

bool receive_enter(struct receiver *receiver, const struct record *record)
{
    static const int states[] = {
        [FOUND_NOTHING] = LEVEL_NEW,
        [FOUND_ENTRY] = LEVEL_EXISTING,
        [FOUND_HELD_BACK] = LEVEL_HELD_BACK,
        [FOUND_TROUBLE] = LEVEL_FAILED,
    };
    AUTO(dir) dir = dir_new(receiver->level->dir, record->name);

    if (dir->depth > DEPTH_MAX || record->head.data_size > IGNORE_BYTES_MAX)
        return session_malformed(receiver->session, "a directory is over the limits");
    enum found found = directory_prepare(receiver, record, dir);

    if (found == FOUND_THE_END)
        return false;
    if (dir->depth == 1 && found == FOUND_ENTRY && receiver->dest->made)
        found = FOUND_NOTHING;
    receiver->dest->made = false;
    receiver->result.directories_made += found == FOUND_NOTHING;
    if (found == FOUND_HELD_BACK && receiver->level->state == LEVEL_EXISTING)
        receiver->result.held_back++;
    level_push(receiver, dir, states[found]);
    ignore_enter(receiver->ignore, record->name, (const char *)record->data,
                 record->head.data_size);
    return true;
}

bool receive_leave(struct receiver *receiver, const struct record *record)
{
    int state = receiver->level->state;

    if (!sweep_level(receiver, record))
        return false;
    level_pop(receiver);
    ignore_leave(receiver->ignore);
    bool labelled = state == LEVEL_NEW || (state == LEVEL_EXISTING && !receiver->request.add_only);

    answer(receiver->answers, labelled ? VERDICT_WANTED : VERDICT_NONE);
    return true;
}

bool receive_spare(struct receiver *receiver, const struct record *record)
{
    sweep_spare(receiver, record->name);
    return true;
}

/* Links */

static bool link_points_to(int dir, const char *name, const struct record *record)
{
    char target[PATH_MAX];

    return readlinkat(dir, name, target, sizeof target) == record->head.data_size &&
           memcmp(target, record->data, record->head.data_size) == 0;
}

static bool link_make(struct receiver *receiver, const struct record *record, bool replaces)
{
    g_autofree char *target = g_strndup((const char *)record->data, record->head.data_size);
    struct temp_name temp = temp_name_small(receiver->session->id, receiver->temps++);
    const struct timespec times[] = { { .tv_nsec = UTIME_OMIT }, record->mtime };
    const char *name = replaces ? temp.text : record->name;
    int dir = receiver->level->dir->fd;

    receiver->level->written = true;
    return symlinkat(target, dir, name) == 0 &&
           utimensat(dir, name, times, AT_SYMLINK_NOFOLLOW) == 0 &&
           (!replaces || renameat(dir, name, dir, record->name) == 0);
}

bool receive_link(struct receiver *receiver, const struct record *record)
{
    const struct sync_request *request = &receiver->request;
    const struct dir *dir = receiver->level->dir;
    size_t size = record->head.data_size;
    struct stat status = { 0 };

    if (size == 0 || size >= PATH_MAX || memchr(record->data, '\0', size))
        return session_malformed(receiver->session, "a link's target is not a path");
    enum found found = look_up_and_clear(receiver, record, &status);
    bool exists = found == FOUND_ENTRY;

    if (!exists && found != FOUND_NOTHING)
        return found != FOUND_THE_END;
    bool same = exists && link_points_to(dir->fd, record->name, record);

    if (exists && request->add_only) {
        receiver->result.held_back += !same;
        return true;
    }
    if (same && time_equal(status.st_mtim, record->mtime))
        return true;
    if (!request->dry_run && !link_make(receiver, record, exists))
        return receive_failed(receiver, dir, record->name);
    receiver->result.files_changed += !same;
    receiver->result.overwritten += exists && !same;
    return true;
}

/* Files */

static bool looks_unchanged(const struct receiver *receiver, const struct record *record,
                            const struct stat *status)
{
    int64_t copied_us = status->st_ctim.tv_sec * G_USEC_PER_SEC + status->st_ctim.tv_nsec / 1000;

    return S_ISREG(status->st_mode) && status->st_size == record->head.size &&
           time_equal(status->st_mtim, record->mtime) &&
           (status->st_mode & ALLPERMS) == receive_file_mode(record) &&
           record->head.stamp < copied_us - receiver->clock_lead_us - CLOCK_TICKS_US;
}

bool receive_file(struct receiver *receiver, const struct record *record)
{
    const struct sync_request *request = &receiver->request;
    struct level *level = receiver->level;
    struct stat status = { 0 };
    enum found found = look_up_and_clear(receiver, record, &status);
    bool exists = found == FOUND_ENTRY;

    if (found == FOUND_THE_END)
        return false;
    if (exists ? looks_unchanged(receiver, record, &status) : found != FOUND_NOTHING) {
        answer(receiver->answers, VERDICT_NONE);
        return true;
    }
    bool with_part = level->state == LEVEL_EXISTING && receive_resumes(receiver, record) &&
                     !request->dry_run && !(exists && request->add_only);

    receiver->result.modes_changed += exists && !request->add_only && S_ISREG(status.st_mode) &&
                                      (status.st_mode & ALLPERMS) != receive_file_mode(record);
    level->written = true;
    if (level->names)
        sweep_spare(receiver, temp_name_part(record->name).text);
    __attribute__((cleanup(basis_done))) struct basis basis =
        exists || with_part ? basis_open(level->dir, record->name, record->head.size, with_part)
                            : BASIS_NONE;

    if (exists || basis.part >= 0)
        return answer_compare(receiver->answers, &basis, record->head.size, exists);
    answer(receiver->answers, VERDICT_WANTED);
    return true;
}
