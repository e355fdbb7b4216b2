# shellcheck shell=bash
# A vital sign switches the calls, `trace` and `check` work without auditd, and a helper that is gone alerts.
# shellcheck source=crates/dev/system-test/capture/capture-helpers.sh
. /job/capture-helpers.sh

capture_with 'calls = ["trace"]' 'calls-after-a-sign = ["getpriority"]' 'quiet = "3s"' '[only]' 'users = ["worker"]'
install -m 4755 /usr/bin/env /usr/local/bin/backdoor
useradd --uid 2001 --create-home --password '*' visitor
ssh-keygen -q -N '' -t ed25519 -f key
install -D -o visitor key.pub /home/visitor/.ssh/authorized_keys
systemctl start ssh
last_switch_is() {
    has_captured op=capture- && [[ $(grep ^type=CONFIG_CHANGE sealed.tmp | tail -n 1) == *"op=capture-$1 "* ]]
}
as_worker() { setpriv --reuid=2000 --regid=2000 --clear-groups "$@"; }
as_worker nice >/dev/null
as_worker bash -c 'until [ -e /var/tmp/enough ]; do backdoor true; nice; done' >/dev/null &
eventually has_captured 'syscall=140 '
touch /var/tmp/enough
wait $!
eventually last_switch_is baseline
(exec setpriv --reuid=2000 nice >/dev/null) &
in_quiet=$!
wait $in_quiet

ssh -q -i key -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null visitor@127.0.0.1 'backdoor touch /root/planted'
modprobe dummy
fetch_capture
equal "$(grep --count "syscall=140 .* pid=$in_quiet " sealed.tmp || true)" 0
says 'name="dummy"' grep ^type=KERN_MODULE sealed.tmp
status_is '.vital_signs["module-load"].records > 0'
record=$(sql "SELECT number FROM audit_events WHERE recent AND exe = '/usr/bin/touch' AND auid = 2001")
says 'visitor logged in by sshd from 127.0.0.1' \
    custos-reconstruct trace step --node web-1 --source capture --record "$record"
says /usr/local/bin/backdoor custos-reconstruct check step

sysctl --quiet kernel.ftrace_enabled=0
eventually says ftrace_enabled capture_status error
sysctl --quiet kernel.ftrace_enabled=1
eventually capture_status_is error null

signs=$(custos-node status --json | jq '.vital_signs["audit-config"].records')
systemctl stop custos-capture
eventually status_is ".vital_signs[\"audit-config\"].records > $signs"
eventually says 'capture: it cannot be read' custos-admin alerts
systemctl start custos-capture
eventually capture_status_is error null
eventually capture_status_is drops 2
