#!/bin/busybox sh
# shellcheck shell=dash
# Readies the guest of test_cgroup_v2.py: cgroup v2 alone, and /tmp on a disk.
set -e

mkdir -p /dev/pts /dev/shm /run /usr/bin
mount -t devpts devpts /dev/pts
mount -t cgroup2 -o nsdelegate cgroup2 /sys/fs/cgroup
/sbin/mkfs.ext4 -q /dev/vda
mount -t ext4 /dev/vda /tmp
chmod 1777 /tmp
