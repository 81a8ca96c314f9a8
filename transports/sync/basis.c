#include "transports/sync/basis.h"

#include <errno.h>
#include <fcntl.h>
#include <sys/file.h>

/* Only a file that is ours alone is written into: a second name could be outside dest. */
static int part_open(struct dir *dir, const struct temp_name *temp, struct stat *status)
{
    AUTO_FD fd = dir_open_file(dir, temp->text, O_RDWR);

    return fd >= 0 && fstat(fd, status) == 0 && S_ISREG(status->st_mode) && status->st_nlink == 1 &&
                   status->st_uid == geteuid()
               ? g_steal_fd(&fd)
               : -1;
}

bool part_lock(struct dir *dir, const struct temp_name *temp, int fd)
{
    struct stat opened, named;

    /* A file system without locks is no error. The last holder may have renamed the file. */
    if ((flock(fd, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK) && fstat(fd, &opened) == 0 &&
        fstatat(dir->fd, temp->text, &named, AT_SYMLINK_NOFOLLOW) == 0 &&
        opened.st_ino == named.st_ino)
        return true;
    errno = EBUSY;
    return false;
}

int part_create(struct dir *dir, const struct temp_name *temp)
{
    int fd = dir_open_file(dir, temp->text, O_RDWR | O_CREAT | O_EXCL);

    if (fd >= 0 || errno != EEXIST)
        return fd;
    struct stat status;
    AUTO_FD stale = part_open(dir, temp, &status);

    if ((stale >= 0 && !part_lock(dir, temp, stale)) || unlinkat(dir->fd, temp->text, 0) != 0)
        return -1;
    return dir_open_file(dir, temp->text, O_RDWR | O_CREAT | O_EXCL);
}

struct basis basis_open(struct dir *dir, const char *name, int64_t size, bool with_part)
{
    struct basis basis = BASIS_NONE;
    struct stat status;

    /* It looks first, because opening a device can act on it. */
    if (fstatat(dir_fd(dir), name, &status, AT_SYMLINK_NOFOLLOW) == 0 && S_ISREG(status.st_mode))
        basis.old = dir_open_file(dir, name, O_RDONLY);
    if (basis.old >= 0 && fstat(basis.old, &basis.old_status) != 0)
        fd_close(&basis.old);
    if (with_part) {
        struct temp_name temp = temp_name_part(name);

        basis.part = part_open(dir, &temp, &status);
    }
    if (basis.part >= 0) {
        basis.part_status = status;
        basis.resumed = status.st_size - status.st_size % chunk_bytes(size);
    }
    return basis;
}

void basis_done(struct basis *basis)
{
    fd_close(&basis->old);
    fd_close(&basis->part);
}

int64_t basis_stamp(const struct basis *basis)
{
    const struct stat *old = &basis->old_status, *part = &basis->part_status;
    const uint64_t facts[] = {
        old->st_ino,  old->st_size,  old->st_mtim.tv_sec,  old->st_mtim.tv_nsec,
        part->st_ino, part->st_size, part->st_mtim.tv_sec, part->st_mtim.tv_nsec,
    };

    return (int64_t)(sum_of(facts, sizeof facts).low | 1);
}

uint32_t basis_chunks(const struct basis *basis, int64_t size)
{
    int64_t chunk = chunk_bytes(size), covered = MAX(basis->resumed, basis->old_status.st_size);

    return covered >= size ? (size + chunk - 1) / chunk : covered / chunk;
}

struct sum basis_sum(const struct basis *basis, int64_t offset, int64_t length)
{
    bool in_part = offset < basis->resumed;
    struct sum sum = { 0 }; /* A chunk that cannot be read matches none, and so is sent. */

    chunk_sum(in_part ? basis->part : basis->old,
              disk_is_sparse(in_part ? &basis->part_status : &basis->old_status), offset, length,
              &sum);
    return sum;
}
