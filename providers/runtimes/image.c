/*
 * image.c - the digest of a source.
 *
 * An image in layers is known by its metadata, which names the rest. Anything else is read whole.
 * The cache holds, for each path, the digest and a stamp of what stat() said when it was taken.
 */
#include "providers/runtimes/image.h"

#include <errno.h>

#include "base/file.h"
#include "providers/runtimes/image_directory.h"
#include "providers/runtimes/image_hash.h"
#include "providers/runtimes/image_source.h"

/* A file that changed less than a tick of its clock ago can change again and look the same. */
#define FINE_TICK_US 20000
#define COARSE_TICK_US 2000000

struct stamp {
    struct hash *hash;
    int64_t settled_us;
};

static bool stamp_add(void *arg, const struct found *found, struct error *err)
{
    const struct stat *status = &found->status;
    int64_t changed_us = status->st_ctim.tv_sec * G_USEC_PER_SEC + status->st_ctim.tv_nsec / 1000;
    int64_t tick_us = status->st_ctim.tv_nsec ? FINE_TICK_US : COARSE_TICK_US;
    struct stamp *stamp = arg;

    hash_add_text(stamp->hash, "%ju %jd %jd %jd %s", (uintmax_t)status->st_ino,
                  (intmax_t)status->st_size, (intmax_t)status->st_mtime, (intmax_t)changed_us,
                  found->entry.path);
    stamp->settled_us = MAX(stamp->settled_us, changed_us + tick_us);
    return true;
}

static bool content_add(void *hash, const struct found *found, struct error *err)
{
    const struct tree_entry *entry = &found->entry;
    AUTO_FD fd = -1;

    /* The mode and owner of an archive are not those of anything in it. */
    if (*entry->path) {
        hash_add_text(hash, "%o %jd %jd %s", entry->mode, (intmax_t)entry->uid,
                      (intmax_t)entry->gid, entry->path);
        hash_add_text(hash, "%jd %s", S_ISREG(entry->mode) ? (intmax_t)found->status.st_size : 0,
                      entry->target ? entry->target : "");
    }
    return !S_ISREG(entry->mode) ||
           ((fd = found_open(found, err)) >= 0 && hash_add_file(hash, fd, err)) ||
           (*entry->path && error_prefix(err, "%.200s", entry->path));
}

static char *digest_read(const char *path, struct error *err)
{
    const char *as = g_file_test(path, G_FILE_TEST_IS_DIR) ? "/" : "";
    AUTO(hash) hash = hash_new(NULL);
    char *digest = NULL;

    if (!source_image_digest(path, &digest, err) || digest)
        return digest;
    return directory_each(path, as, false, content_add, hash, err) ? hash_finish(hash) : NULL;
}

static char *digest_cached(const char *path, const char *cache, struct error *err)
{
    g_autofree char *name = g_compute_checksum_for_string(G_CHECKSUM_SHA256, path, -1);
    g_autofree char *note = g_build_filename(cache, name, NULL), *seen = NULL, *line = NULL;
    g_autoptr(GString) noted = g_string_new(NULL);
    int64_t began_us = g_get_real_time();
    AUTO(hash) hash = hash_new(NULL);
    struct stamp stamp = { hash };
    struct error ignored = { 0 }; /* A cache that cannot be used costs only time. */
    char *digest;

    if (!directory_each(path, "/", false, stamp_add, &stamp, err))
        return NULL;
    seen = hash_finish(hash);
    if (file_read(note, 1024, noted, &ignored) && g_str_has_prefix(noted->str, seen) &&
        digest_check(noted->str + strlen(seen), &ignored))
        return g_strdup(noted->str + strlen(seen));
    digest = digest_read(path, err);
    line = g_strconcat(seen, digest, NULL);
    if (digest && stamp.settled_us < began_us && file_make_directory(cache, &ignored))
        file_write(note, line, -1, 0600, &ignored);
    return digest;
}

char *image_digest(const char *source, const char *cache, struct error *err)
{
    g_autofree char *path = NULL;
    char *digest = NULL;

    if (str_equal(source, IMAGE_HOST))
        return digest_of(IMAGE_HOST, strlen(IMAGE_HOST));
    if ((path = realpath(source, NULL)))
        digest = cache ? digest_cached(path, cache, err) : digest_read(path, err);
    else
        error_errno(err, "cannot read it");
    if (!digest)
        error_prefix(err, "image %s", source);
    return digest;
}
