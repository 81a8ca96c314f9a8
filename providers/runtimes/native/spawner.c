/*
 * spawner.c - makes each box's first process, and forgets it.
 *
 *   spawner -+- init - commands
 *            +- saver - init - commands     when the box's files are in memory
 *
 * A saver stays outside the box and its limits, so the files outlast an init that is killed.
 */
#include "providers/runtimes/native/spawner.h"

#include <errno.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include "providers/runtimes/confine.h"
#include "providers/runtimes/kernel.h"
#include "providers/runtimes/native/init.h"
#include "providers/runtimes/native/probe.h"

#define SAVE_PAUSE_MS SECONDS(30)
#define DISCARD_POLL_MS 100

static struct birth birth_from(const struct message *start, const struct init_ops *ops,
                               const struct sock_fprog *filter, bool networked)
{
    struct birth birth = {
        .ops = ops,
        .link = start->fds[START_FD_LINK],
        .lock = start->fds[START_FD_LOCK],
        .privileged = start->value & START_PRIVILEGED,
        .networked = networked && start->value & START_PRIVILEGED,
        .door.directory = -1,
        .filter = filter,
    };
    int next = START_FD_DOOR;

    if (start->value & START_UNIFIED)
        birth.door.directory = start->fds[next++];
    while (next < start->fd_count)
        birth.door.files[birth.door.file_count++] = start->fds[next++];
    return birth;
}

static int birthplace(const struct birth *birth)
{
    return birth->ops->stays_outside ? -1 : birth->door.directory;
}

static bool discarded(const struct birth *birth)
{
    struct stat status;

    return fstat(birth->lock, &status) != 0 || status.st_size > 0 || status.st_nlink == 0;
}

/* While the node's disk is full, say, the only copy is here. */
static void files_save(const struct birth *birth)
{
    struct error err = { 0 };

    while (!discarded(birth) && !storage_save(&err)) {
        g_file_set_contents(UNSAVED_FILE, err.text, -1, NULL);
        for (int ms = 0; ms < SAVE_PAUSE_MS && !discarded(birth); ms += DISCARD_POLL_MS)
            g_usleep(DISCARD_POLL_MS * G_TIME_SPAN_MILLISECOND);
        unlink(UNSAVED_FILE);
    }
}

static bool saver_run(struct birth *birth, struct error *err)
{
    pid_t init;

    if (!storage_mount(&birth->plan.layer, err))
        return false;
    init = process_clone(CLONE_NEWPID | CLONE_NEWNS, SIGCHLD, birthplace(birth));
    if (init < 0)
        return error_errno(err, "cannot start the sandbox's init");
    if (init == 0)
        return init_run(birth, err);
    cgroup_door_close(&birth->door);
    fd_close(&birth->link);
    waitpid(init, NULL, 0);
    files_save(birth);
    return true;
}

static bool child_run(struct birth *birth, int plan, struct error *err)
{
    sigset_t all;

    sigfillset(&all);
    sigprocmask(SIG_SETMASK, &all, NULL);
    signal(SIGCHLD, SIG_DFL);
    setsid();
    /* Standard output is /dev/null. */
    if (dup2(STDOUT_FILENO, STDIN_FILENO) < 0 || !plan_read(plan, &birth->plan, err))
        return false;
    close(plan);
    if (!birth->privileged && !ids_map_self(&birth->plan.layer.ids))
        return namespaces_refused(err);
    if (chdir(birth->plan.directory) != 0)
        return error_errno(err, "%s", birth->plan.directory);
    return storage_in_memory(&birth->plan.layer) ? saver_run(birth, err) : init_run(birth, err);
}

/* Left alone, the scheduler keeps the init that was just born waiting behind this process. */
static void processor_leave(void)
{
    cpu_set_t allowed, others;

    if (sched_getaffinity(0, sizeof allowed, &allowed) != 0)
        return;
    others = allowed;
    CPU_CLR(sched_getcpu(), &others);
    if (sched_setaffinity(0, sizeof others, &others) == 0)
        sched_setaffinity(0, sizeof allowed, &allowed);
}

/* The slowest step of a start needs nothing of the box, so it is done before one is asked for. */
static bool network_prepare(const struct init_ops *ops)
{
    AUTO_FD settings = open("/proc/sys", O_PATH | O_DIRECTORY | O_CLOEXEC);
    struct id_map ids = id_map_own();
    struct error met_again_by_init;

    if (!ops->networks_ahead || !ids_privileged(&ids))
        return false;
    processor_leave();
    return network_enter(settings, ids.gid, &met_again_by_init);
}

static void start_serve(const struct message *start, struct birth birth)
{
    uint64_t flags = CLONE_NEWNS | (birth.privileged ? 0 : CLONE_NEWUSER);
    struct error err = { 0 };
    pid_t child = start->value & START_SAVED
                      ? process_clone(flags, SIGCHLD, -1)
                      : process_clone(flags | CLONE_NEWPID, SIGCHLD, birthplace(&birth));

    if (child > 0)
        return;
    if (child < 0 && birthplace(&birth) >= 0 && errno != ENOSPC)
        error_errno(&err, "cannot start the sandbox in its cgroup");
    else if (child < 0)
        namespaces_refused(&err);
    else if (child_run(&birth, start->fds[START_FD_PLAN], &err))
        _exit(EXIT_SUCCESS);
    message_send_error(birth.link, &err);
    if (child == 0)
        _exit(EXIT_FAILURE);
}

/* The agent hears nothing else from it, so a failure is the answer to the first request. */
static bool first_refuse(const struct error *err)
{
    AUTO_MESSAGE start = { 0 };
    struct error unused;

    if (message_receive(STDIN_FILENO, &start, &unused) && start.fd_count)
        message_send_error(start.fds[START_FD_LINK], err);
    return false;
}

bool spawner_serve(const char *directory, const struct init_ops *ops, struct error *err)
{
    struct sock_fprog filter;

    descriptors_close_from(STDERR_FILENO + 1);
    umask(022);
    if (chdir(directory) != 0)
        return error_errno(err, "%s", directory);
    if (!confine_filter(&filter, err))
        return first_refuse(err);
    prctl(PR_SET_NAME, "gpuprov-spawner");
    signal(SIGCHLD, SIG_IGN);
    for (;;) {
        bool networked = network_prepare(ops);
        AUTO_MESSAGE start = { 0 };

        if (!message_receive(STDIN_FILENO, &start, err) || start.kind == MESSAGE_END)
            return true;
        if (start.kind == MESSAGE_START && start.fd_count >= START_FD_DOOR)
            start_serve(&start, birth_from(&start, ops, &filter, networked));
    }
}

/*
 * An image can have a command run /proc/self/exe, and so get hold of this program's file. An
 * ordinary user's box may own that, so the spawner first becomes a sealed copy of itself.
 */
static bool program_seal(const char *directory, struct error *err)
{
    const int seals = F_SEAL_WRITE | F_SEAL_GROW | F_SEAL_SHRINK | F_SEAL_SEAL;
    const char *argv[] = { "gpuprov-agent", "spawner", directory, NULL };
    AUTO_FD program = open("/proc/self/exe", O_RDONLY | O_CLOEXEC);
    AUTO_FD copy = -1;
    struct stat status;

    if (fstat(program, &status) != 0)
        return error_errno(err, "cannot read this program");
    if (geteuid() == 0 || fcntl(program, F_GET_SEALS) == seals)
        return true;
    copy = memfd_create("gpuprov-agent", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (sendfile(copy, program, NULL, status.st_size) == status.st_size &&
        fcntl(copy, F_ADD_SEALS, seals) == 0)
        fexecve(copy, (char **)argv, environ);
    return error_errno(err, "cannot run a sealed copy of this program");
}

bool spawner_main(const char *directory, struct error *err)
{
    if (!program_seal(directory, err))
        return first_refuse(err);
    return spawner_serve(directory, &native_init_ops, err);
}
