#!/bin/busybox sh
# shellcheck shell=dash
# The first process of a guest of guest.py.
set -e

/bin/busybox --install -s /bin
export PATH=/opt:/bin
# Nothing can pivot away from the initramfs itself, as a sandbox does, so it is mounted anew.
if mkdir /.root 2>/dev/null; then
    mount --bind / /.root
    cd /.root
    mount --move . /
    exec chroot . /init
fi
mkdir -p /proc /sys /dev /tmp
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs dev /dev
for module in /modules/*; do
    insmod "$module"
done

/ready

# Held open, so that the ports keep their settings and lose no input between programs.
exec 3<>/dev/ttyS1 4<>/dev/ttyS2
stty raw -echo clocal <&3
stty raw -echo clocal <&4
echo READY >&3
sh /dev/ttyS1 >&3 2>&3
