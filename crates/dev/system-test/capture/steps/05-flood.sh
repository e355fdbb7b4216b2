# shellcheck shell=bash
# Under a flood, what is captured and what is counted add up, and another process's exec and new user get through.
# shellcheck source=crates/dev/system-test/capture/capture-helpers.sh
. /job/capture-helpers.sh

CLOSES=60000 SWITCHES=20000
systemctl stop custos-capture
eventually fails test -e /sys/fs/bpf/custos
capture_with 'calls = ["close"]' 'buffer = "4MiB"' '[only]' 'users = ["worker"]'
eventually capture_status_is error null
counted_before=$(capture_status dropped_records)

node=$(node_pid)
kill -STOP "$node"
/job/workload flood $CLOSES $SWITCHES &
flooder=$!
wait $flooder
(exec /job/workload count 0) &
bystander=$!
wait $bystander
kill -CONT "$node"

fetch_capture
eventually fails capture_status_is dropped_records "$counted_before"
eventually says records-dropped custos-admin alerts
captured=$(grep --count "^type=SYSCALL.* syscall=\(3\|117\) .* pid=$flooder " sealed.tmp)
counted=$(($(capture_status dropped_records) - counted_before))
echo "Of $((CLOSES + SWITCHES + 1)) events, $captured were captured and $counted counted"
equal $((captured + counted)) $((CLOSES + SWITCHES + 1))
((counted > SWITCHES))
equal "$(sed -n "s/^type=SYSCALL.* syscall=\([0-9]*\) .* pid=$bystander .*/\1/p" sealed.tmp | xargs)" "59 119 117"
custos-reconstruct fetch --node web-1 --source custos --output events 2>verdict || [ $? = 1 ]
equal "$(jq --slurp 'map(select(.cause == "capture-full").records) | add' events)" $((counted_before + counted))
