#include "providers/runtimes/inside/tar.h"

#include <archive.h>
#include <archive_entry.h>
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <sys/stat.h>

#include "providers/runtimes/inside/io.h"

struct packer {
    struct archive *archive;
    GString *name; /* of the entry at hand, in the archive */
    struct error *err;
    char block[IO_BLOCK_BYTES];
};

char *tar_name(const char *path)
{
    g_autofree char *name = g_path_get_basename(path);

    return str_equal(name, "/") || str_equal(name, "..") ? g_strdup(".") : g_steal_pointer(&name);
}

static bool output_failed(const struct packer *packer)
{
    return error_set(packer->err, ERR_FAILED, "cannot write the archive: %s",
                     g_strerror(archive_errno(packer->archive)));
}

static bool header_write(struct packer *packer, const struct stat *status, const char *target)
{
    struct archive_entry *entry = archive_entry_new();
    int result;

    archive_entry_copy_pathname(entry, packer->name->str);
    archive_entry_set_mode(entry, status->st_mode);
    archive_entry_set_mtime(entry, MAX(status->st_mtime, 0), 0);
    archive_entry_set_size(entry, S_ISREG(status->st_mode) ? status->st_size : 0);
    if (target)
        archive_entry_copy_symlink(entry, target);
    result = archive_write_header(packer->archive, entry);
    archive_entry_free(entry);
    return result >= ARCHIVE_WARN || output_failed(packer);
}

static bool file_pack(struct packer *packer, int parent, const char *name)
{
    AUTO_FD fd = openat(parent, name, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);
    struct stat status;

    if (fd < 0 || fstat(fd, &status) != 0)
        return io_error(packer->err, packer->name->str);
    if (!header_write(packer, &status, NULL))
        return false;
    for (off_t left = status.st_size; left > 0;) {
        ssize_t count = read(fd, packer->block, MIN(left, IO_BLOCK_BYTES));

        if (count < 0)
            return io_error(packer->err, packer->name->str);
        if (count == 0)
            return error_set(packer->err, ERR_FAILED, "%s: it shrank while it was read",
                             packer->name->str);
        if (archive_write_data(packer->archive, packer->block, count) != count)
            return output_failed(packer);
        left -= count;
    }
    return true;
}

static bool link_pack(struct packer *packer, int parent, const char *name,
                      const struct stat *status)
{
    ssize_t length = readlinkat(parent, name, packer->block, PATH_MAX);

    if (length < 0)
        return io_error(packer->err, packer->name->str);
    packer->block[length] = '\0';
    return header_write(packer, status, packer->block);
}

static bool entry_pack(struct packer *packer, int parent, const char *name,
                       const struct stat *status);

static bool child_pack(struct packer *packer, int parent, const char *name)
{
    size_t length = packer->name->len;
    struct stat status;

    if (str_equal(name, ".") || str_equal(name, ".."))
        return true;
    g_string_append_printf(packer->name, "/%s", name);
    if (packer->name->len >= PATH_MAX)
        return error_set(packer->err, ERR_FAILED, "a path is too long: %s", packer->name->str);
    if (fstatat(parent, name, &status, AT_SYMLINK_NOFOLLOW) != 0) {
        if (errno != ENOENT)
            return io_error(packer->err, packer->name->str);
    } else if (!entry_pack(packer, parent, name, &status)) {
        return false;
    }
    g_string_truncate(packer->name, length);
    return true;
}

static bool directory_pack(struct packer *packer, int parent, const char *name,
                           const struct stat *status)
{
    AUTO_FD fd = openat(parent, name, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    struct dirent **children = NULL;
    int count = fd < 0 ? -1 : scandirat(fd, ".", &children, NULL, alphasort);
    bool ok;

    if (count < 0)
        return io_error(packer->err, packer->name->str);
    ok = header_write(packer, status, NULL);
    for (int i = 0; i < count; i++) {
        ok = ok && child_pack(packer, fd, children[i]->d_name);
        free(children[i]);
    }
    free(children);
    return ok;
}

static bool can_travel(const struct stat *status)
{
    return S_ISREG(status->st_mode) || S_ISDIR(status->st_mode) || S_ISLNK(status->st_mode);
}

static bool entry_pack(struct packer *packer, int parent, const char *name,
                       const struct stat *status)
{
    if (!can_travel(status))
        return true;
    if (S_ISDIR(status->st_mode))
        return directory_pack(packer, parent, name, status);
    return S_ISLNK(status->st_mode) ? link_pack(packer, parent, name, status)
                                    : file_pack(packer, parent, name);
}

/* GNU's format, since it keeps a name's bytes whatever they encode. */
bool tar_pack(const char *path, int output, struct error *err)
{
    g_autofree char *name = tar_name(path);
    g_autoptr(GString) entry_name = g_string_new(name);
    struct packer packer = { .name = entry_name, .err = err };
    struct stat status;
    bool ok;

    if (lstat(path, &status) != 0)
        return io_error(err, path);
    if (!can_travel(&status))
        return error_set(err, ERR_FAILED, "%s: not a file, a directory or a link", path);
    packer.archive = archive_write_new();
    archive_write_set_format_gnutar(packer.archive);
    archive_write_set_bytes_per_block(packer.archive, IO_BLOCK_BYTES);
    archive_write_set_bytes_in_last_block(packer.archive, 1);
    ok = (archive_write_open_fd(packer.archive, output) == ARCHIVE_OK || output_failed(&packer)) &&
         entry_pack(&packer, AT_FDCWD, path, &status) &&
         (archive_write_close(packer.archive) == ARCHIVE_OK || output_failed(&packer));
    archive_write_free(packer.archive);
    return ok;
}
