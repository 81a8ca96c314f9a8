#include "providers/runtimes/native/probe.h"

#include <errno.h>
#include <linux/securebits.h>
#include <sched.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/utsname.h>
#include <sys/wait.h>

#include "providers/runtimes/kernel.h"

#define KERNEL_MIN "5.15"

/* A probe exits with errno, or one of these. */
enum {
    PROBE_PROC_COVERED = 200,
    PROBE_IDS_UNMAPPED
};

static const struct {
    const char *file, *value;
    const char *problem;
} obstacles[] = {
    { "user/max_user_namespaces", "0\n",
      "user namespaces are turned off; run `sudo sysctl -w user.max_user_namespaces=15000`" },
    { "kernel/unprivileged_userns_clone", "0\n",
      "user namespaces are for root alone; run `sudo sysctl -w "
      "kernel.unprivileged_userns_clone=1`" },
    { "kernel/apparmor_restrict_unprivileged_userns", "1\n",
      "AppArmor restricts user namespaces; run `sudo sysctl -w "
      "kernel.apparmor_restrict_unprivileged_userns=0`, or give gpuprov-agent a profile that has "
      "`userns,`" },
};

bool namespaces_explain(const char *settings, int cause, struct error *err)
{
    if (cause == EAGAIN || cause == ENOMEM)
        return error_set(err, ERR_TRANSIENT, "cannot start a sandbox: %s", g_strerror(cause));
    for (size_t i = 0; i < G_N_ELEMENTS(obstacles); i++) {
        g_autofree char *path = g_build_filename(settings, obstacles[i].file, NULL);
        g_autofree char *value = NULL;

        if (g_file_get_contents(path, &value, NULL, NULL) && str_equal(value, obstacles[i].value))
            return error_set(err, ERR_UNAVAILABLE, "%s", obstacles[i].problem);
    }
    if (cause == ENOSPC)
        return error_set(err, ERR_UNAVAILABLE,
                         "no more namespaces are allowed; raise the sysctls user.max_*_namespaces");
    return error_set(err, ERR_UNAVAILABLE,
                     "cannot make namespaces (%s); a container's seccomp or AppArmor profile "
                     "forbids them, so start it with `--privileged`, or run outside it; for a "
                     "docker node, set `confinement: relaxed` on its provider and replace it",
                     g_strerror(cause));
}

bool namespaces_refused(struct error *err)
{
    return namespaces_explain("/proc/sys", errno, err);
}

bool ids_map_self(const struct id_map *ids)
{
    char uids[32], gids[32];

    snprintf(uids, sizeof uids, "0 %u 1", ids->uid);
    snprintf(gids, sizeof gids, "0 %u 1", ids->gid);
    return kernel_file_set(AT_FDCWD, "/proc/self/setgroups", "deny") &&
           kernel_file_set(AT_FDCWD, "/proc/self/uid_map", uids) &&
           kernel_file_set(AT_FDCWD, "/proc/self/gid_map", gids);
}

/* In a copy of a program with threads, so it makes only system calls, and raw ones for ids. */
static int probe_run(const struct id_map *ids)
{
    bool privileged = ids_privileged(ids);

    if ((!privileged && (prctl(PR_SET_DUMPABLE, 1) != 0 || !ids_map_self(ids))) ||
        mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL) != 0)
        return errno;
    if (mount("proc", "/proc", "proc", MS_NOSUID | MS_NODEV | MS_NOEXEC, NULL) != 0)
        return PROBE_PROC_COVERED;
    if (privileged && (prctl(PR_SET_SECUREBITS, SECBIT_NO_SETUID_FIXUP) != 0 ||
                       syscall(SYS_setresuid, ids->uid, ids->uid, ids->uid) != 0))
        return errno == EINVAL ? PROBE_IDS_UNMAPPED : errno;
    return unshare(CLONE_NEWNET | (privileged ? CLONE_NEWUSER : 0)) == 0 ? 0 : errno;
}

bool namespaces_probe(const struct id_map *ids, struct error *err)
{
    struct utsname node;
    pid_t child;
    int status;

    if (uname(&node) == 0 && strverscmp(node.release, KERNEL_MIN) < 0)
        return error_set(err, ERR_UNAVAILABLE,
                         "Linux %s is too old for sandboxes; upgrade to " KERNEL_MIN " or later",
                         node.release);
    /* With no signal at its end, nobody else's handler reaps it. */
    child = process_clone(CLONE_NEWNS | CLONE_NEWPID | (ids_privileged(ids) ? 0 : CLONE_NEWUSER), 0,
                          -1);
    if (child == 0)
        syscall(SYS_exit_group, probe_run(ids));
    if (child < 0 || TEMP_FAILURE_RETRY(waitpid(child, &status, __WALL)) != child)
        return namespaces_refused(err);
    if (status == 0)
        return true;
    if (WEXITSTATUS(status) == PROBE_PROC_COVERED)
        return error_set(err, ERR_UNAVAILABLE,
                         "cannot mount /proc, as a container masks parts of it; start that with "
                         "`--security-opt systempaths=unconfined`");
    if (WEXITSTATUS(status) == PROBE_IDS_UNMAPPED)
        return error_set(err, ERR_UNAVAILABLE,
                         "this container has no user id %u to give a sandbox; run the agent as an "
                         "ordinary user",
                         ids->uid);
    errno = WIFEXITED(status) ? WEXITSTATUS(status) : EPERM;
    return namespaces_refused(err);
}
