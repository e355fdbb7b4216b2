#!/bin/bash
# Four guests share a network. Three are servers, and `ops` stands for everybody else: it runs the collector, the
# routine work and the intruder. The file `host` says which one this is.
# shellcheck source=crates/dev/system-test/job/helpers.sh
. /job/helpers.sh
host=$(cat /job/host)

join_network "$host" '10.0.0.5 ops' '10.0.0.11 web-1' '10.0.0.12 app-1' '10.0.0.13 db-1'
device=$(basename /sys/class/net/e*)
ip route add default dev "$device"

cd /out
if [ "$host" = ops ]; then
    ip address add 203.0.113.7/32 dev "$device"
    BASH_ENV=/job/helpers.sh bash /job/ops.sh
else
    BASH_ENV=/job/helpers.sh bash /job/server.sh "$host"
fi
