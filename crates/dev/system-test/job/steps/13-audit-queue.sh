# shellcheck shell=bash
# auditd's queue overflows. It says so in the journal and in its state report, and that is one drop.

sed -i 's/^q_depth.*/q_depth = 200/' /etc/audit/auditd.conf
systemctl restart auditd
eventually test -e /run/auditd.state

# A new node takes the wiped one's place, since a drop would spoil the verdicts of the steps before.
rm -f /etc/credstore.encrypted/custos-sealing-key
mkdir /var/lib/custos/wiped
find /var/lib/custos -mindepth 1 -maxdepth 1 -not -name wiped -not -name lost+found -exec mv -t /var/lib/custos/wiped {} +
rm -r /var/lib/custos/wiped
custos-node init --fleet /root/fleet.toml 2>/dev/null
auditctl -m "before the overflow"
eventually compgen -G '/var/lib/custos/spool/*.spool'
systemctl start custos-node
eventually status_is '.sources.audit > 0'

plugin=$(plugin_pid)
kill -STOP "$plugin"
make_events 300
auditctl -m "the end of the overflow"
eventually grep --quiet --text "the end of the overflow" /var/log/audit/audit.log
eventually status_is '.inputs[0].drops == 1'
eventually sh -c 'journalctl --boot --unit=custos-node | grep "overflowed at .* as it says in the journal"'
kill -CONT "$plugin"

# The plugin is no longer root, and reads the report all the same.
kill -CONT "$(systemctl show --property=MainPID --value auditd)"
eventually test -s /var/lib/custos/spool/overflow
equal "$(stat --format='%U %a' /run/auditd.state)" "root 640"
auditctl -m "after the overflow"
setpriv --reuid=2000 --regid=2000 --clear-groups logger --tag auditd "queue to plugins is full - dropping event"

# A second drop would come within 7 s, and there is nothing else to wait for.
sleep 9
status_is '.inputs[0].drops == 1'
systemctl restart custos-node
sleep 9
status_is '.inputs[0].drops == 0'
