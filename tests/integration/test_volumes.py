"""The boot script that mounts `volumes`, as AWS is given it, run on a loop device.

It runs in a mount namespace with a /dev, an /etc/fstab and a boot disk of its own.
"""
import hashlib
import os
import subprocess
import unittest

from tests.clouds import aws
from tests.clouds.rig import CloudTest

DEVICE = "/dev/disk/by-id/nvme-Amazon_Elastic_Block_Store_" + aws.VOLUME.replace("-", "")
# The volume appears only after the boot has begun, as it does on AWS.
NODE = f"""
    set -e
    mount -o loop root.img /mnt
    : >fstab && mount --bind fstab /etc/fstab
    number=$(stat -c '0x%t 0x%T' "$1")
    mount -t tmpfs none /dev && mount -t tmpfs none /run
    mknod /dev/null c 1 3 && mkdir -p /dev/disk/by-id
    (sleep 0.2 && mknod "$1" b $number && ln -s "$1" {DEVICE}) &
    TMPDIR=$PWD sh boot
"""


@unittest.skipUnless(os.geteuid() == 0 and os.path.exists("/dev/loop-control"), "needs root and loop devices")
class Volumes(CloudTest):
    def setUp(self):
        super().setUp()
        stub = self.open_account(aws.Aws)
        self.write({"provider": "aws", "gpus": "H100:8", "volumes": {aws.VOLUME: "/mnt/data"},
                    "user_data": "cat /mnt/data/weights >seen || true"})
        self.user.run("apply")
        self.user.write(stub.machines[0].script, "boot")
        self.shell("truncate -s 8M root.img volume.img && mkfs.ext4 -q root.img")

    def shell(self, script, *words, before=()):
        done = subprocess.run([*before, "sh", "-c", script, "sh", *words], cwd=self.user.directory,
                              text=True, capture_output=True, timeout=60)
        self.assertEqual(done.returncode, 0, done.stderr)
        return done.stdout.strip()

    def boot(self, then):
        device = self.shell("losetup --find --show volume.img")
        try:
            return self.shell(NODE + then, device, before=["unshare", "--mount", "--propagation", "private"])
        finally:
            self.shell('losetup --detach "$1"', device)

    def digest(self):
        return hashlib.sha256((self.user.directory / "volume.img").read_bytes()).hexdigest()

    def test_a_file_system_is_mounted_before_user_data_and_at_the_next_boot(self):
        self.shell("mkdir files && echo kept >files/weights && mkfs.ext4 -q -d files volume.img")
        seen = self.boot("cat seen; umount /mnt/data; mount -a; cat /mnt/data/weights")
        self.assertEqual(seen, "kept\nkept")

    def test_anything_else_is_untouched_and_its_path_takes_no_files(self):
        for content in bytes(1 << 23), os.urandom(1 << 23):
            with self.subTest(blank=not any(content)):
                (self.user.directory / "volume.img").write_bytes(content)
                before = self.digest()
                self.assertEqual(self.boot("touch /mnt/data/checkpoint || echo refused"), "refused")
                self.assertEqual(self.digest(), before)
