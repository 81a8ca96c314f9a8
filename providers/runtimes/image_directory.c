#include "providers/runtimes/image_directory.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <sys/sendfile.h>

struct survey {
    found_fn visit;
    void *arg;
    bool public_only;
    struct stat top;
};

struct copy {
    struct tree *tree;
    GHashTable *linked; /* the first path of each inode that has several */
};

int found_open(const struct found *found, struct error *err)
{
    int fd = openat(found->parent, found->name, O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC);

    if (fd < 0)
        error_errno(err, "cannot read it");
    return fd;
}

static bool found_fill(void *found, int to, struct error *err)
{
    AUTO_FD from = found_open(found, err);
    ssize_t count;

    if (from < 0)
        return false;
    while ((count = sendfile(to, from, NULL, GIB(1))) > 0)
        continue;
    return count == 0 || error_errno(err, "cannot copy it");
}

static GPtrArray *names_read(int fd)
{
    struct dirent **entries;
    int count = scandirat(fd, ".", &entries, NULL, NULL);
    GPtrArray *names;

    if (count < 0)
        return NULL;
    names = g_ptr_array_new_with_free_func(g_free);
    for (int i = 0; i < count; i++) {
        if (!str_equal(entries[i]->d_name, ".") && !str_equal(entries[i]->d_name, ".."))
            g_ptr_array_add(names, g_strdup(entries[i]->d_name));
        free(entries[i]);
    }
    free(entries);
    g_ptr_array_sort(names, string_compare);
    return names;
}

static bool survey_name(struct survey *survey, int parent, const char *name, const char *path,
                        unsigned depth, struct error *err);

static bool survey_children(struct survey *survey, const struct found *found, unsigned depth,
                            struct error *err)
{
    AUTO_FD fd = openat(found->parent, found->name, O_PATH | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    g_autoptr(GPtrArray) names = fd < 0 ? NULL : names_read(fd);

    if (!names)
        return error_errno(err, "cannot read %.200s", found->entry.path);
    if (depth > TREE_DEPTH_MAX)
        return error_set(err, ERR_INVALID, "%.200s: it is deeper than the limit of %d directories",
                         found->entry.path, TREE_DEPTH_MAX);
    EACH(const char, name, names) {
        g_autofree char *path = g_build_filename(found->entry.path, name, NULL);

        if (!survey_name(survey, fd, name, path, depth + 1, err))
            return false;
    }
    return true;
}

static bool survey_name(struct survey *survey, int parent, const char *name, const char *path,
                        unsigned depth, struct error *err)
{
    struct found found = { .parent = parent, .name = name };
    const struct stat *status = &found.status;
    g_autofree char *target = NULL;

    if (fstatat(parent, name, &found.status, AT_SYMLINK_NOFOLLOW) != 0)
        return error_errno(err, "%.200s", path);
    if (depth == 0)
        survey->top = *status;
    if (survey->public_only && !(status->st_mode & S_IROTH))
        return true;
    if (S_ISLNK(status->st_mode)) {
        target = g_malloc0(PATH_MAX + 1);
        if (readlinkat(parent, name, target, PATH_MAX) < 0)
            return error_errno(err, "%.200s", path);
    }
    found.entry = (struct tree_entry){
        .path = path,
        .target = target,
        .mode = status->st_mode,
        .uid = status->st_uid == survey->top.st_uid ? 0 : status->st_uid,
        .gid = status->st_gid == survey->top.st_gid ? 0 : status->st_gid,
        .size = status->st_size,
        .mtime = status->st_mtim,
        .fill = found_fill,
        .arg = &found,
    };
    if (!survey->visit(survey->arg, &found, err))
        return false;
    return !S_ISDIR(status->st_mode) || status->st_dev != survey->top.st_dev ||
           survey_children(survey, &found, depth, err);
}

bool directory_each(const char *path, const char *as, bool public_only, found_fn visit, void *arg,
                    struct error *err)
{
    return survey_name(&(struct survey){ visit, arg, public_only }, AT_FDCWD, path, as, 0, err);
}

static bool found_copy(void *arg, const struct found *found, struct error *err)
{
    const struct stat *status = &found->status;
    struct tree_entry entry = found->entry;
    struct copy *copy = arg;

    if (S_ISREG(status->st_mode) && status->st_nlink > 1) {
        g_autofree char *inode =
            g_strdup_printf("%ju %ju", (uintmax_t)status->st_dev, (uintmax_t)status->st_ino);

        entry.target = g_hash_table_lookup(copy->linked, inode);
        if (entry.target)
            entry.mode = 0;
        else
            g_hash_table_insert(copy->linked, g_steal_pointer(&inode), g_strdup(entry.path));
    }
    return tree_add(copy->tree, &entry, err);
}

bool directory_copy(const char *path, const char *as, bool public_only, struct tree *tree,
                    struct error *err)
{
    g_autoptr(GHashTable) linked = g_hash_table_new_full(g_str_hash, g_str_equal, g_free, g_free);

    return directory_each(path, as, public_only, found_copy, &(struct copy){ tree, linked }, err);
}
