/*
 * setup.c - init's way from the node into a box, in the order of init_run().
 *
 * An ordinary user's init is born in its user namespace. Root's makes its mounts first, which takes
 * the node's privilege, and so the box's user namespace has no power over them at all.
 */
#include <errno.h>
#include <grp.h>
#include <linux/seccomp.h>
#include <linux/securebits.h>
#include <net/if.h>
#include <sched.h>
#include <sys/ioctl.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/un.h>

#include "providers/runtimes/confine.h"
#include "providers/runtimes/kernel.h"
#include "providers/runtimes/native/init.h"
#include "providers/runtimes/native/probe.h"

bool capabilities_keep(uint64_t permitted)
{
    struct __user_cap_header_struct header = { _LINUX_CAPABILITY_VERSION_3 };
    struct __user_cap_data_struct sets[] = {
        { permitted & SETUP_CAPABILITIES, (uint32_t)permitted }, { .permitted = permitted >> 32 }
    };

    return syscall(SYS_capset, &header, sets) == 0;
}

static bool agent_tell(const struct birth *birth, const struct message *message, struct error *err)
{
    return message_send(birth->link, message) || error_errno(err, "the agent has gone");
}

static bool birth_announce(const struct birth *birth, struct error *err)
{
    AUTO_FD self = process_handle(getpid());

    return agent_tell(birth, &(struct message){ MESSAGE_BORN, .fds = { self }, .fd_count = 1 },
                      err);
}

static bool listener_bind(int listener, struct error *err)
{
    static const struct sockaddr_un address = { AF_UNIX, CONTROL_SOCKET };

    unlink(CONTROL_SOCKET);
    return bind(listener, (const struct sockaddr *)&address, sizeof address) == 0 ||
           error_errno(err, "cannot make the sandbox's socket");
}

static bool storage_enter(struct birth *birth, struct error *err)
{
    const struct layer *layer = &birth->plan.layer;

    if (mount(NULL, "/", NULL, MS_REC | MS_PRIVATE, NULL) != 0)
        return namespaces_refused(err);
    return storage_in_memory(layer) || storage_mount(layer, err);
}

static bool cgroup_enter(struct birth *birth, struct error *err)
{
    /* It was born in the unified one. */
    fd_close(&birth->door.directory);
    if (!cgroup_door_enter(&birth->door))
        return error_errno(err, "cannot enter the sandbox's cgroup");
    cgroup_door_close(&birth->door);
    return true;
}

/* From here on what it makes is the box's. Its capabilities last until the user namespace. */
static bool ids_assume(const struct id_map *ids, struct error *err)
{
    return (prctl(PR_SET_SECUREBITS, SECBIT_NO_SETUID_FIXUP) == 0 && setgroups(0, NULL) == 0 &&
            setresgid(ids->gid, ids->gid, ids->gid) == 0 &&
            setresuid(ids->uid, ids->uid, ids->uid) == 0) ||
           error_errno(err, "cannot take the sandbox's ids");
}

static bool loopback_raise(void)
{
    AUTO_FD fd = socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    struct ifreq request = { .ifr_name = "lo", .ifr_flags = IFF_UP };

    return ioctl(fd, SIOCSIFFLAGS, &request) == 0;
}

bool network_enter(int settings, gid_t root, struct error *err)
{
    g_autofree char *pingers = g_strdup_printf("%u %u", root, root);

    if (unshare(CLONE_NEWNET) != 0)
        return namespaces_refused(err);
    /* What root expects of its network, and would otherwise need capabilities for. */
    kernel_file_set(settings, "net/ipv4/ip_unprivileged_port_start", "0");
    kernel_file_set(settings, "net/ipv4/ping_group_range", pingers);
    return loopback_raise() || error_errno(err, "cannot set up the sandbox's network");
}

/* Only a process outside can map a range of ids. The agent does so while the rest are made. */
static bool namespaces_enter(const struct birth *birth, struct error *err)
{
    AUTO_MESSAGE answer = { 0 };

    if (birth->privileged && unshare(CLONE_NEWUSER) != 0)
        return namespaces_refused(err);
    if (birth->privileged && !agent_tell(birth, &(struct message){ MESSAGE_MAP }, err))
        return false;
    if (unshare(CLONE_NEWIPC | CLONE_NEWUTS | CLONE_NEWCGROUP) != 0)
        return namespaces_refused(err);
    if (sethostname(BOX_HOSTNAME, strlen(BOX_HOSTNAME)) != 0 || setdomainname("", 0) != 0)
        return error_errno(err, "cannot name the sandbox");
    return !birth->privileged ||
           (message_receive(birth->link, &answer, err) && answer.kind == MESSAGE_MAP) ||
           error_set(err, ERR_FAILED, "the agent has gone");
}

static bool privilege_drop(struct birth *birth, struct error *err)
{
    uint64_t kept = birth->plan.layer.in_place ? SETUP_CAPABILITIES : 0;

    for (int each = 0; kept >> each & 1 || prctl(PR_CAPBSET_DROP, each) == 0; each++)
        continue;
    /* An agent that is not root could not reach the network of an init that was not dumpable. */
    return (errno == EINVAL && prctl(PR_SET_DUMPABLE, !birth->privileged) == 0 &&
            prctl(PR_SET_SECUREBITS, kept ? 0 : SECBIT_NOROOT | SECBIT_NOROOT_LOCKED) == 0 &&
            capabilities_keep(kept | 1ULL << CAP_WAKE_ALARM) &&
            prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0 &&
            prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, birth->filter) == 0) ||
           error_errno(err, "cannot confine the sandbox");
}

static bool root_enter(struct birth *birth, struct error *err)
{
    return layout_enter(&birth->plan, birth->privileged, err);
}

const struct init_ops native_init_ops = {
    .networks_ahead = true,
    .enter = cgroup_enter,
    .lay_out = root_enter,
    .confine = privilege_drop,
    .serve = init_serve,
};

static bool box_build(struct birth *birth, struct error *err)
{
    AUTO_FD settings = open("/proc/sys", O_PATH | O_DIRECTORY | O_CLOEXEC);

    if (!storage_enter(birth, err) || !birth->ops->enter(birth, err) ||
        (birth->privileged && !ids_assume(&birth->plan.layer.ids, err)) ||
        !birth->ops->lay_out(birth, err) || !namespaces_enter(birth, err))
        return false;
    if (!birth->networked && !network_enter(settings, 0, err))
        return false;
    return binds_guard(&birth->plan, err) && birth->ops->confine(birth, err);
}

bool init_run(struct birth *birth, struct error *err)
{
    AUTO_FD listener = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);

    prctl(PR_SET_NAME, "init");
    if (!birth_announce(birth, err) || !listener_bind(listener, err) || !box_build(birth, err))
        return false;
    if (listen(listener, SOMAXCONN) != 0)
        return error_errno(err, "cannot listen on the sandbox's socket");
    /* If the agent has gone, the next may have found no listener, so the box must not come up. */
    if (!agent_tell(birth, &(struct message){ MESSAGE_READY }, err))
        return false;
    fd_close(&birth->link);
    birth->ops->serve(listener);
    return true;
}
