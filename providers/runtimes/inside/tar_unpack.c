/*
 * tar_unpack.c - places entries among a user's own files. Unlike an image's tree (image_tree.h), it
 * follows no link at all, leaves directories that are there as they are, and loses no file.
 */
#include "providers/runtimes/inside/tar.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <sys/stat.h>

#include "providers/runtimes/image_tar.h"
#include "providers/runtimes/inside/io.h"

struct unpacker {
    int base;            /* the directory that entries go under */
    char *top;           /* the only name that the archive may have at its top, if there is one */
    char *new_top;       /* what that becomes, unless the destination is the base itself */
    bool only_directory; /* the destination ends in a slash */
    struct error *err;
};

/* A name in a directory that was reached through no link. */
struct spot {
    int parent;
    char *name;
};

static void spot_done(struct spot *spot)
{
    fd_close(&spot->parent);
    g_free(spot->name);
}

#define AUTO_SPOT __attribute__((cleanup(spot_done))) struct spot

static bool path_refuse(const struct unpacker *unpacker, const char *path, const char *why)
{
    return error_set(unpacker->err, ERR_INVALID, "bad archive: %.200s %s", path, why);
}

/* An entry's path as names from the base. There are none for the base itself. */
static GPtrArray *path_parts(struct unpacker *unpacker, const char *path)
{
    g_autoptr(GPtrArray) parts = g_ptr_array_new_with_free_func(g_free);
    g_auto(GStrv) names = NULL;

    if (!*path || strlen(path) >= PATH_MAX) {
        path_refuse(unpacker, "an entry", "has no name, or too long a one");
        return NULL;
    }
    names = g_strsplit(path, "/", -1);
    if (*path == '/' || g_strv_contains((const char *const *)names, "..")) {
        path_refuse(unpacker, path, "points outside the destination");
        return NULL;
    }
    if (!unpacker->top && unpacker->new_top)
        unpacker->top = g_strdup(names[0]);
    if (unpacker->top && !str_equal(names[0], unpacker->top)) {
        error_set(unpacker->err, ERR_INVALID,
                  "bad archive: it holds %.200s, but only %s may be in it", path, unpacker->top);
        return NULL;
    }
    if (unpacker->new_top)
        str_set(&names[0], unpacker->new_top);
    for (char **name = names; *name; name++)
        if (**name && !str_equal(*name, "."))
            g_ptr_array_add(parts, g_strdup(*name));
    return g_steal_pointer(&parts);
}

/* Makes it if need be. It stays open to its owner, since its entries are still to come. */
static int directory_enter(const struct unpacker *unpacker, int parent, const char *name,
                           mode_t mode, const char *path)
{
    int fd = openat(parent, name, O_PATH | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);

    if (fd < 0 && errno == ENOENT && mkdirat(parent, name, mode | S_IRWXU) == 0)
        fd = openat(parent, name, O_PATH | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    if (fd < 0 && (errno == ENOTDIR || errno == ELOOP))
        error_set(unpacker->err, ERR_INVALID, "%.200s: %s is a link or a file, not a directory",
                  path, name);
    else if (fd < 0)
        io_error(unpacker->err, path);
    return fd;
}

static bool spot_find(struct unpacker *unpacker, const char *path, struct spot *spot)
{
    g_autoptr(GPtrArray) parts = path_parts(unpacker, path);

    if (!parts)
        return false;
    spot->name = parts->len ? g_ptr_array_steal_index(parts, parts->len - 1) : g_strdup(".");
    spot->parent = fcntl(unpacker->base, F_DUPFD_CLOEXEC, 0);
    EACH(const char, name, parts) {
        AUTO_FD above = spot->parent;

        spot->parent = directory_enter(unpacker, above, name, ACCESSPERMS, path);
        if (spot->parent < 0)
            return false;
    }
    return true;
}

static bool file_make(const struct unpacker *unpacker, const struct tree_entry *entry, int parent,
                      const char *name)
{
    const struct timespec times[] = { { .tv_nsec = UTIME_OMIT }, entry->mtime };
    AUTO_FD fd =
        openat(parent, name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, entry->mode & ACCESSPERMS);

    if (fd >= 0 && entry->fill(entry->arg, fd, unpacker->err) && futimens(fd, times) == 0)
        return true;
    return unpacker->err->kind != ERR_INVALID && io_error(unpacker->err, entry->path);
}

static bool draft_make(struct unpacker *unpacker, const struct tree_entry *entry, int parent,
                       const char *name)
{
    const char *path = entry->path;
    AUTO_SPOT source = { .parent = -1 };

    if (!entry->mode)
        return spot_find(unpacker, entry->target, &source) &&
               (linkat(source.parent, source.name, parent, name, 0) == 0 ||
                io_error(unpacker->err, path));
    if (S_ISLNK(entry->mode))
        return symlinkat(entry->target, parent, name) == 0 || io_error(unpacker->err, path);
    if (S_ISREG(entry->mode))
        return file_make(unpacker, entry, parent, name);
    return path_refuse(unpacker, path, "is not a file, a directory or a link");
}

static bool spot_replace(struct unpacker *unpacker, const struct tree_entry *entry,
                         const struct spot *spot)
{
    const char *path = entry->path;
    g_autofree char *draft = io_draft_name();
    struct stat old;
    bool ok;

    if (unpacker->only_directory)
        return error_set(unpacker->err, ERR_GONE, "%s/: no such directory", unpacker->new_top);
    if (fstatat(spot->parent, spot->name, &old, AT_SYMLINK_NOFOLLOW) == 0 &&
        !S_ISREG(old.st_mode) && !S_ISLNK(old.st_mode))
        return error_set(unpacker->err, ERR_INVALID,
                         "%.200s: %s is there already, and is not a file or a link", path,
                         spot->name);
    ok = draft_make(unpacker, entry, spot->parent, draft) &&
         (renameat(spot->parent, draft, spot->parent, spot->name) == 0 ||
          io_error(unpacker->err, path));
    /* A rename between two links to one file leaves both. */
    if (!ok || !entry->mode)
        unlinkat(spot->parent, draft, 0);
    return ok;
}

static bool entry_unpack(void *arg, const struct tree_entry *entry, struct error *err)
{
    struct unpacker *unpacker = arg;
    const char *path = entry->path;
    AUTO_SPOT spot = { .parent = -1 };
    AUTO_FD directory = -1;

    if (!spot_find(unpacker, path, &spot))
        return false;
    if (!S_ISDIR(entry->mode))
        return spot_replace(unpacker, entry, &spot);
    unpacker->only_directory = false;
    directory = directory_enter(unpacker, spot.parent, spot.name, entry->mode & ACCESSPERMS, path);
    return directory >= 0;
}

static bool entries_unpack(struct unpacker *unpacker, int input)
{
    g_autoptr(tar_reader) reader = archive_read_new();
    char rest[IO_BLOCK_BYTES];

    archive_read_support_format_tar(reader);
    if (archive_read_open_fd(reader, input, IO_BLOCK_BYTES) != ARCHIVE_OK)
        return tar_error(reader, unpacker->err);
    if (!tar_each(reader, entry_unpack, unpacker, unpacker->err))
        return false;
    while (TEMP_FAILURE_RETRY(read(input, rest, sizeof rest)) > 0)
        continue;
    return true;
}

static bool base_open(struct unpacker *unpacker, const char *path)
{
    g_autofree char *bare = g_strdup(path);
    g_autofree char *parent = NULL;

    unpacker->base = open(path, O_PATH | O_DIRECTORY | O_CLOEXEC);
    if (unpacker->base >= 0)
        return true;
    if (!*path || (errno != ENOENT && errno != ENOTDIR))
        return io_error(unpacker->err, path);
    while (g_str_has_suffix(bare, "/")) {
        unpacker->only_directory = true;
        *strrchr(bare, '/') = '\0';
    }
    parent = g_path_get_dirname(bare);
    unpacker->new_top = g_path_get_basename(bare);
    unpacker->base = open(parent, O_PATH | O_DIRECTORY | O_CLOEXEC);
    return unpacker->base >= 0 || io_error(unpacker->err, parent);
}

bool tar_unpack_at(int input, const char *path, const char *name, struct error *err)
{
    struct unpacker unpacker = { .top = g_strdup(name), .err = err };
    bool ok = base_open(&unpacker, path) && entries_unpack(&unpacker, input);

    fd_close(&unpacker.base);
    g_free(unpacker.top);
    g_free(unpacker.new_top);
    return ok;
}
