#include "tests/support/box_rig.h"

#include <event2/event.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/stat.h>

#include "base/file.h"
#include "providers/runtimes/cgroup.h"
#include "providers/runtimes/storage.h"

#define WAIT_MS SECONDS(60)

/* The rig, and the pipe that every command writes to. */
struct whole {
    struct box_rig rig;
    int nothing, pipe[2];
    struct event *readable;
};

static char *shell(const char *script, const char *first, const char *second)
{
    const char *argv[] = { "/bin/sh", "-ec", script, "sh", first, second, NULL };
    char *output = NULL;
    int status = -1;

    g_spawn_sync(NULL, (char **)argv, NULL, 0, NULL, NULL, &output, NULL, &status, NULL);
    ASSERT_INT(status, 0);
    return output;
}

void busybox_root_make(const char *path, const struct id_map *ids)
{
    g_autofree char *owner = g_strdup_printf("%u:%u", ids->uid, ids->gid);

    g_free(shell("umask 022; mkdir -p \"$1\"; cd \"$1\"; mkdir bin dev etc proc root sys tmp\n"
                 "chmod 1777 tmp; cp \"$(command -v busybox)\" bin; bin/busybox --install bin\n"
                 "echo root:x:0:0::/root:/bin/sh >etc/passwd; chown -R \"$2\" .",
                 path, owner));
}

/* Test programs are in tests/TIER of the build. */
static char *agent_program(void)
{
    g_autofree char *self = g_file_read_link("/proc/self/exe", NULL);

    return g_canonicalize_filename("../../../gpuprov-agent", self);
}

static void output_read(evutil_socket_t fd, short what, void *arg)
{
    struct box_rig *rig = arg;
    char block[4096];
    ssize_t count;

    while ((count = read(fd, block, sizeof block)) > 0)
        g_string_append_len(rig->output, block, count);
}

static void site_make(struct box_rig *rig)
{
    bool root = geteuid() == 0;

    rig->node = g_build_filename(unit_directory(), "node", NULL);
    rig->work = g_build_filename(rig->node, "work", NULL);
    rig->site = (struct site){
        .loop = loop_new(),
        .directory = g_build_filename(rig->node, "sandboxes", NULL),
        .program = agent_program(),
        .ids = id_map_own(),
        .login_uid = root ? RIG_LOGIN : geteuid(),
        .login_gid = root ? RIG_LOGIN : getegid(),
    };
    CU_ASSERT(file_make_directory(rig->work, &rig->err));
    CU_ASSERT(file_make_directory(rig->site.directory, &rig->err));
    ASSERT_INT(chown(rig->node, rig->site.login_uid, rig->site.login_gid), 0);
    ASSERT_INT(chown(rig->work, rig->site.login_uid, rig->site.login_gid), 0);
}

struct box_rig *box_rig_new(const struct runtime_ops *ops)
{
    struct whole *whole = g_new0(struct whole, 1);
    struct box_rig *rig = &whole->rig;

    site_make(rig);
    rig->root = (struct root){
        .path = g_build_filename(rig->site.directory, "roots", "busybox", NULL),
        .binds = g_ptr_array_new_with_free_func(bind_free),
        .env = g_ptr_array_new(),
        .workdir = g_strdup("/"),
    };
    g_ptr_array_add(rig->root.env, (char *)"PATH=/bin");
    g_ptr_array_add(rig->root.env, (char *)"HOME=/root");
    busybox_root_make(rig->root.path, &rig->site.ids);
    rig->binds = g_ptr_array_new_with_free_func(bind_free);
    rig->config = (struct box_config){ .root = &rig->root, .binds = rig->binds };
    rig->boxes = g_ptr_array_new();
    rig->output = g_string_new(NULL);
    rig->runtime = ops->new (ops, &rig->site);

    whole->nothing = open("/dev/null", O_RDONLY | O_CLOEXEC);
    ASSERT_INT(pipe2(whole->pipe, O_CLOEXEC), 0);
    fcntl(whole->pipe[0], F_SETFL, O_NONBLOCK);
    whole->readable = event_new(loop_events(rig->site.loop), whole->pipe[0], EV_READ | EV_PERSIST,
                                output_read, rig);
    event_add(whole->readable, NULL);
    if (box_rig_can(rig))
        return rig;
    box_rig_free(rig);
    return NULL;
}

void box_rig_free(struct box_rig *rig)
{
    struct whole *whole = (struct whole *)rig;
    struct cgroups *cgroups;

    if (!rig)
        return;
    while (rig->boxes->len) {
        struct box *box = rig->boxes->pdata[0];

        box_rig_wait(rig, rig->runtime->ops->destroy(box));
        ASSERT_TEXT(rig->err.text, "");
        box_rig_close(rig, box);
    }
    rig->runtime->ops->free(rig->runtime);
    cgroups = cgroups_new(&rig->site);
    CU_ASSERT(cgroups_purge(cgroups, &rig->err));
    cgroups_free(cgroups);
    event_free(whole->readable);
    close(whole->nothing);
    close(whole->pipe[0]);
    close(whole->pipe[1]);
    loop_close(rig->site.loop);
    loop_free(rig->site.loop);
    g_free((char *)rig->site.directory);
    g_free((char *)rig->site.program);
    g_free(rig->root.path);
    g_free(rig->root.workdir);
    g_ptr_array_unref(rig->root.binds);
    g_ptr_array_unref(rig->root.env);
    g_ptr_array_unref(rig->binds);
    g_ptr_array_unref(rig->boxes);
    g_string_free(rig->output, true);
    g_free(rig->node);
    g_free(rig->work);
    g_free(whole);
}

bool box_rig_can(struct box_rig *rig)
{
    struct error err = { 0 };

    if (rig->runtime->ops->check(rig->runtime, &rig->config, &err))
        return true;
    ASSERT_INT(err.kind, ERR_UNAVAILABLE);
    printf("skipped '%s'\n", err.text);
    return false;
}

void box_rig_bind(struct box_rig *rig, const char *source, const char *dest, bool writable)
{
    struct bind bind = { g_strdup(source), g_strdup(dest), writable, .users = true };

    g_ptr_array_add(rig->binds, g_memdup2(&bind, sizeof bind));
}

static void flag_raise(void *flag)
{
    *(bool *)flag = true;
}

bool box_rig_wait(struct box_rig *rig, struct future *taken)
{
    AUTO(future) future = taken;
    bool late = false;
    struct timer *timer = loop_after(rig->site.loop, WAIT_MS, flag_raise, &late);

    while (!future_settled(future) && !late)
        loop_turn(rig->site.loop);
    rig->err = (struct error){ 0 };
    if (late)
        return error_set(&rig->err, ERR_TRANSIENT, "the test waited too long");
    timer_cancel(&timer);
    return future_wait(future, &rig->err);
}

void box_rig_pause(struct box_rig *rig, int64_t pause_ms)
{
    bool over = false;

    loop_after(rig->site.loop, pause_ms, flag_raise, &over);
    while (!over)
        loop_turn(rig->site.loop);
}

static void box_ended(void *arg)
{
    struct box_rig *rig = arg;

    rig->ended++;
}

struct box *box_rig_open(struct box_rig *rig, const char *uid)
{
    g_autofree char *fresh = loop_random_hex(rig->site.loop, BOX_UID_DIGITS);
    struct box *box = rig->runtime->ops->open(rig->runtime, uid ? uid : fresh);

    box->ended = box_ended;
    box->arg = rig;
    g_ptr_array_add(rig->boxes, box);
    return box;
}

void box_rig_close(struct box_rig *rig, struct box *box)
{
    g_ptr_array_remove(rig->boxes, box);
    rig->runtime->ops->close(box);
}

struct box *box_rig_start(struct box_rig *rig, struct box *box)
{
    if (!box)
        box = box_rig_open(rig, NULL);
    box_rig_wait(rig, rig->runtime->ops->start(box, &rig->config));
    ASSERT_TEXT(rig->err.text, "");
    CU_ASSERT(box->pid > 0);
    return box;
}

void box_rig_stop(struct box_rig *rig, struct box *box)
{
    box_rig_wait(rig, rig->runtime->ops->stop(box, SECONDS(10)));
    ASSERT_TEXT(rig->err.text, "");
    ASSERT_INT(box->pid, 0);
}

struct box_process *box_rig_exec(struct box_rig *rig, struct box *box, struct box_command command)
{
    static const char *const env[] = { "PATH=/bin", "HOME=/root", NULL };
    const struct whole *whole = (struct whole *)rig;
    const int fds[] = { whole->nothing, whole->pipe[1], whole->pipe[1] };

    if (!command.env)
        command.env = (char **)env;
    if (!command.workdir)
        command.workdir = "/";
    for (size_t i = 0; i < G_N_ELEMENTS(fds); i++)
        if (!command.fds[i])
            command.fds[i] = fds[i];
    g_string_truncate(rig->output, 0);
    return rig->runtime->ops->exec(box, &command);
}

struct box_process *box_rig_script(struct box_rig *rig, struct box *box, const char *script)
{
    const char *argv[] = { "sh", "-c", script, NULL };

    return box_rig_exec(rig, box, (struct box_command){ .argv = (char **)argv });
}

int box_rig_finish(struct box_rig *rig, struct box_process *process)
{
    int status = -1;

    if (box_rig_wait(rig, future_ref(process->status)))
        status = *(const int *)future_value(process->status);
    rig->runtime->ops->release(process);
    output_read(((struct whole *)rig)->pipe[0], 0, rig);
    return status;
}

int box_rig_run(struct box_rig *rig, struct box *box, const char *script)
{
    return box_rig_finish(rig, box_rig_script(rig, box, script));
}

const char *box_rig_says(struct box_rig *rig, struct box *box, const char *script)
{
    int status = box_rig_run(rig, box, script);

    if (status != 0)
        printf("\n%s: %s%s\n", script, rig->output->str, rig->err.text);
    ASSERT_INT(status, 0);
    return rig->output->str;
}

char *box_rig_remains(const struct box_rig *rig, const char *uid)
{
    return shell("exec 2>/dev/null; find \"$1\" /sys/fs/cgroup -name \"*$2*\" || :\n"
                 "grep -hF -e \"$1\" -e \"$2\" /proc/self/mountinfo "
                 "/sys/block/loop*/loop/backing_file || :",
                 rig->site.directory, uid);
}

unsigned processes_with(const char *word)
{
    g_autoptr(GDir) proc = g_dir_open("/proc", 0, NULL);
    const char *name;
    unsigned count = 0;

    while ((name = g_dir_read_name(proc))) {
        g_autofree char *path = g_build_filename("/proc", name, "cmdline", NULL);
        g_autofree char *words = NULL;
        gsize length = 0;

        if (g_ascii_isdigit(*name) && g_file_get_contents(path, &words, &length, NULL))
            for (gsize at = 0; at < length; at += strlen(words + at) + 1)
                count += str_equal(words + at, word);
    }
    return count;
}
