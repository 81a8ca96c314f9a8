#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/wait.h>

#include "base/file.h"
#include "providers/runtimes/native/probe.h"
#include "tests/support/box_suite.h"

const struct runtime_ops *box_suite_ops = &native_ops;

static void assert_start_refused(struct box_rig *rig, struct box *box, enum error_kind kind,
                                 const char *why)
{
    CU_ASSERT_FALSE(box_rig_wait(rig, native_ops.start(box, &rig->config)));
    ASSERT_INT(rig->err.kind, kind);
    ASSERT_CONTAINS(rig->err.text, why);
    ASSERT_INT(box->pid, 0);
}

static void test_every_namespace_is_its_own(void)
{
    static const char *const kinds[] = { "user", "mnt", "pid", "net", "ipc", "uts", "cgroup" };
    BOX_RIG(rig);
    struct box *box = box_rig_start(rig, NULL);
    g_autofree char *map = g_strdup_printf("0 %u %u\n", rig->site.ids.uid, rig->site.ids.count);

    for (size_t i = 0; i < G_N_ELEMENTS(kinds); i++) {
        g_autofree char *own_path = g_strdup_printf("/proc/self/ns/%s", kinds[i]);
        g_autofree char *init_path = g_strdup_printf("/proc/%d/ns/%s", box->pid, kinds[i]);
        g_autofree char *own = g_file_read_link(own_path, NULL);
        g_autofree char *init = g_file_read_link(init_path, NULL);
        g_autofree char *script = g_strdup_printf("printf $(readlink %s)", own_path);

        CU_ASSERT_FALSE(str_equal(own, init));
        ASSERT_TEXT(box_rig_says(rig, box, script), init);
    }
    ASSERT_TEXT(box_rig_says(rig, box, "xargs </proc/self/uid_map"), map);
    ASSERT_TEXT(
        box_rig_says(rig, box, "grep -E '^(NoNewPrivs|Seccomp|SigBlk):' /proc/self/status | xargs"),
        "SigBlk: 0000000000000000 NoNewPrivs: 1 Seccomp: 2\n");
    if (ids_privileged(&rig->site.ids))
        ASSERT_TEXT(box_rig_says(rig, box, "grep Groups /proc/self/status | xargs"), "Groups:\n");
}

static void test_layout_is_fixed(void)
{
    BOX_RIG(rig);
    struct box *box = box_rig_start(rig, NULL);

    ASSERT_TEXT(box_rig_says(rig, box, "cd /dev; echo *; ls /sys"),
                "fd full null ptmx pts random shm stderr stdin stdout tty urandom zero\n");
    ASSERT_TEXT(
        box_rig_says(rig, box,
                     "cut -d ' ' -f 2 /proc/mounts | grep -v '^/\\(dev\\|proc\\)/' | xargs"),
        "/ /dev /proc\n");
    ASSERT_INT(box_rig_run(rig, box, "touch /dev/file"), 1);
    ASSERT_CONTAINS(rig->output->str, "Read-only");
    ASSERT_INT(box_rig_run(rig, box, "touch /proc/acpi/file"), 1);
    ASSERT_INT(box_rig_run(rig, box, "cp /bin/busybox /dev/shm/true && /dev/shm/true"), 0);
    ASSERT_CONTAINS(box_rig_says(rig, box, "grep /dev/shm /proc/mounts"), "size=");
    ASSERT_TEXT(box_rig_says(rig, box, "cat /proc/sys/net/ipv4/ip_unprivileged_port_start"), "0\n");
}

static void test_gpu_box_has_sys_and_devices(void)
{
    BOX_RIG(rig);
    struct bind device = { g_strdup("/dev/zero"), g_strdup("/dev/caps/gpu0"), true,
                           .device = true };
    struct box *box;

    g_ptr_array_add(rig->binds, g_memdup2(&device, sizeof device));
    box_rig_bind(rig, "/dev/zero", "/not-a-device", false);
    rig->config.gpus = true;
    box = box_rig_start(rig, NULL);
    ASSERT_TEXT(box_rig_says(rig, box, "head -c 3 /dev/caps/gpu0 | wc -c"), "3\n");
    ASSERT_INT(box_rig_run(rig, box, "head -c 3 /not-a-device"), 1);
    ASSERT_TEXT(box_rig_says(rig, box, "ls /sys/devices/system/cpu/online"),
                "/sys/devices/system/cpu/online\n");
    ASSERT_TEXT(box_rig_says(rig, box, "ls /sys/firmware; ls /sys/class/net | grep '^e' || :"), "");
    ASSERT_CONTAINS(box_rig_says(rig, box, "grep ' /sys ' /proc/mounts"), "sysfs ro,");
}

static void test_init_is_out_of_the_workloads_reach(void)
{
    static const char *const refused[] = {
        "readlink /proc/1/exe", "readlink /proc/1/root", "readlink /proc/1/fd/0",
        ": </proc/1/mem",       ": </proc/1/environ",
    };
    BOX_RIG(rig);
    struct box *box = box_rig_start(rig, NULL);

    for (size_t i = 0; i < G_N_ELEMENTS(refused); i++)
        ASSERT_TEXT(box_rig_run(rig, box, refused[i]) > 0 ? "refused" : refused[i], "refused");
    box_rig_run(rig, box,
                "for s in KILL STOP INT HUP QUIT ABRT USR1; do kill -$s 1; done; kill -9 -1");
    ASSERT_TEXT(box_rig_says(rig, box, "cat /proc/self/oom_score_adj"), "1000\n");
    ASSERT_INT(rig->ended, 0);
}

static void test_box_owns_no_file_of_the_agents_program(void)
{
    BOX_RIG(rig);
    struct box *box = box_rig_start(rig, NULL);
    g_autofree char *path = g_strdup_printf("/proc/%d/exe", box->pid);
    struct stat running = { 0 };

    ASSERT_INT(stat(path, &running), 0);
    CU_ASSERT(ids_privileged(&rig->site.ids) ? running.st_uid != rig->site.ids.uid
                                             : running.st_nlink == 0);
}

static void test_mount_point_that_leads_to_the_root_is_refused(void)
{
    BOX_RIG(rig);
    struct box *box = box_rig_start(rig, NULL);

    box_rig_says(rig, box, "ln -s /.. /data");
    box_rig_stop(rig, box);
    box_rig_bind(rig, rig->work, "/data", false);
    assert_start_refused(rig, box, ERR_INVALID, "/data is the sandbox's root");
}

static void test_image_whose_proc_is_a_link_is_refused(void)
{
    BOX_RIG(rig);
    g_autofree char *proc = g_build_filename(rig->root.path, "proc", NULL);

    ASSERT_INT(rmdir(proc), 0);
    ASSERT_INT(symlink("/tmp", proc), 0);
    assert_start_refused(rig, box_rig_open(rig, NULL), ERR_INVALID, "/proc in the image");
}

/* /dev has a writable mount under it on any Linux. */
static void test_read_only_reaches_the_mounts_below(void)
{
    BOX_RIG(rig);

    box_rig_bind(rig, "/dev", "/mnt", false);
    ASSERT_TEXT(
        box_rig_says(rig, box_rig_start(rig, NULL),
                     "grep ' /mnt/' /proc/mounts | cut -d ' ' -f 4 | cut -d , -f 1-3 | uniq"),
        "ro,nosuid,nodev\n");
}

static void test_disk_that_cannot_hold_is_refused(void)
{
    BOX_RIG(rig);

    rig->config.disk = 1000;
    assert_start_refused(rig, box_rig_open(rig, NULL), ERR_UNAVAILABLE, "at least 1MiB");
    rig->config.disk = MIB(1);
    rig->config.in_place = true;
    assert_start_refused(rig, box_rig_open(rig, NULL), ERR_UNAVAILABLE, "leave it out");
    rig->config.in_place = false;
    if (box_rig_can(rig))
        box_rig_says(rig, box_rig_start(rig, NULL), "echo fits >/tmp/file");
}

static void test_files_too_deep_to_copy_are_not_given_up(void)
{
    BOX_RIG(rig);
    g_autofree char *remains = NULL;
    struct box *box;

    rig->config.disk = MIB(64);
    if (!box_rig_can(rig))
        return;
    box = box_rig_start(rig, NULL);
    /* Deeper than any path can name. */
    box_rig_says(rig, box,
                 "mkdir -p /top/d; cd /top\n"
                 "for i in 1 2 3 4 5 6; do deep=n/$(printf '%0250d/' 1 2 3 4)\n"
                 "mkdir -p $deep; mv d $deep; mv n d; done");
    if (ids_privileged(&rig->site.ids)) {
        box_rig_stop(rig, box);
        box_rig_says(rig, box_rig_start(rig, box), "test -d /top/d/*1");
    } else {
        CU_ASSERT_FALSE(box_rig_wait(rig, native_ops.stop(box, 0)));
        ASSERT_CONTAINS(rig->err.text, "only in memory");
        assert_start_refused(rig, box, ERR_TRANSIENT, "only in memory");
    }
    CU_ASSERT(box_rig_wait(rig, native_ops.destroy(box)));
    remains = box_rig_remains(rig, box->uid);
    ASSERT_TEXT(remains, "");
}

static pid_t parent_of(struct box *box)
{
    g_autofree char *path = g_strdup_printf("/proc/%d/status", box->pid);
    g_autofree char *status = NULL;

    CU_ASSERT_FATAL(g_file_get_contents(path, &status, NULL, NULL));
    return (pid_t)strtol(strstr(status, "PPid:") + strlen("PPid:"), NULL, 10);
}

static bool is_zombie(pid_t child)
{
    siginfo_t info = { 0 };

    return waitid(P_PID, child, &info, WEXITED | WNOHANG | WNOWAIT) == 0 && info.si_pid == child;
}

static void test_spawner_that_dies_is_replaced(void)
{
    BOX_RIG(rig);
    struct box *first = box_rig_start(rig, NULL);
    pid_t spawner = parent_of(first);

    kill(spawner, SIGKILL);
    RIG_UNTIL(rig, is_zombie(spawner));
    box_rig_says(rig, box_rig_start(rig, NULL), "true");
    box_rig_says(rig, first, "true");
}

static void test_many_start_at_once_and_close_cancels(void)
{
    BOX_RIG(rig);
    struct future *starts[100];
    struct box *closed = box_rig_open(rig, NULL);
    g_autofree char *uid = g_strdup(closed->uid);
    struct future *cancelled = native_ops.start(closed, &rig->config);

    box_rig_close(rig, closed);
    CU_ASSERT_FALSE(box_rig_wait(rig, cancelled));
    ASSERT_INT(rig->err.kind, ERR_CANCELLED);
    box_rig_open(rig, uid);
    for (size_t i = 0; i < G_N_ELEMENTS(starts); i++)
        starts[i] = native_ops.start(box_rig_open(rig, NULL), &rig->config);
    for (size_t i = 0; i < G_N_ELEMENTS(starts); i++)
        CU_ASSERT(box_rig_wait(rig, starts[i]));
}

static void test_full_box_says_why_a_command_cannot_start(void)
{
    BOX_RIG(rig);

    rig->config.pids = 1;
    if (!box_rig_can(rig))
        return;
    ASSERT_INT(box_rig_run(rig, box_rig_start(rig, NULL), "true"), 126);
    ASSERT_CONTAINS(rig->output->str, "`pids`");
}

static void test_each_obstacle_names_its_fix(void)
{
    static const struct {
        const char *file, *value, *fix;
    } cases[] = {
        { "kernel/unprivileged_userns_clone", "1\n", "--privileged" },
        { "kernel/apparmor_restrict_unprivileged_userns", "1\n",
          "apparmor_restrict_unprivileged_userns=0" },
        { "kernel/unprivileged_userns_clone", "0\n", "unprivileged_userns_clone=1" },
        { "user/max_user_namespaces", "0\n", "max_user_namespaces=15000" },
    };
    struct error err = { 0 };

    CU_ASSERT(file_make_directory("kernel", &err) && file_make_directory("user", &err));
    for (size_t i = 0; i < G_N_ELEMENTS(cases); i++) {
        CU_ASSERT(file_write(cases[i].file, cases[i].value, -1, 0600, &err));
        CU_ASSERT_FALSE(namespaces_explain(unit_directory(), EPERM, &err));
        ASSERT_INT(err.kind, ERR_UNAVAILABLE);
        ASSERT_CONTAINS(err.text, cases[i].fix);
    }
}

const struct test tests[] = {
    /* clang-format off */
    BOX_TESTS(BOX_TEST_ROW)
    /* clang-format on */
    { TEST(test_every_namespace_is_its_own) },
    { TEST(test_layout_is_fixed) },
    { TEST(test_gpu_box_has_sys_and_devices) },
    { TEST(test_init_is_out_of_the_workloads_reach) },
    { TEST(test_box_owns_no_file_of_the_agents_program) },
    { TEST(test_mount_point_that_leads_to_the_root_is_refused) },
    { TEST(test_image_whose_proc_is_a_link_is_refused) },
    { TEST(test_read_only_reaches_the_mounts_below) },
    { TEST(test_disk_that_cannot_hold_is_refused) },
    { TEST(test_files_too_deep_to_copy_are_not_given_up) },
    { TEST(test_spawner_that_dies_is_replaced) },
    { TEST(test_many_start_at_once_and_close_cancels) },
    { TEST(test_full_box_says_why_a_command_cannot_start) },
    { TEST(test_each_obstacle_names_its_fix) },
    { 0 },
};
