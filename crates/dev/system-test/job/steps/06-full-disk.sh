# shellcheck shell=bash
# With the disk full the node and the plugin wait without spinning, and go on when there is room.

# A thread that spins is always ready to run, however slow or busy the machine is.
is_at_rest() {
    for _ in 1 2 3 4 5; do
        ! grep -qs '^State:.R' "/proc/$(node_pid)"/task/*/status "/proc/$(plugin_pid)"/task/*/status || return 1
    done
}

pid=$(node_pid)
fallocate --length "$(($(df --output=avail --block-size=1 /var/lib/custos | tail -n 1) - 1000000))" /var/lib/custos/filler
cat /dev/zero >/var/lib/custos/filler-rest 2>/dev/null || true
make_events 2000
seq 1000001 1100000 >>/var/log/app.log
eventually status_is '.commit_error | test("No space")'
eventually sh -c 'journalctl --identifier=custos-audit-plugin | grep "No space"'

answered=$(custos-node status --json | jq .audits_answered)
eventually is_at_rest
eventually status_is ".audits_answered > $answered"

rm /var/lib/custos/filler*
eventually status_is '.commit_error == null and .sources.app == 103400'
catch_up
equal "$(node_pid)" "$pid"
equal "$(lasting_alerts)" ""
