/*
 * image_tree.c - the kernel is never given more than one name, and never follows a link.
 *
 * openat2() would not do: RESOLVE_IN_ROOT stops a link at the top where this must refuse it.
 *
 * Every name that was written or passed through has a node. Whiteouts and tree_finish() go by the
 * nodes, so they cost what the archive holds, whatever else is in the directory.
 */
#include "providers/runtimes/image_tree.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>

#define LINKS_MAX 40
#define NOBODY 65534
#define WHITEOUT ".wh."
#define OPAQUE ".wh..wh..opq"
/* Past this many entries, flushing the whole file system is quicker than flushing each. */
#define FLUSHED_SINGLY_MAX 2000

struct node {
    struct node *parent;
    char *name;
    GHashTable *children;
    mode_t mode; /* 0 for a directory that was only passed through */
    struct timespec mtime;
    unsigned depth;
    unsigned written, cleared; /* the last layer to write it or under it, and to make it opaque */
};

/* An open directory. */
struct place {
    struct node *node;
    int fd;
};

struct tree {
    struct place top;
    struct place last; /* the parent of the last entry, since the next is mostly its sibling */
    char *last_path;
    struct id_map ids;
    unsigned layer;
    bool whiteouts;
    uint64_t count;
};

static const struct timespec TIME_KEPT = { .tv_nsec = UTIME_OMIT };

static void node_free(void *arg)
{
    struct node *node = arg;

    if (node->children)
        g_hash_table_unref(node->children);
    g_free(node->name);
    g_free(node);
}

static struct node *node_find(const struct node *parent, const char *name)
{
    return parent->children ? g_hash_table_lookup(parent->children, name) : NULL;
}

static struct node *node_get(struct node *parent, const char *name)
{
    struct node *node = node_find(parent, name);

    if (node)
        return node;
    if (!parent->children)
        parent->children = g_hash_table_new_full(g_str_hash, g_str_equal, NULL, node_free);
    node = g_new(struct node, 1);
    *node = (struct node){ .parent = parent, .name = g_strdup(name), .depth = parent->depth + 1 };
    g_hash_table_insert(parent->children, node->name, node);
    return node;
}

static GList *node_children(const struct node *node)
{
    return node->children ? g_hash_table_get_values(node->children) : NULL;
}

static void node_mark(struct node *node, unsigned layer)
{
    for (; node && node->written != layer; node = node->parent)
        node->written = layer;
}

static int directory_open(int parent, const char *name, int access)
{
    return openat(parent, name, access | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
}

static void place_done(struct place *place)
{
    fd_close(&place->fd);
}

#define AUTO_PLACE __attribute__((cleanup(place_done))) struct place

/* Takes the descriptor, which is -1 if opening it failed. */
static bool place_move(struct place *place, struct node *node, int fd, struct error *err)
{
    if (fd < 0)
        return error_errno(err, "cannot open its directory");
    place_done(place);
    *place = (struct place){ node, fd };
    return true;
}

/* From the top, since ".." leads elsewhere if somebody has moved the directory. */
static bool place_go(struct tree *tree, struct place *place, struct node *node, struct error *err)
{
    if (!node->parent)
        return place_move(place, node, directory_open(tree->top.fd, ".", O_PATH), err);
    return place_go(tree, place, node->parent, err) &&
           place_move(place, node, directory_open(place->fd, node->name, O_PATH), err);
}

static unsigned id_shift(int64_t id, unsigned first, unsigned count)
{
    if (id >= 0 && id < count)
        return first + (unsigned)id;
    return count > NOBODY ? first + NOBODY : first;
}

static bool owner_set(const struct tree *tree, int parent, const char *name,
                      const struct tree_entry *entry)
{
    const struct id_map *ids = &tree->ids;

    return fchownat(parent, name, id_shift(entry->uid, ids->uid, ids->count),
                    id_shift(entry->gid, ids->gid, ids->count), AT_SYMLINK_NOFOLLOW) == 0;
}

/* Makes the directory unless it is there, and notes what it is to become. */
static bool directory_write(struct tree *tree, int parent, const char *name, struct node *node,
                            const struct tree_entry *entry, struct error *err)
{
    AUTO_FD fd = -1;

    if ((mkdirat(parent, name, S_IRWXU) != 0 && errno != EEXIST) ||
        (fd = directory_open(parent, name, O_RDONLY)) < 0 || fchmod(fd, S_IRWXU) != 0 ||
        !owner_set(tree, fd, ".", entry))
        return error_errno(err, "cannot make the directory");
    node->mode = entry->mode;
    node->mtime = entry->mtime;
    return true;
}

struct walk {
    struct tree *tree;
    struct place *place;
    unsigned links;
};

static bool walk_path(struct walk *walk, const char *path, bool create, struct error *err);

static bool walk_link(struct walk *walk, const char *name, struct error *err)
{
    g_autofree char *target = g_malloc0(PATH_MAX + 1);

    if (readlinkat(walk->place->fd, name, target, PATH_MAX) < 0)
        return error_set(err, ERR_INVALID, "%s is not a directory", name);
    if (++walk->links > LINKS_MAX)
        return error_set(err, ERR_INVALID, "it leads through more than %d links", LINKS_MAX);
    if (*target == '/' && !place_go(walk->tree, walk->place, walk->tree->top.node, err))
        return false;
    return walk_path(walk, target, false, err);
}

static bool walk_name(struct walk *walk, const char *name, bool create, struct error *err)
{
    const struct tree_entry implied = { .mode = S_IFDIR | 0755, .mtime = TIME_KEPT };
    struct place *place = walk->place;
    int fd;

    if (str_equal(name, ".."))
        return place->node->parent ? place_go(walk->tree, place, place->node->parent, err)
                                   : error_set(err, ERR_INVALID, "it points outside the root");
    if (place->node->depth >= TREE_DEPTH_MAX)
        return error_set(err, ERR_INVALID, "it is deeper than the limit of %d directories",
                         TREE_DEPTH_MAX);
    fd = directory_open(place->fd, name, O_PATH);
    if (fd < 0 && (errno == ENOTDIR || errno == ELOOP))
        return walk_link(walk, name, err);
    if (fd < 0 && errno == ENOENT) {
        if (!create)
            return error_set(err, ERR_INVALID, "it points outside the root, which has no %s", name);
        if (!directory_write(walk->tree, place->fd, name, node_get(place->node, name), &implied,
                             err))
            return false;
        fd = directory_open(place->fd, name, O_PATH);
    }
    return place_move(place, fd < 0 ? NULL : node_get(place->node, name), fd, err);
}

static bool walk_path(struct walk *walk, const char *path, bool create, struct error *err)
{
    g_auto(GStrv) names = g_strsplit(path, "/", 0);

    for (char **name = names; *name; name++)
        if (**name && !str_equal(*name, ".") && !walk_name(walk, *name, create, err))
            return false;
    return true;
}

static bool place_find(struct tree *tree, struct place *place, const char *path, bool create,
                       struct error *err)
{
    return place_go(tree, place, tree->top.node, err) &&
           walk_path(&(struct walk){ tree, place }, path, create, err);
}

static bool path_check(const char *path, struct error *err)
{
    g_autofree char *framed = g_strconcat("/", path, "/", NULL);

    if (strlen(path) >= PATH_MAX)
        return error_set(err, ERR_INVALID, "its name is longer than the limit of %d bytes",
                         PATH_MAX - 1);
    return !strstr(framed, "/../") || error_set(err, ERR_INVALID, "it points outside the root");
}

/* Removes what layers other than `kept` wrote at a node, and under it. Layers count from 1. */
static bool node_prune(struct tree *tree, int parent, struct node *node, unsigned kept,
                       struct error *err);

static bool children_prune(struct tree *tree, int parent, const char *name, struct node *node,
                           unsigned kept, struct error *err)
{
    g_autoptr(GList) children = NULL;
    AUTO_FD fd = -1;

    if (!node->children || (kept && node->cleared == kept))
        return true;
    node->cleared = kept;
    children = node_children(node);
    if ((fd = directory_open(parent, name, O_PATH)) < 0)
        return error_errno(err, "cannot open %s", name);
    for (const GList *child = children; child; child = child->next)
        if (!node_prune(tree, fd, child->data, kept, err))
            return false;
    return true;
}

static bool name_remove(int parent, const char *name, struct error *err)
{
    return unlinkat(parent, name, 0) == 0 || errno == ENOENT ||
           (errno == EISDIR && unlinkat(parent, name, AT_REMOVEDIR) == 0) ||
           error_errno(err, "cannot replace %s", name);
}

static bool node_prune(struct tree *tree, int parent, struct node *node, unsigned kept,
                       struct error *err)
{
    if (!children_prune(tree, parent, node->name, node, kept, err))
        return false;
    if (kept && node->written == kept)
        return true;
    if (!name_remove(parent, node->name, err))
        return false;
    /* The way to the last parent may have led through it. */
    if (!S_ISREG(node->mode))
        g_clear_pointer(&tree->last_path, g_free);
    g_hash_table_remove(node->parent->children, node->name);
    return true;
}

static bool whiteout_apply(struct tree *tree, const char *name, struct error *err)
{
    const struct place *at = &tree->last;
    struct node *hidden = node_find(at->node, name + strlen(WHITEOUT));

    node_mark(at->node, tree->layer);
    if (str_equal(name, OPAQUE))
        return children_prune(tree, at->fd, ".", at->node, tree->layer, err);
    return !hidden || node_prune(tree, at->fd, hidden, tree->layer, err);
}

/* Clears the way for an entry. A directory stays for another. */
static bool name_clear(struct tree *tree, const char *name, mode_t mode, struct error *err)
{
    const struct place *at = &tree->last;
    struct stat old;

    if (fstatat(at->fd, name, &old, AT_SYMLINK_NOFOLLOW) != 0)
        return errno == ENOENT || error_errno(err, "cannot make it");
    if (S_ISDIR(old.st_mode) && S_ISDIR(mode))
        return true;
    return node_prune(tree, at->fd, node_get(at->node, name), 0, err);
}

static bool hard_link_write(struct tree *tree, const char *name, const char *target,
                            struct error *err)
{
    g_autofree char *parent = g_path_get_dirname(target), *base = g_path_get_basename(target);
    AUTO_PLACE from = { .fd = -1 };
    struct stat status;

    if (!path_check(target, err) || !place_find(tree, &from, parent, false, err))
        return false;
    if (*base == '/' || fstatat(from.fd, base, &status, AT_SYMLINK_NOFOLLOW) != 0 ||
        S_ISDIR(status.st_mode))
        return error_set(err, ERR_INVALID, "it points outside the root, which has no file %s",
                         target);
    if (from.node == tree->last.node && str_equal(base, name))
        return true;
    if (!name_clear(tree, name, 0, err))
        return false;
    node_get(tree->last.node, name)->mode = status.st_mode;
    return linkat(from.fd, base, tree->last.fd, name, 0) == 0 ||
           error_errno(err, "cannot link it to %s", target);
}

static bool regular_write(int parent, const char *name, const struct tree_entry *entry,
                          struct error *err)
{
    AUTO_FD fd = -1;

    if (entry->staged)
        return (linkat(AT_FDCWD, entry->staged, parent, name, 0) == 0 &&
                fchmodat(parent, name, entry->mode & ACCESSPERMS, 0) == 0) ||
               error_errno(err, "cannot make it");
    if ((fd = openat(parent, name, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600)) < 0)
        return error_errno(err, "cannot make it");
    return entry->fill(entry->arg, fd, err) &&
           (fchmod(fd, entry->mode & ACCESSPERMS) == 0 || error_errno(err, "cannot set its mode"));
}

static bool leaf_write(struct tree *tree, const char *name, const struct tree_entry *entry,
                       struct error *err)
{
    const struct timespec times[] = { entry->mtime, entry->mtime };
    int parent = tree->last.fd;

    node_get(tree->last.node, name)->mode = entry->mode;
    if (S_ISREG(entry->mode) && !regular_write(parent, name, entry, err))
        return false;
    if ((S_ISLNK(entry->mode) && entry->target && symlinkat(entry->target, parent, name) != 0) ||
        (S_ISFIFO(entry->mode) && (mkfifoat(parent, name, 0600) != 0 ||
                                   fchmodat(parent, name, entry->mode & ACCESSPERMS, 0) != 0)))
        return error_errno(err, "cannot make it");
    return (owner_set(tree, parent, name, entry) &&
            utimensat(parent, name, times, AT_SYMLINK_NOFOLLOW) == 0) ||
           error_errno(err, "cannot set its owner and time");
}

static bool name_write(struct tree *tree, const char *name, const struct tree_entry *entry,
                       struct error *err)
{
    const struct place *at = &tree->last;
    mode_t mode = entry->mode;

    if (!(mode & S_IFMT))
        return hard_link_write(tree, name, entry->target, err);
    if (!name_clear(tree, name, mode, err))
        return false;
    if (S_ISDIR(mode))
        return directory_write(tree, at->fd, name, node_get(at->node, name), entry, err);
    return !(S_ISREG(mode) || S_ISLNK(mode) || S_ISFIFO(mode)) ||
           leaf_write(tree, name, entry, err);
}

/* Opens the parent of a path as tree->last, and gives its last name, which is "/" for the top. */
static char *parent_enter(struct tree *tree, const char *path, struct error *err)
{
    g_autofree char *whole = NULL, *parent = NULL;

    if (!path_check(path, err))
        return NULL;
    whole = g_canonicalize_filename(path + strspn(path, "/"), "/");
    parent = g_path_get_dirname(whole);
    if (!str_equal(parent, tree->last_path)) {
        g_clear_pointer(&tree->last_path, g_free);
        if (!place_find(tree, &tree->last, parent, true, err))
            return NULL;
        tree->last_path = g_steal_pointer(&parent);
    }
    return g_path_get_basename(whole);
}

static bool entry_write(struct tree *tree, const struct tree_entry *entry, struct error *err)
{
    g_autofree char *name = parent_enter(tree, entry->path, err);

    if (!name)
        return false;
    if (*name == '/')
        return S_ISDIR(entry->mode)
                   ? directory_write(tree, tree->top.fd, ".", tree->top.node, entry, err)
                   : error_set(err, ERR_INVALID, "the root must be a directory");
    if (tree->whiteouts && g_str_has_prefix(name, WHITEOUT))
        return whiteout_apply(tree, name, err);
    if (!name_write(tree, name, entry, err))
        return false;
    node_mark(node_find(tree->last.node, name), tree->layer);
    tree->count++;
    return true;
}

bool tree_add(struct tree *tree, const struct tree_entry *entry, struct error *err)
{
    return entry_write(tree, entry, err) || error_prefix(err, "%.200s", entry->path);
}

static bool text_fill(void *text, int fd, struct error *err)
{
    return dprintf(fd, "%s", (const char *)text) >= 0 || error_errno(err, "cannot write it");
}

bool tree_add_text(struct tree *tree, const char *path, const char *text, struct error *err)
{
    const struct tree_entry entry = {
        .path = path,
        .mode = S_IFREG | 0644,
        .mtime = TIME_KEPT,
        .fill = text_fill,
        .arg = (void *)text,
    };

    return tree_add(tree, &entry, err);
}

bool tree_need_directory(struct tree *tree, const char *path, mode_t mode, bool follow,
                         struct error *err)
{
    const struct tree_entry entry = { .path = path, .mode = S_IFDIR | mode, .mtime = TIME_KEPT };
    g_autofree char *name = parent_enter(tree, path, err);
    const struct node *node;

    if (!name)
        return error_prefix(err, "%.200s", path);
    node = node_find(tree->last.node, name);
    if (*name == '/' || (node && (S_ISDIR(node->mode) || (follow && S_ISLNK(node->mode)))))
        return true;
    return tree_add(tree, &entry, err);
}

void tree_set_layer(struct tree *tree, bool layer)
{
    tree->layer++;
    tree->whiteouts = layer;
}

/* Children first, while their parent can still be entered. *flush is cleared if one cannot be. */
static bool node_finish(int parent, const char *name, const struct node *node, bool *flush,
                        struct error *err)
{
    const struct timespec times[] = { node->mtime, node->mtime };
    g_autoptr(GList) children = node_children(node);
    AUTO_FD fd = -1;

    if (S_ISREG(node->mode) && *flush) {
        fd = openat(parent, name, O_RDONLY | O_NOFOLLOW | O_CLOEXEC);
        *flush = fd >= 0 && fsync(fd) == 0;
    }
    if (node->mode && !S_ISDIR(node->mode))
        return true;
    if ((fd = directory_open(parent, name, node->mode ? O_RDONLY : O_PATH)) < 0)
        return error_errno(err, "cannot open %s", name);
    for (const GList *link = children; link; link = link->next) {
        const struct node *child = link->data;

        if (!node_finish(fd, child->name, child, flush, err))
            return false;
    }
    if (node->mode && (fchmod(fd, node->mode & ALLPERMS) != 0 || futimens(fd, times) != 0))
        return error_errno(err, "cannot set the mode and time of %s", name);
    *flush = *flush && fsync(fd) == 0;
    return true;
}

bool tree_finish(struct tree *tree, struct error *err)
{
    AUTO_FD fd = directory_open(tree->top.fd, ".", O_RDONLY);
    bool singly = tree->count <= FLUSHED_SINGLY_MAX;

    return node_finish(tree->top.fd, ".", tree->top.node, &singly, err) &&
           (singly || syncfs(fd) == 0 || error_errno(err, "cannot flush the files"));
}

struct tree *tree_open(const char *directory, const struct id_map *ids, struct error *err)
{
    int fd = open(directory, O_PATH | O_DIRECTORY | O_CLOEXEC);
    struct tree *tree;

    if (fd < 0) {
        error_errno(err, "%s", directory);
        return NULL;
    }
    tree = g_new(struct tree, 1);
    *tree = (struct tree){
        .top = { g_new0(struct node, 1), fd }, .last.fd = -1, .ids = *ids, .layer = 1
    };
    return tree;
}

void tree_free(struct tree *tree)
{
    if (!tree)
        return;
    place_done(&tree->top);
    place_done(&tree->last);
    node_free(tree->top.node);
    g_free(tree->last_path);
    g_free(tree);
}
