#include <errno.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>

#include "base/file.h"
#include "tests/support/box_suite.h"

void test_box_sees_nothing_of_the_node(void)
{
    BOX_RIG(rig);
    g_autofree char *look = g_strdup_printf("test -e %s", unit_directory());
    struct box *box;

    g_setenv("NODE_SECRET", "hunter2", true);
    box = box_rig_start(rig, NULL);
    ASSERT_INT(box_rig_run(rig, box, look), 1);
    ASSERT_TEXT(box_rig_says(rig, box, "cd /../..; echo *"), "bin dev etc proc root sys tmp\n");
    /* Process 1 and this shell, and under an OCI runtime the shell's parent. */
    ASSERT_TEXT(box_rig_says(rig, box, "set /proc/[0-9]*; echo $#"),
                box_suite_ops == &native_ops ? "2\n" : "3\n");
    ASSERT_TEXT(box_rig_says(rig, box, "cat /proc/*/environ 2>&1 | grep -c hunter2 || :"), "0\n");
    ASSERT_TEXT(box_rig_says(rig, box,
                             "find / -path /proc -prune -o -path /sys -prune -o "
                             "'(' -type s -o -type b ')' -print"),
                "");
    ASSERT_TEXT(box_rig_says(rig, box, "hostname"), BOX_HOSTNAME "\n");
    ASSERT_TEXT(
        box_rig_says(rig, box, "ip -o link show up | cut -d: -f2; ip route | sed '/ dev lo /d'"),
        " lo\n");
    ASSERT_TEXT(box_rig_says(rig, box,
                             "cat /proc/keys /proc/timer_list /proc/kcore 2>/dev/null | head -c 1"),
                "");
}

void test_boxes_share_nothing(void)
{
    BOX_RIG(rig);
    struct box *one = box_rig_start(rig, NULL), *other = box_rig_start(rig, NULL);
    g_autofree char *passwd = g_build_filename(rig->root.path, "etc/passwd", NULL);

    box_rig_says(rig, one, "touch /tmp/a /dev/shm/a; rm /etc/passwd; sleep 1000 >/dev/null 2>&1 &");
    ASSERT_TEXT(
        box_rig_says(rig, other, "find /tmp /dev/shm /etc/passwd -type f; pidof sleep || :"),
        "/etc/passwd\n");
    CU_ASSERT(g_file_test(passwd, G_FILE_TEST_EXISTS));
}

void test_command_has_no_privilege(void)
{
    BOX_RIG(rig);
    struct box *box = box_rig_start(rig, NULL);
    static const char *const refused[] = {
        "mount -t tmpfs none /tmp",
        "umount /proc",
        "hostname other",
        "mknod /tmp/disk b 8 0",
        "chroot / true",
        "ip link set lo down",
        "echo 1 >/proc/sys/net/ipv4/ip_forward",
    };

    ASSERT_TEXT(box_rig_says(rig, box, "id -u; id -g"), "0\n0\n");
    ASSERT_TEXT(box_rig_says(rig, box, "grep ^Cap /proc/self/status | cut -f2 | uniq"),
                "0000000000000000\n");
    for (size_t i = 0; i < G_N_ELEMENTS(refused); i++)
        ASSERT_TEXT(box_rig_run(rig, box, refused[i]) > 0 ? "refused" : refused[i], "refused");
}

void test_setup_alone_has_power_over_files_and_ids(void)
{
    static const char *const refused[] = {
        "mount -t tmpfs none /tmp", "mknod /tmp/disk b 8 0", "ip link set lo down",
        "hostname other",           ": </proc/$PPID/mem",
    };
    BOX_RIG(rig);
    struct box *box;

    rig->config.in_place = true;
    box = box_rig_start(rig, NULL);
    box_rig_says(rig, box, "mkdir -m 555 /sealed; echo one >/sealed/file");
    for (size_t i = 0; i < G_N_ELEMENTS(refused); i++)
        ASSERT_TEXT(box_rig_run(rig, box, refused[i]) > 0 ? "refused" : refused[i], "refused");
    if (ids_privileged(&rig->site.ids))
        ASSERT_TEXT(box_rig_says(rig, box,
                                 "echo guest:x:42:42::/:/bin/sh >>/etc/passwd; : >/etc/group\n"
                                 "chown -R 42:43 /sealed; chmod 644 /sealed/file\n"
                                 "su guest -c 'id -u; touch /etc/passwd 2>/dev/null || echo no'\n"
                                 "stat -c %u:%g /sealed/file"),
                    "42\nno\n42:43\n");
    CU_ASSERT(box_rig_wait(rig, box_suite_ops->destroy(box)));
    rig->config.in_place = false;
    ASSERT_INT(box_rig_run(rig, box_rig_start(rig, NULL), "touch /sealed/other"), 1);
}

static void system_bind(struct box_rig *rig, const char *path)
{
    struct bind bind = { g_strdup(path), g_strdup(path) };

    g_ptr_array_add(rig->root.binds, g_memdup2(&bind, sizeof bind));
}

static void python_lend(struct box_rig *rig)
{
    system_bind(rig, "/usr");
    system_bind(rig, "/lib");
    if (g_file_test("/lib64", G_FILE_TEST_EXISTS))
        system_bind(rig, "/lib64");
}

void test_filter_refuses_dangerous_calls(void)
{
    /* With no filter each would succeed, or fail some other way. */
    static const struct {
        long number, first, second;
        int refusal;
    } calls[] = {
        { SYS_unshare, 0x10000000 /* CLONE_NEWUSER */, 0, EPERM },
        { SYS_clone, 0x10000200 /* that, and CLONE_FS */, 0, EPERM },
        { SYS_clone3, 0, 0, ENOSYS },
        { SYS_keyctl, -1, 0, EPERM },
        { SYS_bpf, -1, 0, EPERM },
        { SYS_io_uring_setup, 0, 0, ENOSYS },
        { SYS_socket, AF_VSOCK, -1, ENOSYS },
        { SYS_ioctl, -1, TIOCSTI, ENOSYS },
        { SYS_ioctl, -1, TIOCSTI | 1L << 32, ENOSYS },
        { SYS_ioctl, -1, TIOCGWINSZ, EBADF },
        { SYS_socket, AF_INET, -1, EINVAL },
    };
    BOX_RIG(rig);
    g_autoptr(GString) script = g_string_new("/usr/bin/python3 -ISc 'from ctypes import *\n"
                                             "call = CDLL(None, use_errno=True).syscall\n");
    g_autoptr(GString) expected = g_string_new(NULL);

    python_lend(rig);
    for (size_t i = 0; i < G_N_ELEMENTS(calls); i++) {
        g_string_append_printf(script,
                               "print(call(*map(c_long, (%ld, %ld, %ld, 0))), get_errno())\n",
                               calls[i].number, calls[i].first, calls[i].second);
        g_string_append_printf(expected, "-1 %d\n", calls[i].refusal);
    }
    g_string_append(script, "import threading; threading.Thread().start()'");
    ASSERT_TEXT(box_rig_says(rig, box_rig_start(rig, NULL), script->str), expected->str);
}

static void login_file_make(struct box_rig *rig, const char *path)
{
    CU_ASSERT(file_write(path, "private", -1, 0600, &rig->err));
    ASSERT_INT(chown(path, rig->site.login_uid, rig->site.login_gid), 0);
}

void test_mounts_belong_to_the_login(void)
{
    BOX_RIG(rig);
    g_autofree char *file = g_build_filename(rig->work, "file", NULL);
    struct stat status = { 0 };
    struct box *box;

    login_file_make(rig, file);
    box_rig_bind(rig, rig->work, "/deep/in/rw", true);
    box_rig_bind(rig, rig->work, "/ro", false);
    box_rig_bind(rig, file, "/etc/one", false);
    box = box_rig_start(rig, NULL);
    ASSERT_TEXT(box_rig_says(rig, box, "cat /etc/one /ro/file; stat -c %u:%g /ro/file"),
                "privateprivate0:0\n");
    box_rig_says(rig, box, "echo new >/deep/in/rw/made");
    ASSERT_INT(box_rig_run(rig, box, "touch /ro/other"), 1);
    ASSERT_CONTAINS(rig->output->str, "Read-only");
    CU_ASSERT(box_rig_wait(rig, box_suite_ops->destroy(box)));
    ASSERT_INT(stat("node/work/made", &status), 0);
    ASSERT_INT(status.st_uid, rig->site.login_uid);
    ASSERT_INT(status.st_gid, rig->site.login_gid);
}

void test_mounts_get_no_set_id_program(void)
{
    static const char script[] =
        "cd /mnt; /usr/bin/python3 -ISc 'import contextlib, ctypes, os, struct\n"
        "call = ctypes.CDLL(None).syscall\n"
        "for mode in 0o4755, 0o2755:\n"
        "  for name in \"abc\": os.close(os.open(name + str(mode), os.O_CREAT, 0o755))\n"
        "  for attempt in [lambda: os.chmod(f\"a{mode}\", mode),\n"
        "      lambda: os.fchmod(os.open(f\"b{mode}\", 0), mode),\n"
        "      lambda: call(452, -100, b\"c%d\" % mode, mode, 0),\n" /* fchmodat2 */
        "      lambda: os.open(f\"d{mode}\", os.O_CREAT, mode),\n"
        "      lambda: os.mknod(f\"e{mode}\", mode),\n"
        "      lambda: call(437, -100, b\"f%d\" % mode, struct.pack(\"3Q\", os.O_CREAT, mode, 0),\n"
        "                   ctypes.c_long(24)),\n" /* openat2 */
        "      lambda: os.link(str(os.open(\".\", os.O_TMPFILE | os.O_RDWR, mode)), f\"g{mode}\",\n"
        "                      src_dir_fd=os.open(\"/proc/self/fd\", 0))]:\n"
        "    with contextlib.suppress(OSError): attempt()'\n"
        "touch plain; chmod 1750 plain";
    BOX_RIG(rig);
    g_autoptr(GDir) made = NULL;
    struct stat status = { 0 };

    python_lend(rig);
    box_rig_says(rig, box_rig_start(rig, NULL), "touch /tmp/own; chmod 2755 /tmp/own");
    box_rig_bind(rig, rig->work, "/mnt", true);
    box_rig_says(rig, box_rig_start(rig, NULL), script);
    made = g_dir_open(rig->work, 0, NULL);
    for (const char *name; (name = g_dir_read_name(made));) {
        g_autofree char *path = g_build_filename(rig->work, name, NULL);

        ASSERT_INT(stat(path, &status), 0);
        ASSERT_TEXT(status.st_mode & (S_ISUID | S_ISGID) ? name : "", "");
    }
    ASSERT_INT(stat("node/work/plain", &status), 0);
    ASSERT_INT(status.st_mode & ACCESSPERMS, 0750);
}

static void mount_refused(struct box_rig *rig, const char *name, const char *why)
{
    g_autofree char *source = g_build_filename(unit_directory(), name, NULL);
    struct box *box = box_rig_open(rig, NULL);

    g_ptr_array_set_size(rig->binds, 0);
    box_rig_bind(rig, source, "/mnt", false);
    CU_ASSERT_FALSE(box_rig_wait(rig, box_suite_ops->start(box, &rig->config)));
    ASSERT_INT(rig->err.kind, ERR_INVALID);
    ASSERT_CONTAINS(rig->err.text, why);
    ASSERT_INT(box->pid, 0);
}

void test_mount_of_the_agents_files_is_refused(void)
{
    static const char *const sources[] = { "", "node", "node/agent.sock", "node/sandboxes/roots",
                                           "alias" };
    BOX_RIG(rig);

    login_file_make(rig, "node/agent.sock");
    ASSERT_INT(symlink("node/sandboxes", "alias"), 0);
    ASSERT_INT(symlink("/etc", "node/work/planted"), 0);
    for (size_t i = 0; i < G_N_ELEMENTS(sources); i++)
        mount_refused(rig, sources[i], "the agent's own files");
    mount_refused(rig, "node/work/..", "out of the work directory");
    mount_refused(rig, "node/work/planted", "out of the work directory");
    mount_refused(rig, "node/work/absent", "absent: No such file");
}

void test_links_do_not_redirect_a_mount_point(void)
{
    BOX_RIG(rig);
    struct box *box = box_rig_start(rig, NULL);
    g_autofree char *plant = g_strdup_printf("mkdir -p %s; ln -s %s /link", rig->work, rig->work);
    g_autofree char *look = g_strdup_printf("cat %s/point/file", rig->work);

    login_file_make(rig, "node/work/file");
    box_rig_says(rig, box, plant);
    box_rig_stop(rig, box);
    box_rig_bind(rig, rig->work, "/link/point", false);
    ASSERT_TEXT(box_rig_says(rig, box_rig_start(rig, box), look), "private");
    CU_ASSERT_FALSE(g_file_test("node/work/point", G_FILE_TEST_EXISTS));
}

/* A limit that this node cannot enforce must also refuse the start. */
static struct box *limited_start(struct box_rig *rig)
{
    struct box *box = box_rig_open(rig, NULL);

    if (box_rig_can(rig))
        return box_rig_start(rig, box);
    CU_ASSERT_FALSE(box_rig_wait(rig, box_suite_ops->start(box, &rig->config)));
    ASSERT_INT(rig->err.kind, ERR_UNAVAILABLE);
    ASSERT_INT(box->pid, 0);
    return NULL;
}

void test_memory_limit_takes_the_workload(void)
{
    BOX_RIG(rig);
    struct box *box;

    rig->config.memory = MIB(64);
    if (!(box = limited_start(rig)))
        return;
    ASSERT_INT(box_rig_run(rig, box, "exec dd if=/dev/zero of=/dev/null bs=16M count=1"), 0);
    ASSERT_INT(box_rig_run(rig, box, "exec dd if=/dev/zero of=/dev/null bs=128M count=1"),
               128 + SIGKILL);
    ASSERT_INT(box_rig_run(rig, box, "dd if=/dev/zero of=/dev/shm/fill bs=1M count=128"), 1);
    ASSERT_CONTAINS(rig->output->str, "No space left");
    ASSERT_INT(rig->ended, 0);
}

void test_pids_limit_holds(void)
{
    BOX_RIG(rig);
    g_autofree char *mark = sleep_mark();
    g_autofree char *script = g_strdup_printf("for i in $(seq 64); do sleep %s & done", mark);
    struct box *box;

    rig->config.pids = 16;
    if (!(box = limited_start(rig)))
        return;
    CU_ASSERT(box_rig_run(rig, box, script) > 0);
    ASSERT_CONTAINS(rig->output->str, "can't fork");
    RIG_UNTIL(rig, processes_with(mark) > 8);
    CU_ASSERT(processes_with(mark) < 16);
}

void test_cpus_limit_holds(void)
{
    BOX_RIG(rig);
    struct box *box;
    int64_t began_us, used_ms;

    rig->config.cpus = 100;
    if (!(box = limited_start(rig)))
        return;
    began_us = g_get_monotonic_time();
    box_rig_says(rig, box,
                 "yes >/dev/null & sleep 0.6; cut -d ' ' -f 14,15 /proc/$!/stat | "
                 "{ read user system; echo $(((user + system) * 10)); }; kill $!");
    used_ms = strtol(rig->output->str, NULL, 10);
    /* A busy node can only make it use less. */
    CU_ASSERT(used_ms <= (g_get_monotonic_time() - began_us) / 1000 / 10 + 60);
}

void test_disk_limit_holds_everywhere(void)
{
    static const char *const places[] = { "/", "/tmp", "/dev/shm", "/dev" };
    BOX_RIG(rig);
    struct box *box;

    rig->config.disk = MIB(16);
    if (!(box = limited_start(rig)))
        return;
    box_rig_says(rig, box, "dd if=/dev/zero of=/root/most bs=1M count=8");
    for (size_t i = 0; i < G_N_ELEMENTS(places); i++) {
        g_autofree char *script = g_strdup_printf(
            "cd %s; dd if=/dev/zero of=more bs=1M count=9; status=$?; rm -f more; exit $status",
            places[i]);

        ASSERT_TEXT(box_rig_run(rig, box, script) == 1 ? "refused" : places[i], "refused");
    }
    CU_ASSERT(box_rig_run(rig, box, "cd /tmp; for i in $(seq 20000); do : >$i; done") > 0);
    ASSERT_CONTAINS(rig->output->str, "No space left");
}
