#!/bin/busybox sh
# shellcheck shell=dash
# Readies a guest of rdma_rig.py. The kernel's command line sets NUMBER.
set -e

# This shell prefers its own ip, tc and setpriv to those on the path.
/opt/ip link set lo up
for cable in 0 1 2; do
    /opt/ip address add "192.0.2.$((4 * cable + NUMBER))/30" dev "eth$cable"
    /opt/ip link set "eth$cable" mtu 9000 up
done
rdma link add rxe0 type rxe netdev eth0
rdma link add rxe1 type rxe netdev eth1
