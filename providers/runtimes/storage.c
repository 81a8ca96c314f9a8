#include "providers/runtimes/storage.h"

#include <errno.h>
#include <linux/fs.h>
#include <linux/loop.h>
#include <linux/magic.h>
#include <sys/file.h>
#include <sys/ioctl.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include "base/file.h"
#include "base/work.h"
#include "providers/runtimes/kernel.h"

#define IMAGE "disk.img"
#define DISK_BYTES_MIN MIB(1)
#define BYTES_PER_INODE 4096
#define LOOP_TRIES_MAX 1000
#define MOUNT_FLAGS (MS_NOSUID | MS_NODEV | MS_NOATIME)
#define UPPER_FIX "keep the agent's directory on a local filesystem such as ext4, XFS or Btrfs"

/* What overlayfs will not write to. */
static const struct {
    unsigned long magic;
    const char *name;
} unfit_filesystems[] = {
    { OVERLAYFS_SUPER_MAGIC, "overlayfs" },
    { NFS_SUPER_MAGIC, "NFS" },
    { ECRYPTFS_SUPER_MAGIC, "eCryptfs" },
    { V9FS_MAGIC, "9p" },
};

char *box_path(const struct site *site, const char *uid, const char *name)
{
    return g_build_filename(site->directory, "boxes", uid, name, NULL);
}

/*
 * As with `chattr +T`, which tells ext4 that the directories in it are unrelated. Packed together,
 * each new inode is sought among all that were lately freed.
 */
static bool boxes_make(const struct site *site, struct error *err)
{
    g_autofree char *path = box_path(site, NULL, NULL);
    bool made = file_make_directory(path, err);
    AUTO_FD fd = open(path, O_DIRECTORY | O_CLOEXEC);
    int flags;

    if (fd >= 0 && ioctl(fd, FS_IOC_GETFLAGS, &flags) == 0)
        ioctl(fd, FS_IOC_SETFLAGS, &(int){ flags | FS_TOPDIR_FL });
    return made;
}

bool storage_make(const struct site *site, const char *uid, struct error *err)
{
    g_autofree char *path = box_path(site, uid, NULL);

    return mkdir(path, 0700) == 0 || (boxes_make(site, err) && file_make_directory(path, err));
}

void storage_thin(const struct site *site, const char *uid)
{
    g_autofree char *marks = box_path(site, uid, STORAGE_ROOT "/work/incompat");
    struct error met_again_by_remove;

    storage_remove_now(marks, &met_again_by_remove);
}

bool storage_in_memory(const struct layer *layer)
{
    return layer->disk && !ids_privileged(&layer->ids);
}

int64_t storage_shm_bytes(const struct box_config *config)
{
    int64_t bytes =
        config->memory ? config->memory / 2 : sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE) / 4;

    if (!config->disk)
        return bytes;
    /* A GPU's driver cannot pin the pages of a file on disk. */
    return config->gpus ? MIN(bytes, config->disk) : 0;
}

/* The caller frees it. Whatever PATH says, since this may be root. */
static char *tool_find(const char *name)
{
    static const char *const directories[] = { "/usr/sbin", "/usr/bin", "/sbin", "/bin" };

    for (size_t i = 0; i < G_N_ELEMENTS(directories); i++) {
        g_autofree char *path = g_build_filename(directories[i], name, NULL);

        if (access(path, X_OK) == 0)
            return g_steal_pointer(&path);
    }
    return NULL;
}

static bool tool_run(const char *const *argv, struct error *err)
{
    g_autofree char *program = tool_find(argv[0]);
    g_auto(GStrv) words = g_strdupv((char **)argv);
    g_autofree char *complaint = NULL;
    g_autoptr(GError) failure = NULL;
    int status;

    if (program)
        str_set(&words[0], program);
    if (!g_spawn_sync(NULL, words, (char *[]){ NULL }, G_SPAWN_STDOUT_TO_DEV_NULL, NULL, NULL, NULL,
                      &complaint, &status, &failure))
        return error_set(err, ERR_FAILED, "%s", failure->message);
    return status == 0 ||
           error_set(err, ERR_FAILED, "%s failed: %s", argv[0], g_strstrip(complaint));
}

static bool upper_check(const char *directory, struct error *err)
{
    g_autofree char *parent = g_path_get_dirname(directory);
    struct statfs status;

    if (statfs(directory, &status) != 0)
        return str_equal(parent, directory) || upper_check(parent, err);
    for (size_t i = 0; i < G_N_ELEMENTS(unfit_filesystems); i++)
        if ((unsigned long)status.f_type == unfit_filesystems[i].magic)
            return error_set(err, ERR_UNAVAILABLE,
                             "%s is on %s, which cannot hold a sandbox's files; " UPPER_FIX,
                             directory, unfit_filesystems[i].name);
    return true;
}

static bool image_check(struct error *err)
{
    g_autofree char *mkfs = tool_find("mkfs.ext4");

    if (!mkfs)
        return error_set(err, ERR_UNAVAILABLE, "`disk` needs mkfs.ext4; install e2fsprogs");
    return access("/dev/loop-control", W_OK) == 0 ||
           error_set(err, ERR_UNAVAILABLE,
                     "`disk` needs loop devices; run `modprobe loop`, or give this container "
                     "/dev/loop-control and /dev/loop*");
}

bool storage_check(const struct site *site, const struct box_config *config, struct error *err)
{
    if (!config->disk)
        return config->in_place || upper_check(site->directory, err);
    if (config->in_place)
        return error_set(err, ERR_UNAVAILABLE,
                         "`disk` cannot limit what is written to a template itself; leave it out");
    if (config->disk < DISK_BYTES_MIN)
        return error_set(err, ERR_UNAVAILABLE, "`disk` is too small; give it at least 1MiB");
    return !ids_privileged(&site->ids) || image_check(err);
}

static bool directory_make(const char *path, mode_t mode, const struct id_map *ids,
                           struct error *err)
{
    if (mkdir(path, mode) != 0 && errno != EEXIST)
        return error_errno(err, "cannot make the sandbox's %s", path);
    /* Also when it was there: whoever made it may have been killed before this. */
    return !ids || !ids_privileged(ids) || lchown(path, ids->uid, ids->gid) == 0 ||
           error_errno(err, "cannot give the sandbox its %s", path);
}

static bool image_make(int64_t bytes, struct error *err)
{
    static const char *const mkfs[] = {
        "mkfs.ext4",
        "-qF",
        "-m0",
        "-b4096",
        "-i8192",
        "-O^resize_inode",
        "-Enodiscard,lazy_itable_init=1,lazy_journal_init=1",
        "disk.new",
        NULL,
    };
    AUTO_FD fd = open("disk.new", O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);

    if (fd < 0 || ftruncate(fd, bytes) != 0)
        return error_errno(err, "cannot make the sandbox's disk");
    return tool_run(mkfs, err) &&
           (rename("disk.new", IMAGE) == 0 || error_errno(err, "cannot name the sandbox's disk"));
}

/* The device lets go of the image when it is neither open nor mounted. */
static int loop_attach(int image)
{
    struct loop_config config = { .fd = image,
                                  .info.lo_flags = LO_FLAGS_AUTOCLEAR | LO_FLAGS_DIRECT_IO };
    AUTO_FD control = open("/dev/loop-control", O_RDWR | O_CLOEXEC);

    for (int tries = 0; control >= 0 && tries < LOOP_TRIES_MAX; tries++) {
        g_autofree char *path = g_strdup_printf("/dev/loop%d", ioctl(control, LOOP_CTL_GET_FREE));
        int device = open(path, O_RDWR | O_CLOEXEC);

        if (device >= 0 && ioctl(device, LOOP_CONFIGURE, &config) == 0)
            return device;
        fd_close(&device);
        if (errno != EBUSY && errno != ENXIO)
            break;
    }
    return -1;
}

static bool image_mount(int64_t bytes, struct error *err)
{
    AUTO_FD image = -1;
    AUTO_FD device = -1;

    if (access(IMAGE, F_OK) != 0 && !image_make(bytes, err))
        return false;
    image = open(IMAGE, O_RDWR | O_CLOEXEC);
    /* The loop device keeps the lock, so the image is never mounted twice. */
    if (image < 0 || flock(image, LOCK_EX) != 0 || (device = loop_attach(image)) < 0)
        return error_errno(err, "cannot put the sandbox's disk on a loop device");
    return mount(fd_path(device, "").text, "disk", "ext4", MOUNT_FLAGS, "noinit_itable") == 0 ||
           error_errno(err, "cannot mount the sandbox's disk");
}

static bool tree_copy(const char *from, const char *to, struct error *err)
{
    return tool_run((const char *[]){ "cp", "-a", from, to, NULL }, err);
}

static bool memory_mount(int64_t bytes, struct error *err)
{
    g_autofree char *options =
        g_strdup_printf("mode=700,size=%" G_GINT64_FORMAT ",nr_inodes=%" G_GINT64_FORMAT, bytes,
                        bytes / BYTES_PER_INODE);

    if (mount("disk", "disk", "tmpfs", MOUNT_FLAGS, options) != 0)
        return error_errno(err, "cannot mount the sandbox's disk");
    return true;
}

static bool disk_mount(const struct layer *layer, struct error *err)
{
    if (!directory_make("disk", 0700, NULL, err))
        return false;
    if (!storage_in_memory(layer)) {
        if (!image_mount(layer->disk, err))
            return false;
    } else if (!memory_mount(layer->disk, err) ||
               (access("upper", F_OK) == 0 && !tree_copy("upper", "disk/upper", err))) {
        return false;
    }
    return storage_remove_now(STORAGE_SHM, err) &&
           directory_make(STORAGE_SHM, 0700, &layer->ids, err) &&
           (chmod(STORAGE_SHM, 01777) == 0 || error_errno(err, "cannot make /dev/shm"));
}

/* Its mount point doubles as its work directory, since each directory slows a start. */
static bool overlay_mount(const struct layer *layer, int lower, struct error *err)
{
    const char *upper = layer->disk ? "disk/upper" : "upper";
    const char *work = layer->disk ? "disk/work" : STORAGE_ROOT;
    g_autofree char *marks = g_build_filename(work, "work", NULL);
    /* Without `volatile`, each unmount would flush the whole of the node's filesystem. */
    g_autofree char *options =
        g_strdup_printf("lowerdir=%s,upperdir=%s,workdir=%s,userxattr,index=off%s",
                        fd_path(lower, "").text, upper, work, layer->disk ? "" : ",volatile");

    /* A volatile mount leaves a mark in the work directory, which would refuse the next. */
    if (!storage_remove_now(marks, err) || !directory_make(work, 0700, NULL, err) ||
        !directory_make(upper, 0755, &layer->ids, err))
        return false;
    if (mount("overlay", STORAGE_ROOT, "overlay", MOUNT_FLAGS, options) == 0)
        return true;
    if (errno == ENODEV)
        return error_set(err, ERR_UNAVAILABLE, "no overlayfs; run `modprobe overlay` as root");
    if (errno == EINVAL)
        return error_set(err, ERR_UNAVAILABLE, "overlayfs refuses this filesystem; " UPPER_FIX);
    return error_errno(err, "cannot mount the sandbox's root");
}

bool storage_mount(const struct layer *layer, struct error *err)
{
    AUTO_FD lower = open(layer->lower, O_PATH | O_DIRECTORY | O_CLOEXEC);

    if (lower < 0)
        return error_errno(err, "%s", layer->lower);
    if (!directory_make(STORAGE_ROOT, 0700, NULL, err))
        return false;
    if (layer->in_place)
        return (mount(fd_path(lower, "").text, STORAGE_ROOT, NULL, MS_BIND, NULL) == 0 &&
                mount(NULL, STORAGE_ROOT, NULL, MS_REMOUNT | MS_BIND | MS_NOSUID | MS_NODEV,
                      NULL) == 0) ||
               error_errno(err, "cannot mount %s", layer->lower);
    return (!layer->disk || disk_mount(layer, err)) && overlay_mount(layer, lower, err);
}

static bool directory_sync(void *path, struct error *err)
{
    AUTO_FD fd = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);

    return (fd < 0 ? errno == ENOENT : syncfs(fd) == 0) ||
           error_errno(err, "cannot write the sandbox's files to disk");
}

bool storage_save(struct error *err)
{
    char here[] = ".";
    struct error unused;

    if (!storage_remove_now("upper.new", err) || !tree_copy("disk/upper", "upper.new", err) ||
        !directory_make("upper", 0755, NULL, err) || !directory_sync(here, err)) {
        storage_remove_now("upper.new", &unused);
        return false;
    }
    if (renameat2(AT_FDCWD, "upper.new", AT_FDCWD, "upper", RENAME_EXCHANGE) != 0)
        return error_errno(err, "cannot replace the sandbox's files");
    return directory_sync(here, err) && storage_remove_now("upper.new", err);
}

struct future *storage_sync(const struct site *site, const char *uid)
{
    return work_start(site->loop, directory_sync, box_path(site, uid, NULL), g_free);
}
