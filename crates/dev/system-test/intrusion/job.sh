#!/bin/bash
# Four guests share a network. Three are servers, and `ops` stands for everybody else: it runs the collector, the
# routine work and the intruder. The file `host` says which one this is.
set -euo pipefail
host=$(cat /job/host)
declare -A addresses=([ops]=10.0.0.5 [web-1]=10.0.0.11 [app-1]=10.0.0.12 [db-1]=10.0.0.13)

hostname "$host"
for name in "${!addresses[@]}"; do
    echo "${addresses[$name]} $name"
done >/etc/hosts
echo '127.0.0.1 localhost' >>/etc/hosts
device=$(basename /sys/class/net/e*)
ip link set "$device" up
ip address add "${addresses[$host]}/24" dev "$device"
ip route add default dev "$device"
printf 'StrictHostKeyChecking no\nUserKnownHostsFile /dev/null\nLogLevel ERROR\nKexAlgorithms curve25519-sha256\n' \
    >/etc/ssh/ssh_config.d/test.conf

cd /out
if [ "$host" = ops ]; then
    ip address add 203.0.113.7/32 dev "$device"
    BASH_ENV=/job/helpers.sh bash /job/ops.sh
else
    BASH_ENV=/job/helpers.sh bash /job/server.sh "$host"
fi
