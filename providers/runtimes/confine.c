#include "providers/runtimes/confine.h"

#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <seccomp.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/personality.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/wait.h>

#define NAMESPACES                                                                                 \
    (CLONE_NEWUSER | CLONE_NEWNS | CLONE_NEWPID | CLONE_NEWNET | CLONE_NEWIPC | CLONE_NEWUTS |     \
     CLONE_NEWCGROUP)
/* The kernel reads no more of an int, whatever the rest of its register holds. */
#define INT_BITS 0xffffffff
/* The level at which libseccomp makes a binary tree, which loads five times as fast as a list. */
#define OPTIMIZE_TREE 2
/* The same on every processor, and newer than some versions of libseccomp. */
#define NUMBER_OF_FCHMODAT2 452

const char *const confine_masked_paths[] = {
    "/proc/acpi",
    "/proc/asound",
    "/proc/interrupts",
    "/proc/kcore",
    "/proc/key-users",
    "/proc/keys",
    "/proc/latency_stats",
    "/proc/sched_debug",
    "/proc/scsi",
    "/proc/timer_list",
    "/sys/devices/virtual/powercap",
    "/sys/firmware",
    NULL,
};

const char *const confine_readonly_paths[] = {
    "/proc/bus", "/proc/fs", "/proc/irq", "/proc/sys", "/proc/sysrq-trigger", NULL,
};

/* Not clone3, whose flags a filter cannot read, nor io_uring, whose work it does not see. */
static const char allowed[] =
    "accept accept4 access alarm arch_prctl bind brk cachestat capget capset chdir chmod chown "
    "clock_getres clock_gettime clock_nanosleep close close_range connect copy_file_range creat "
    "dup dup2 dup3 epoll_create epoll_create1 epoll_ctl epoll_pwait epoll_pwait2 epoll_wait "
    "eventfd eventfd2 execve execveat exit exit_group faccessat faccessat2 fadvise64 fallocate "
    "fchdir fchmod fchmodat fchmodat2 fchown fchownat fcntl fdatasync fgetxattr flistxattr flock "
    "fork fremovexattr fsetxattr fstat fstatfs fsync ftruncate futex futex_requeue futex_wait "
    "futex_waitv futex_wake futimesat get_mempolicy get_robust_list getcpu getcwd getdents "
    "getdents64 getegid geteuid getgid getgroups getitimer getpeername getpgid getpgrp getpid "
    "getppid getpriority getrandom getresgid getresuid getrlimit getrusage getsid getsockname "
    "getsockopt gettid gettimeofday getuid getxattr inotify_add_watch inotify_init inotify_init1 "
    "inotify_rm_watch io_cancel io_destroy io_getevents io_pgetevents io_setup io_submit "
    "ioprio_get ioprio_set kill landlock_add_rule landlock_create_ruleset landlock_restrict_self "
    "lchown lgetxattr link linkat listen listxattr llistxattr lremovexattr lseek lsetxattr lstat "
    "madvise map_shadow_stack mbind membarrier memfd_create mincore mkdir mkdirat mknod mknodat "
    "mlock mlock2 mlockall mmap mprotect mq_getsetattr mq_notify mq_open mq_timedreceive "
    "mq_timedsend mq_unlink mremap mseal msgctl msgget msgrcv msgsnd msync munlock munlockall "
    "munmap nanosleep newfstatat open openat openat2 pause pidfd_getfd pidfd_open "
    "pidfd_send_signal pipe pipe2 pkey_alloc pkey_free pkey_mprotect poll ppoll prctl pread64 "
    "preadv preadv2 prlimit64 process_vm_readv process_vm_writev pselect6 ptrace pwrite64 pwritev "
    "pwritev2 read readahead readlink readlinkat readv recvfrom recvmmsg recvmsg removexattr "
    "rename renameat renameat2 restart_syscall rmdir rseq rt_sigaction rt_sigpending "
    "rt_sigprocmask rt_sigqueueinfo rt_sigreturn rt_sigsuspend rt_sigtimedwait rt_tgsigqueueinfo "
    "sched_get_priority_max sched_get_priority_min sched_getaffinity sched_getattr sched_getparam "
    "sched_getscheduler sched_rr_get_interval sched_setaffinity sched_setattr sched_setparam "
    "sched_setscheduler sched_yield seccomp select semctl semget semop semtimedop sendfile "
    "sendmmsg sendmsg sendto set_mempolicy set_robust_list set_tid_address setfsgid setfsuid "
    "setgid setgroups setitimer setpgid setpriority setregid setresgid setresuid setreuid "
    "setrlimit setsid setsockopt setuid setxattr shmat shmctl shmdt shmget shutdown sigaltstack "
    "signalfd signalfd4 splice stat statfs statx symlink symlinkat sync sync_file_range syncfs "
    "sysinfo tee tgkill time timer_create timer_delete timer_getoverrun timer_gettime "
    "timer_settime timerfd_create timerfd_gettime timerfd_settime times tkill truncate umask "
    "uname unlink unlinkat utime utimensat utimes vfork wait4 waitid write writev";

/* Programs expect these to exist, and explain EPERM better. */
static const char forbidden[] =
    "add_key bpf chroot clock_settime keyctl mount perf_event_open pivot_root reboot request_key "
    "setdomainname sethostname setns settimeofday syslog umount2 userfaultfd";

static const struct syscall_rule conditional[] = {
    { "clone", .mask = NAMESPACES },
    { "clone", EPERM, .mask = CLONE_NEWUSER, .value = CLONE_NEWUSER },
    { "unshare", .mask = INT_BITS & ~(CLONE_FILES | CLONE_FS | CLONE_SYSVSEM) },
    { "unshare", EPERM, .mask = CLONE_NEWUSER, .value = CLONE_NEWUSER },
    { "personality", .mask = INT_BITS & ~(ADDR_NO_RANDOMIZE | UNAME26 | PER_LINUX32) },
    { "personality", .mask = INT_BITS, .value = INT_BITS },
    /* Other families are not all held by a network namespace: vsock reaches the hypervisor. */
    { "socket", .mask = INT_BITS, .value = AF_UNIX },
    { "socket", .mask = INT_BITS, .value = AF_INET },
    { "socket", .mask = INT_BITS, .value = AF_INET6 },
    { "socket", .mask = INT_BITS, .value = AF_NETLINK },
    { "socketpair", .mask = INT_BITS, .value = AF_UNIX },
};

static void rules_add(GArray *rules, const char *names, int refusal)
{
    g_auto(GStrv) words = g_strsplit(names, " ", -1);

    for (char **word = words; *word; word++) {
        struct syscall_rule rule = { g_intern_string(*word), refusal };

        g_array_append_val(rules, rule);
    }
}

GArray *confine_rules(void)
{
    GArray *rules = g_array_new(false, false, sizeof(struct syscall_rule));

    rules_add(rules, allowed, 0);
    rules_add(rules, forbidden, EPERM);
    g_array_append_vals(rules, conditional, G_N_ELEMENTS(conditional));
    /* No rule can say "not TIOCSTI" of 32 bits alone, so one for each says "differs here". */
    for (uint64_t bit = 1; bit <= INT_BITS; bit <<= 1) {
        struct syscall_rule rule = { "ioctl", .argument = 1, .mask = bit, .value = ~TIOCSTI & bit };

        g_array_append_val(rules, rule);
    }
    return rules;
}

static int rule_add(scmp_filter_ctx context, const struct syscall_rule *rule)
{
    int number = seccomp_syscall_resolve_name(rule->name);
    struct scmp_arg_cmp test = { rule->argument, SCMP_CMP_MASKED_EQ, rule->mask, rule->value };

    if (number < 0)
        return 0;
    return seccomp_rule_add_array(context,
                                  rule->refusal ? SCMP_ACT_ERRNO(rule->refusal) : SCMP_ACT_ALLOW,
                                  number, rule->mask ? 1 : 0, &test);
}

static int filter_export(int fd)
{
    g_autoptr(GArray) rules = confine_rules();
    scmp_filter_ctx context = seccomp_init(SCMP_ACT_ERRNO(ENOSYS));
    int failure = seccomp_attr_set(context, SCMP_FLTATR_CTL_OPTIMIZE, OPTIMIZE_TREE);

    if (!failure)
        failure = seccomp_attr_set(context, SCMP_FLTATR_ACT_BADARCH, SCMP_ACT_KILL_PROCESS);
    for (guint i = 0; !failure && i < rules->len; i++)
        failure = rule_add(context, &g_array_index(rules, struct syscall_rule, i));
    if (!failure)
        failure = seccomp_export_bpf(context, fd);
    seccomp_release(context);
    return failure;
}

/* In a child: each init would tidy the heap that this leaves, and so own a copy of it. */
bool confine_filter(struct sock_fprog *filter, struct error *err)
{
    AUTO_FD fd = memfd_create("filter", MFD_CLOEXEC);
    pid_t child = fork();
    off_t bytes;
    int status;

    if (child == 0)
        _exit(filter_export(fd) == 0 ? EXIT_SUCCESS : EXIT_FAILURE);
    if (child < 0 || waitpid(child, &status, 0) != child || status != 0)
        return error_set(err, ERR_FAILED, "cannot compile the filter of system calls");
    bytes = lseek(fd, 0, SEEK_CUR);
    filter->len = bytes / sizeof *filter->filter;
    filter->filter = mmap(NULL, bytes, PROT_READ, MAP_PRIVATE, fd, 0);
    return filter->filter != MAP_FAILED || error_errno(err, "cannot read the filter");
}

/* A call that gives a file its mode: always, or when the argument before has these flags. */
static const struct mode_call {
    int number;
    unsigned argument;
    uint64_t flags;
} mode_calls[] = {
    { SCMP_SYS(chmod), 1 },
    { SCMP_SYS(fchmod), 1 },
    { SCMP_SYS(fchmodat), 2 },
    { NUMBER_OF_FCHMODAT2, 2 },
    { SCMP_SYS(mknod), 1 },
    { SCMP_SYS(mknodat), 2 },
    { SCMP_SYS(creat), 1 },
    { SCMP_SYS(open), 2, O_CREAT },
    { SCMP_SYS(open), 2, O_TMPFILE },
    { SCMP_SYS(openat), 3, O_CREAT },
    { SCMP_SYS(openat), 3, O_TMPFILE },
};

static int mode_refuse(scmp_filter_ctx context, const struct mode_call *call, uint64_t bit)
{
    const struct scmp_arg_cmp tests[] = {
        { call->argument, SCMP_CMP_MASKED_EQ, bit, bit },
        { call->argument - 1, SCMP_CMP_MASKED_EQ, call->flags, call->flags },
    };

    return seccomp_rule_add_array(context, SCMP_ACT_ERRNO(EPERM), call->number, call->flags ? 2 : 1,
                                  tests);
}

bool confine_set_id(struct error *err)
{
    scmp_filter_ctx context = seccomp_init(SCMP_ACT_ALLOW);
    int failure = seccomp_attr_set(context, SCMP_FLTATR_CTL_NNP, 0);

    /* A filter cannot read its mode, and its callers fall back to openat. */
    if (!failure)
        failure = seccomp_rule_add(context, SCMP_ACT_ERRNO(ENOSYS), SCMP_SYS(openat2), 0);
    for (size_t i = 0; i < G_N_ELEMENTS(mode_calls); i++)
        for (uint64_t bit = S_ISGID; !failure && bit <= S_ISUID; bit <<= 1)
            failure = mode_refuse(context, &mode_calls[i], bit);
    if (!failure)
        failure = seccomp_load(context);
    seccomp_release(context);
    return !failure ||
           error_set(err, ERR_FAILED, "cannot guard the writable mounts: %s", g_strerror(-failure));
}
