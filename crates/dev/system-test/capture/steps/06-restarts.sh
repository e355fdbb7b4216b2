# shellcheck shell=bash
# Whichever end is killed or restarted, each event is sealed once.
# shellcheck source=crates/dev/system-test/capture/capture-helpers.sh
. /job/capture-helpers.sh

EVENTS=4000
drops=$(capture_status drops)
/job/workload count $EVENTS &
counter=$!
# Each waits until the other end is back at work.
after() {
    "$@"
    local records
    eventually capture_status_is error null
    records=$(custos-node status --json | jq .sources.capture)
    eventually status_is ".sources.capture > $records"
}
after systemctl kill --signal=KILL custos-capture
after systemctl restart custos-capture
equal "$(capture_status drops)" "$drops"
after systemctl kill --signal=KILL custos-node
wait $counter
fetch_capture
diff <(seq $((0x1000000)) $((0x1000000 + EVENTS - 1)) | xargs printf '%x\n') \
    <(sed -n "s/^type=SYSCALL.* syscall=3 .* a0=\([0-9a-f]*\) .* pid=$counter .*/\1/p" sealed.tmp)
says 'type=DAEMON_ABORT' grep op=capture-ended sealed.tmp
equal "$(capture_status drops)" 0
