# shellcheck shell=bash
# Records keep coming through a reload of auditd, a restart of the node, an upgrade, and 30 s without the node.

cat >/etc/logrotate-app.conf <<'CONF'
/var/log/app.log {
    rotate 9
    create
    compress
    delaycompress
}
CONF
line=0
write_everywhere() {
    seq $((line + 1)) $((line + $1)) | tee -a /var/log/app.log | systemd-cat --identifier=probe
    line=$((line + $1))
}
(
    while [ ! -e stop-trickle ]; do
        make_events 20
        sleep 0.1
    done
) &

plugin=$(plugin_pid)
write_everywhere 100
auditctl --signal HUP
eventually grep --quiet 'DAEMON_CONFIG' /var/log/audit/audit.log
systemctl restart custos-node
equal "$(plugin_pid)" "$plugin"

write_everywhere 100
pid=$(node_pid)
install_packages new
[ "$(node_pid)" != "$pid" ]
eventually test ! -e "/proc/$plugin"
plugin_pid >/dev/null

write_everywhere 100
systemctl --quiet stop custos-node.socket custos-node.service
stopped=$SECONDS
make_events 5000
for _ in 1 2 3; do
    write_everywhere 1000
    logrotate --force --state rotate.state /etc/logrotate-app.conf
done
write_everywhere 100
touch stop-trickle
wait
eventually sh -c "[ \$(cut -d. -f1 /proc/uptime) -ge $(($(cut -d. -f1 /proc/uptime) - SECONDS + stopped + 31)) ]"
systemctl start custos-node.socket custos-node.service

# auditd drops what it has queued when it stops, so it is restarted in a quiet moment.
catch_up
plugin=$(plugin_pid)
systemctl restart auditd
eventually sh -c "pgrep --full '^/usr/bin/custos-node audit-plugin' | grep -vx $plugin"
eventually status_is ".sources.app == $line"
catch_up
fetch app app.log
seq "$line" | cmp - app.log
equal "$(lasting_alerts)" ""
