#include "reconcile/agent/marked.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/file.h"
#include "reconcile/agent/home.h"
#include "reconcile/agent/patience.h"

#define TURN_PATIENCE_MS SECONDS(30)
#define FILE_BYTES_MAX MIB(64)
/* A file with nothing else in it is ours to remove, whichever agent made it. */
#define MADE_HERE "# gpuprov made this file.\n"

struct marked_turn {
    char *path;
    int fd;
};

char *marked_name(const char *home)
{
    g_autofree char *digest = g_compute_checksum_for_string(G_CHECKSUM_SHA256, home, -1);

    return g_strdup_printf("gpuprov-%.16s", digest);
}

bool marked_edit(GString *text, const char *home, const char *line)
{
    g_autofree char *name = marked_name(home);
    g_autofree char *mark = g_strconcat(" # ", name, NULL);
    g_autoptr(GString) edited = g_string_new(NULL);
    const char *end = text->str + text->len;

    if (line)
        g_string_printf(edited, "%s%s\n", line, mark);
    for (const char *start = text->str, *next; start < end; start = next) {
        const char *newline = memchr(start, '\n', end - start);

        next = newline ? newline + 1 : end;
        if (!memmem(start, next - start, mark, strlen(mark)))
            g_string_append_len(edited, start, next - start);
    }
    if (g_string_equal(edited, text))
        return false;
    g_string_append_len(g_string_truncate(text, 0), edited->str, (gssize)edited->len);
    return true;
}

static char *user_path(const struct account *account, const char *name, struct error *err)
{
    const char *user_home = g_environ_getenv(account->env, "HOME");

    if (user_home && g_path_is_absolute(user_home))
        return g_build_filename(user_home, name, NULL);
    error_set(err, ERR_FAILED, "the login has no HOME");
    return NULL;
}

/* The holder removes the file, so whoever gets the lock checks that it is still the one there. */
struct marked_turn *marked_turn_take(const struct account *account, struct error *err)
{
    struct patience patience = patience_for(TURN_PATIENCE_MS);
    g_autofree char *path = user_path(account, ".gpuprov.lock", err);

    if (!path)
        return NULL;
    do {
        AUTO_FD fd = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
        struct marked_turn *turn;

        if (fd < 0) {
            error_errno(err, "cannot make %s", path);
            return NULL;
        }
        if (!home_lock(fd) || path_moved_on(path, fd))
            continue;
        turn = g_new(struct marked_turn, 1);
        *turn = (struct marked_turn){ g_steal_pointer(&path), g_steal_fd(&fd) };
        return turn;
    } while (patience_wait(&patience));
    error_set(err, ERR_BUSY, "cannot lock %s", path);
    return NULL;
}

void marked_turn_free(struct marked_turn *turn)
{
    if (!turn)
        return;
    unlink(turn->path);
    close(turn->fd);
    g_free(turn->path);
    g_free(turn);
}

static bool file_create(const char *folder, const char *path, const char *home, const char *line,
                        struct error *err)
{
    g_autoptr(GString) text = g_string_new(MADE_HERE);

    if (g_file_test(path, G_FILE_TEST_IS_SYMLINK))
        return error_set(err, ERR_FAILED, "%s is a link to nothing; mend or remove it", path);
    marked_edit(text, home, line);
    return file_make_directory(folder, err) && file_write(path, text->str, -1, 0600, err);
}

static bool file_edit(const char *folder, const char *path, const char *home, const char *line,
                      struct error *err)
{
    g_autofree char *real = realpath(path, NULL);
    g_autoptr(GString) text = g_string_new(NULL);
    struct stat was;

    if (!real && errno == ENOENT)
        return !line || file_create(folder, path, home, line, err);
    if (!real || stat(real, &was) != 0)
        return error_errno(err, "%s", path);
    if (!S_ISREG(was.st_mode))
        return error_set(err, ERR_FAILED, "%s is not a plain file", path);
    if (!file_read(real, FILE_BYTES_MAX, text, err))
        return false;
    if (!marked_edit(text, home, line))
        return true;
    if (str_equal(text->str, MADE_HERE) && !g_file_test(path, G_FILE_TEST_IS_SYMLINK)) {
        if (unlink(path) != 0)
            return error_errno(err, "cannot remove %s", path);
        rmdir(folder);
        return true;
    }
    if (!file_write(real, text->str, (gssize)text->len, 0600, err))
        return false;
    /* Under another group, the group's rights would go to strangers. */
    if (chown(real, -1, was.st_gid) != 0)
        was.st_mode &= ~S_IRWXG;
    return chmod(real, was.st_mode & ALLPERMS) == 0 || error_errno(err, "%s", real);
}

static bool file_has_mark(const char *path, const char *home)
{
    g_autoptr(GString) text = g_string_new(NULL);
    struct error ignored;

    return g_file_test(path, G_FILE_TEST_IS_REGULAR) &&
           file_read(path, FILE_BYTES_MAX, text, &ignored) && marked_edit(text, home, NULL);
}

bool marked_ssh_file(const struct account *account, const char *name, const char *home,
                     const char *line, struct error *err)
{
    struct error homeless = { 0 };
    g_autofree char *folder = user_path(account, ".ssh", line ? err : &homeless);
    g_autofree char *path = folder ? g_build_filename(folder, name, NULL) : NULL;
    AUTO(marked_turn) turn = NULL;

    if (!path)
        return !line;
    if (!line && !file_has_mark(path, home))
        return true;
    turn = marked_turn_take(account, err);
    return turn && file_edit(folder, path, home, line, err);
}
