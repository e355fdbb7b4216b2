# shellcheck shell=bash
# With the disk full the node and the plugin wait without spinning, and go on when there is room.

cpu_ticks() {
    awk '{ ticks += $14 + $15 } END { print ticks }' "/proc/$(node_pid)/stat" "/proc/$(plugin_pid)/stat"
}

pid=$(node_pid)
fallocate --length "$(($(df --output=avail --block-size=1 /var/lib/custos | tail -n 1) - 1000000))" /var/lib/custos/filler
cat /dev/zero >/var/lib/custos/filler-rest 2>/dev/null || true
make_events 2000
seq 1000001 1100000 >>/var/log/app.log
eventually status_is '.commit_error | test("No space")'
eventually sh -c 'journalctl --identifier=custos-audit-plugin | grep "No space"'

answered=$(custos-node status --json | jq .audits_answered)
before=$(cpu_ticks) began=$SECONDS
# This is a measurement over a span of time, so it is the one place that sleeps.
sleep 10
percent=$((($(cpu_ticks) - before) / (SECONDS - began)))
echo "on a full disk, node and plugin together took $percent% of an emulated core"
# A thread that spins takes 100%.
((percent < 40))
eventually status_is ".audits_answered > $answered"

rm /var/lib/custos/filler*
eventually status_is '.commit_error == null and .sources.app == 103400'
catch_up
equal "$(node_pid)" "$pid"
equal "$(lasting_alerts)" ""
