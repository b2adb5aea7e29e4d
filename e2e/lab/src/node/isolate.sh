#!/bin/sh
# The first process of the node's namespaces. Usage: isolate.sh NAME ADDRESS CGROUP COMMAND...
set -eu
name=$1 address=$2 cgroup=$3
shift 3
# Anywhere else, what follows would wreck the machine.
[ $$ = 1 ] || { echo "this must be the first process of new namespaces" >&2; exit 1; }

hostname "$name"
ip link set lo up
ip link add node0 type bridge
ip address add "$address/24" dev node0
ip link set node0 up
# It leads nowhere, but Service addresses need a route.
ip route add default dev node0
echo 1 >/proc/sys/net/ipv4/ip_forward

# The node's programs, and our static pod, have these paths built in.
for dir in /run /var/lib /var/log; do
  mount -t tmpfs tmpfs "$dir"
done
mkdir /run/etc /run/etc.work
mount -t overlay -o lowerdir=/etc,upperdir=/run/etc,workdir=/run/etc.work overlay /etc

# The kubelet insists on these settings, which are the whole machine's. It is shown files that hold what it wants.
for setting in vm/overcommit_memory=1 vm/panic_on_oom=0 kernel/panic=10 kernel/panic_on_oops=1 \
  kernel/keys/root_maxkeys=1000000 kernel/keys/root_maxbytes=25000000; do
  key=${setting%=*}
  echo "${setting#*=}" >"/run/${key##*/}"
  mount --bind "/run/${key##*/}" "/proc/sys/$key"
done
mount --make-rshared /

for hierarchy in /sys/fs/cgroup/*/; do
  mkdir -p "$hierarchy$cgroup"
done
for file in cpus mems; do
  cat "/sys/fs/cgroup/cpuset/cpuset.$file" >"/sys/fs/cgroup/cpuset/$cgroup/cpuset.$file"
done

# The shell stays, to reap orphans. When it ends, the kernel ends every other process here.
"$@"
exit
