#!/bin/sh
# In new user, network and mount namespaces: runs a command, with no capability, beside a network
# that has one web server, www.example.com:8080, and no route out. $1 is a scratch directory.
set -eu
PATH=$PATH:/usr/sbin:/sbin
scratch=$1
shift

echo far >"$scratch/index.html"
echo 93.184.216.10 www.example.com other.example.com >"$scratch/hosts"
busybox mount --bind "$scratch/hosts" /etc/hosts
mkfifo "$scratch/turn"
# shellcheck disable=SC2016
setpriv --pdeathsig KILL unshare --net sh -ec '
    ip link add far type veth peer name near netns "$PPID"
    ip address add 93.184.216.10/24 dev far
    ip link set far up
    exec busybox httpd -f -p 8080 -h "$0" 3>"$0/turn"' "$scratch" &
: <"$scratch/turn"
ip address add 93.184.216.1/24 dev near
ip link set near up
ip link set lo up
exec setpriv --inh-caps=-all --ambient-caps=-all "$@"
