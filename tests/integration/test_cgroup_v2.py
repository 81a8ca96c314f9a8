"""The runtimes on Debian's own kernel, whose only cgroups are v2, in a QEMU guest."""
import pathlib
import re
import shutil
import tempfile
import unittest

from tests.support.guest import Guest, Image, need_qemu
from tests.support.program import BUILD

PROGRAMS = ["gpuprov-agent", "tests/unit/test_native", "tests/integration/cgroup_driver",
            "tests/integration/oci_suite"]
MODULES = ["virtio_pci", "virtio_blk", "crc32c_generic", "ext4", "loop", "overlay"]
TOP = "/sys/fs/cgroup"
AS_USER = "/opt/setpriv --reuid 1000 --regid 1000 --clear-groups"
SURVEY = f"""
    find {TOP} -type d | sort
    find /tmp -mindepth 1 ! -name lost+found
    cat /proc/mounts {TOP}/slice/unit/cgroup.subtree_control
    cat /sys/block/loop*/loop/backing_file 2>/dev/null || :
    for each in /proc/[0-9]*; do readlink $each/exe || :; done 2>/dev/null | grep -v busybox || :
"""


class CgroupV2(unittest.TestCase):
    """Each command runs in /slice/unit."""

    @classmethod
    def setUpClass(cls):
        need_qemu()
        directory = pathlib.Path(tempfile.mkdtemp(prefix="gpuprov-cgroup-"))
        cls.addClassCleanup(shutil.rmtree, directory)
        image = Image(directory / "root")
        image.add_system("cgroup_guest.sh", MODULES)
        for name in PROGRAMS:
            image.add_linked(BUILD / name, f"build/{name}")
        image.add_linked("/bin/dash", "bin/sh")
        for path in "/sbin/mkfs.ext4", "/usr/bin/cp", "/usr/bin/crun", "/usr/bin/runc":
            image.add_linked(path, path)
        image.pack(directory / "initramfs")
        with open(directory / "disk", "wb") as disk:
            disk.truncate(256 << 20)
        cls.guest = Guest(1, directory, ["-drive", "file=disk,format=raw,if=virtio,cache=unsafe"],
                          memory_mib=1024)
        cls.addClassCleanup(cls.guest.close)
        cls.guest.shell.accept()
        cls.guest.program.accept()
        cls.guest.shell.until("READY")

    def setUp(self):
        self.guest.run(f"echo +cpu +memory +pids >{TOP}/cgroup.subtree_control; mkdir -p {TOP}/slice/unit")
        self.before = self.guest.run(SURVEY)

    def tearDown(self):
        after = self.guest.run(SURVEY)
        self.guest.run(f"find {TOP} -mindepth 1 -depth -type d | xargs rmdir; rm -rf /run/systemd")
        self.assertEqual(after, self.before)

    def delegate(self, cgroup, controllers="+cpu +memory +pids"):
        self.guest.run(f"echo {controllers} >{TOP}/slice/cgroup.subtree_control; "
                       f"chown -R 1000:1000 {TOP}/{cgroup}")

    def in_unit(self, command):
        return self.guest.run(f"echo 0 >{TOP}/slice/unit/cgroup.procs; {command}")

    def places(self, prefix="", memory=64 << 20):
        """A box's cgroup and then the agent's, or else the refusal."""
        output = self.in_unit(f"{prefix} /build/tests/integration/cgroup_driver /tmp {memory}")
        return re.sub(r"gpuprov-[0-9a-f]{16}", "SITE", output).replace("0::", "").splitlines()

    def passes(self, command, count):
        output = self.in_unit(command)
        self.assertNotIn("skipped", output)
        self.assertRegex(output, rf"tests +\d+ +{count} +{count} +0 ")

    def test_limits_hold_as_root(self):
        self.passes("/build/tests/unit/test_native _limit_", 4)

    def test_limits_hold_for_a_user_in_a_delegated_subtree(self):
        self.delegate("slice/unit")
        self.passes(f"{AS_USER} /build/tests/unit/test_native _limit_", 4)

    def limit_holds_under(self, tool, limit):
        for prefix in "", AS_USER:
            with self.subTest(prefix=prefix):
                self.passes(f"OCI_RUNTIME={tool} {prefix} /build/tests/integration/oci_suite {limit}", 1)

    def test_a_limit_holds_under_runc(self):
        self.delegate("slice/unit")
        self.limit_holds_under("runc", "pids_limit")

    def test_a_limit_holds_under_crun_and_systemd(self):
        self.guest.run("mkdir -p /run/systemd/system")
        self.delegate("slice")
        self.limit_holds_under("crun", "memory_limit")

    def test_a_killed_agent_leaves_nothing(self):
        self.passes("/build/tests/unit/test_native outlives_its_opener", 1)

    def test_the_agent_moves_to_a_leaf_only_for_a_limit(self):
        self.assertEqual(self.places(memory=0), ["/slice/unit"] * 2)
        self.assertEqual(self.places(), ["/slice/unit/SITE/box", "/slice/unit/gpuprov-leaf"])

    def test_under_systemd_boxes_are_outside_the_unit(self):
        self.guest.run("mkdir -p /run/systemd/system")
        self.delegate("slice", "+pids")
        for memory in 0, 64 << 20:
            self.assertEqual(self.places("", memory), ["/SITE/box", "/slice/unit"])
            self.assertEqual(self.places(AS_USER, memory), ["/slice/SITE/box", "/slice/unit"])

    def test_without_delegation_the_error_names_the_fix(self):
        (refusal,) = self.places(AS_USER)
        self.assertRegex(refusal, "^unavailable: `memory` cannot be enforced: .*Delegate=yes")
        self.assertEqual(self.places(AS_USER, memory=0), ["/slice/unit"] * 2)

    def test_a_controller_that_was_not_delegated_is_named(self):
        self.delegate("slice/unit", "+pids")
        (refusal,) = self.places(AS_USER)
        self.assertRegex(refusal, "^unavailable: .*memory controller is not delegated.*systemctl edit")
