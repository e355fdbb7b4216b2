# shellcheck shell=bash
# 100,000 records at once. The next step checks that each of them is there. Both daemons feed the watchdog.

for unit in custos-node custos-collector; do
    systemctl show --property=WatchdogTimestampMonotonic --value $unit >$unit.ping
done
# Enriching the records takes most of auditd's time, and the steps before have had such records.
sed -i 's/^log_format.*/log_format = RAW/' /etc/audit/auditd.conf
auditctl --signal HUP
is_raw() {
    auditctl -m "is it raw" && tail -n 1 /var/log/audit/audit.log | grep --text "is it raw" | fails grep --text ' AUID='
}
eventually is_raw
before=$(custos-node status --json | jq .sources.audit)
began=$SECONDS
make_events 50000
eventually status_is ".sources.audit >= $before + 150000"
echo "100,000 records and their 50,000 EOE were committed after $((SECONDS - began)) s"
echo "the plugin peaked at $(awk '/VmHWM/ { print $2, $3 }' "/proc/$(plugin_pid)/status")"
equal "$(lasting_alerts)" ""

for unit in custos-node custos-collector; do
    eventually sh -c "[ \$(systemctl show --property=WatchdogTimestampMonotonic --value $unit) -gt $(cat $unit.ping) ]"
done
