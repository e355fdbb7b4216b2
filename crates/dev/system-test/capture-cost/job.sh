#!/bin/bash
# What recording the paper's calls costs, in instructions of the whole guest, until all records are sealed.
# shellcheck source=crates/dev/system-test/job/helpers.sh
. /job/helpers.sh
mkdir -p /var/tmp/work && cd /var/tmp/work
FILES=4000 PAGES=1500 COMMANDS=5000

systemctl --quiet mask --now systemd-journald-audit.socket
systemctl restart systemd-journald
sed -i 's/^q_depth.*/q_depth = 99999/; s/^max_log_file .*/max_log_file = 500/' /etc/audit/auditd.conf
dpkg --install /job/old/custos-{node,admin,capture}_*.deb >/dev/null
custos-admin init 2>/dev/null
custos-node init --fleet /var/lib/custos-admin/fleet.toml 2>/dev/null
systemctl start nginx
redis-server --save '' --daemonize yes >/dev/null

worker() { /job/worker $FILES; }
nginx() { ab -q -n $PAGES http://127.0.0.1/; }
redis() { redis-benchmark -q -c 1 -n $COMMANDS -t get; }

# The guest's clock ticks a nanosecond for each instruction, so this is in millions of them, to the nearest ten.
busy() {
    local uptime idle waiting
    read -r _ _ _ _ idle waiting _ </proc/stat
    read -r uptime _ </proc/uptime
    echo $(((10#${uptime/./} - idle - waiting) * 10))
}

node_count() {
    if systemctl --quiet is-active custos-node; then custos-node status --json | jq "$1"; else echo 0; fi
}
sealed() { node_count .records; }
dropped() { node_count '[.inputs[].drops] | add'; }

declare -A cost
measure() {
    local work before records drops
    for work in worker nginx redis; do
        # Idle time is skipped, so waiting costs nothing.
        sleep 5
        records=$(sealed) drops=$(dropped)
        before=$(busy)
        $work >/dev/null
        sleep 10
        cost[$1 $work]=$(($(busy) - before))
        printf '%-20s %-7s %7d million instructions %7.2f times %8d records sealed\n' "$1" $work "${cost[$1 $work]}" \
            "$(jq --null-input "${cost[$1 $work]} / ${cost[nothing $work]}")" $(($(sealed) - records))
        # Dropping is cheaper than sealing, so it would spoil the comparison.
        equal "$(dropped)" "$drops" || is_short=1
    done
}

without_auditing() {
    auditctl -D >/dev/null
    auditctl -e 0 >/dev/null
}

with_auditing() {
    auditctl -e 1 -b 65536 >/dev/null
    auditctl -R /usr/share/custos/audit/paper.rules >/dev/null
}

use_plugin() {
    sed -i "s/^active.*/active = $1/" /etc/audit/plugins.d/custos.conf
    systemctl restart auditd
}

systemctl --quiet stop custos-node.path custos-node.service
use_plugin no
without_auditing
{ worker && nginx && redis; } >/dev/null
measure nothing

cp /var/lib/custos/config.toml without-capture.toml
printf '[sources.capture]\nkind = "capture"\n' >>/var/lib/custos/config.toml
systemctl start custos-capture custos-node
measure "capture and sealing"
custos-node status --json | jq --raw-output '.delays.enclave |
    "From the event to the enclave: half within \(.p50_us) µs; \(.buckets[] | select(.[0] == 1000)[1]) of \(.count) within 1 ms"'
systemctl stop custos-capture custos-node
custos-capture detach
cat without-capture.toml >/var/lib/custos/config.toml

with_auditing
measure auditd
without_auditing

use_plugin yes
systemctl start custos-node
with_auditing
# The node counts what auditd logged without the plugin as dropped, once it sees the next record.
auditctl -m begin
measure "auditd and sealing"
without_auditing
says 'lost 0' auditctl -s

for work in worker nginx redis; do
    ours=$((${cost[capture and sealing $work]} - ${cost[nothing $work]}))
    theirs=$((${cost[auditd and sealing $work]} - ${cost[nothing $work]}))
    printf '%-7s capture and sealing add %.3f of what auditd and sealing add\n' $work "$(jq --null-input "$ours / $theirs")"
    ((ours * 5 <= theirs)) || is_short=1
done
[ -z "${is_short:-}" ]
