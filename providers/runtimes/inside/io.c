#include "providers/runtimes/inside/io.h"

#include <errno.h>
#include <inttypes.h>
#include <sys/random.h>

bool io_error(struct error *err, const char *path)
{
    int cause = errno;

    error_errno(err, "%s", path);
    if (cause == ENOSPC || cause == EDQUOT)
        err->kind = ERR_QUOTA;
    else if (cause == ENOTDIR)
        err->kind = ERR_GONE;
    return false;
}

bool io_write(int fd, const void *data, size_t length)
{
    for (size_t done = 0; done < length;) {
        ssize_t count = TEMP_FAILURE_RETRY(write(fd, (const char *)data + done, length - done));

        if (count < 0)
            return false;
        done += count;
    }
    return true;
}

bool io_copy(int from, int to)
{
    char block[IO_BLOCK_BYTES];
    ssize_t count;

    while ((count = TEMP_FAILURE_RETRY(read(from, block, sizeof block))) > 0)
        if (!io_write(to, block, count))
            return false;
    return count == 0;
}

/* GLib's generator would repeat itself in each child of one parent. */
char *io_draft_name(void)
{
    uint64_t number;

    if (getrandom(&number, sizeof number, 0) != sizeof number)
        number = g_get_real_time();
    return g_strdup_printf(".gpuprov-%016" PRIx64, number);
}
