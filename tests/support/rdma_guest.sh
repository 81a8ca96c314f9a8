#!/bin/busybox sh
# shellcheck shell=dash
# The first process of a guest of rdma_rig.py. The kernel's command line sets NUMBER.
set -e

/bin/busybox --install -s /bin
export PATH=/opt:/bin
mkdir -p /proc /sys /dev /tmp
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mount -t devtmpfs dev /dev
for module in /modules/*; do
    insmod "$module"
done

# This shell prefers its own ip, tc and setpriv to those on the path.
/opt/ip link set lo up
for cable in 0 1 2; do
    /opt/ip address add "192.0.2.$((4 * cable + NUMBER))/30" dev "eth$cable"
    /opt/ip link set "eth$cable" mtu 9000 up
done
rdma link add rxe0 type rxe netdev eth0
rdma link add rxe1 type rxe netdev eth1

# Held open, so that the ports keep their settings and lose no input between programs.
exec 3<>/dev/ttyS1 4<>/dev/ttyS2
stty raw -echo clocal <&3
stty raw -echo clocal <&4
echo READY >&3
sh /dev/ttyS1 >&3 2>&3
