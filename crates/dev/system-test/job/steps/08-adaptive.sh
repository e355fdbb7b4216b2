# shellcheck shell=bash
# A vital sign switches the rules up, and quiet switches them back. The reboot that follows undoes `-e 2`.

has_full_rules() {
    auditctl -l | grep custos-adaptive >/dev/null
}

# A real gain of root: a user starts a program that is setuid.
escalate() {
    setpriv --reuid=2000 --regid=2000 --clear-groups /usr/local/bin/setuid-true
}

switches() {
    fetch_recent custos events.log
    jq --raw-output 'select(.event == "audit-rules") | "\(.cause):\(.rules)\(if .error then "!" else "" end)"' events.log | xargs
}

has_switches() {
    [ "$(switches)" = "$1" ]
}

install -m 4755 /bin/true /usr/local/bin/setuid-true
auditctl -a always,exit -F arch=b64 -S execve -F uid=2000 -k operators-own
auditctl -l >rules-before
says kexec_file_load cat rules-before
# The shipped set audits every read, which this emulated machine cannot afford for long. The benchmark loads it.
{ grep execve /usr/share/custos/audit/full.rules && echo '-w /srv/secret -p r -k secret'; } >/etc/audit/full.rules
# Its long rule is loaded for a user who runs nothing.
sed -n '/^-a.*openat2/s/$/ -F uid=2999/p' /usr/share/custos/audit/full.rules >>/etc/audit/full.rules
touch /srv/secret
echo 'FLAGS="--quiet 8s --full /etc/audit/full.rules"' >/etc/default/custos-adaptive
printf '[adaptive]\nenabled = true\nsigns = ["root-gain"]\n' >>/var/lib/custos/config.toml
systemctl reload custos-node
systemctl start custos-adaptive
eventually status_is '.adaptive.rules == "baseline"'
equal "$(auditctl -l)" "$(cat rules-before)"
equal "$(awk '/CapEff/ { print $2 }' "/proc/$(node_pid)/status")" 0000000000000000

status_is .realtime

escalate
eventually has_switches "start:baseline root-gain:full quiet:baseline"
equal "$(auditctl -l)" "$(cat rules-before)"

# From here on no quiet comes, so that a slow machine cannot miss the full rules.
sed -i 's/8s/1h/' /etc/default/custos-adaptive
systemctl restart custos-adaptive
escalate
eventually status_is '.adaptive.rules == "full"'
says clone3,openat2 auditctl -l
/bin/echo under-the-full-rules >/dev/null
eventually has_sealed audit 'a1="under-the-full-rules"'
systemctl kill --signal=KILL custos-adaptive
so_far="start:baseline root-gain:full quiet:baseline start:baseline root-gain:full crash:baseline start:baseline"
eventually has_switches "$so_far"
fails has_full_rules
equal "$(auditctl -l)" "$(cat rules-before)"

systemctl stop custos-adaptive
auditctl -a never,task
systemctl start custos-adaptive
eventually has_switches "$so_far start:baseline!"
says 'keeps the full rules from recording' custos-node status
systemctl stop custos-adaptive
auditctl -d never,task

auditctl -e 2 >/dev/null
systemctl start custos-adaptive
eventually has_switches "$so_far start:baseline! start:baseline!"
says 'immutable until the next boot' custos-node status
sed -i '/^\[adaptive\]/,$d' /var/lib/custos/config.toml
equal "$(lasting_alerts)" ""
