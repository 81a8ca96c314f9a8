#include "transports/sync/dest.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>

#include "base/text.h"

/*
 * Claims are read locks on single bytes of the root directory, so they work between processes, need
 * no file, and end with their holder. A path has two bytes: one for the push whose dest it is, and
 * one for those whose dests lie within it. A push sets its own and then looks for its rivals'.
 */
enum claim_byte {
    CLAIM_WHOLE,
    CLAIM_WITHIN,
};

static struct flock claim_lock(const char *path, size_t length, enum claim_byte byte, short type)
{
    off_t start = (off_t)(sum_of(path, length).low >> 3) * 2 + byte;

    return (struct flock){ .l_type = type, .l_whence = SEEK_SET, .l_start = start, .l_len = 1 };
}

static bool claim_is_held(int fd, const char *path, size_t length, enum claim_byte byte)
{
    struct flock lock = claim_lock(path, length, byte, F_WRLCK);

    return fcntl(fd, F_OFD_GETLK, &lock) == 0 && lock.l_type != F_UNLCK;
}

/* A descriptor that holds the claim, or -1 with errno, which is EBUSY if there is a rival. */
static int claim_try(const char *path)
{
    AUTO_FD fd = open("/", O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    size_t whole = strlen(path);

    for (size_t length = 1; fd >= 0 && length <= whole; length++) {
        if (length < whole && path[length] != '/')
            continue;
        struct flock lock =
            claim_lock(path, length, length == whole ? CLAIM_WHOLE : CLAIM_WITHIN, F_RDLCK);

        if (fcntl(fd, F_OFD_SETLK, &lock) != 0)
            return -1;
        if (claim_is_held(fd, path, length, CLAIM_WHOLE) ||
            (length == whole && claim_is_held(fd, path, length, CLAIM_WITHIN))) {
            errno = EBUSY;
            return -1;
        }
    }
    return g_steal_fd(&fd);
}

static bool dest_refuse(struct sync_session *session, const char *path, enum error_kind kind,
                        const char *why)
{
    g_autofree char *shown = text_printable(path);

    error_set(session->err, kind, "%.800s: %s", shown, why);
    return false;
}

static bool dest_refuse_errno(struct sync_session *session, const char *path)
{
    return dest_refuse(session, path, ERR_FAILED, g_strerror(errno));
}

static bool dest_claim(struct dest *dest, struct sync_session *session)
{
    int64_t deadline_us = g_get_monotonic_time() + session->hooks->timeout_ms * 1000;

    while ((dest->claim = claim_try(dest->path)) < 0) {
        if (errno != EBUSY)
            return dest_refuse_errno(session, "/");
        if (g_get_monotonic_time() > deadline_us)
            return dest_refuse(session, dest->path, ERR_BUSY, "another copy is writing there");
        if (!session_check(session))
            return false;
        g_usleep(g_random_int_range(2000, 20000)); /* Two that saw each other must not again. */
    }
    return true;
}

/* Sets `path`, and `marker` if one is or should be there. */
static bool dest_locate(struct dest *dest, struct sync_session *session, const char *path,
                        const char *source_name, uint64_t flags)
{
    g_autofree char *real = realpath(path, NULL);

    if (!real && errno != ENOENT)
        return dest_refuse_errno(session, path);
    bool slash = g_str_has_suffix(path, "/");
    bool inside =
        *source_name && (flags & OPEN_LIKE_CP ? slash || g_file_test(path, G_FILE_TEST_IS_DIR)
                                              : slash && !(flags & OPEN_DIRECTORY));

    if (flags & OPEN_LIKE_CP && flags & OPEN_DIRECTORY && *source_name && !slash) {
        g_autofree char *key = g_strconcat("/", source_name, NULL); /* which no file is called */
        struct temp_name marker = temp_name_part(key);
        g_autofree char *marker_path = g_build_filename(path, marker.text, NULL);

        if (!real || access(marker_path, F_OK) == 0) {
            dest->marker = marker;
            inside = false;
        }
    }
    dest->path = g_build_filename(real ? real : path, inside ? source_name : NULL, NULL);
    return true;
}

/* Splits `path`, and takes the links out of its parent. */
static bool dest_open_parent(struct dest *dest, struct sync_session *session, bool dry_run)
{
    for (size_t length = strlen(dest->path); length > 1 && dest->path[length - 1] == '/';)
        dest->path[--length] = '\0';
    g_autofree char *parent = g_path_get_dirname(dest->path);

    dest->name = g_path_get_basename(dest->path);
    if (str_equal(dest->name, "/") || str_equal(dest->name, ".") || str_equal(dest->name, ".."))
        return dest_refuse(session, dest->path, ERR_INVALID, "a dest needs a name of its own");
    if (!dry_run && g_mkdir_with_parents(parent, 0777) != 0)
        return dest_refuse_errno(session, parent);
    g_autofree char *real = realpath(parent, NULL);

    if (!real && !(dry_run && errno == ENOENT))
        return dest_refuse_errno(session, parent);
    dest->parent = dir_new(NULL, real ? real : parent);
    g_free(dest->path);
    dest->path = g_build_filename(dest->parent->name, dest->name, NULL);
    return !real || dir_fd(dest->parent) >= 0 || dest_refuse_errno(session, parent);
}

static bool dest_make_directory(struct dest *dest, struct sync_session *session)
{
    AUTO(dir) dir = dir_new(dest->parent, dest->name);

    if (mkdirat(dest->parent->fd, dest->name, 0700) != 0)
        return errno == EEXIST || dest_refuse_errno(session, dest->path);
    dest->made = true;
    if (!*dest->marker.text)
        return true;
    AUTO_FD fd = dir_open_file(dir, dest->marker.text, O_WRONLY | O_CREAT);

    return fd >= 0 || dest_refuse_errno(session, dest->path);
}

/* The top is never replaced by something of another type: that is more likely a slip. */
static bool dest_inspect(struct dest *dest, struct sync_session *session, bool wants_directory)
{
    struct stat status;

    if (lstat(dest->path, &status) != 0)
        return errno == ENOENT || dest_refuse_errno(session, dest->path);
    if (!wants_directory)
        return S_ISREG(status.st_mode) || S_ISLNK(status.st_mode) ||
               dest_refuse(session, dest->path, ERR_EXISTS,
                           "the source is a file and this is not; name a file as dest");
    if (!S_ISDIR(status.st_mode))
        return dest_refuse(session, dest->path, ERR_EXISTS,
                           "the source is a directory and this is not; remove it first");
    dest->accept = (struct wire_accept){ status.st_ino, disk_identity(&status) };
    return true;
}

struct dest *dest_open(struct sync_session *session, const char *path, const char *source_name,
                       uint64_t open_flags)
{
    bool dry_run = open_flags & OPEN_DRY_RUN, directory = open_flags & OPEN_DIRECTORY;
    AUTO(dest) dest = g_new0(struct dest, 1);

    dest->claim = -1;
    if (!dest_locate(dest, session, path, source_name, open_flags) ||
        !dest_open_parent(dest, session, dry_run) || (!dry_run && !dest_claim(dest, session)) ||
        (!dry_run && directory && !dest_make_directory(dest, session)) ||
        !dest_inspect(dest, session, directory))
        return NULL;
    return g_steal_pointer(&dest);
}

void dest_release(struct dest *dest)
{
    fd_close(&dest->claim);
}

void dest_free(struct dest *dest)
{
    if (!dest)
        return;
    dest_release(dest);
    dir_free(dest->parent);
    g_free(dest->name);
    g_free(dest->path);
    g_free(dest);
}
