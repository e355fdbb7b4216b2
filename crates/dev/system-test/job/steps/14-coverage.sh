# shellcheck shell=bash
# An ephemeral host takes this machine over. Each way to blind it alerts within a minute, and it leaves without a trace.

systemctl --quiet stop custos-node.socket custos-node.service
custos-admin revoke web-1 --key /root/offline.key --reason wiped
custos-admin delegate --names 'cloud-*' --until 1d --key /root/offline.key
custos-admin token --names 'cloud-*' --ephemeral >cloud.token
sed -i 's/^q_depth.*/q_depth = 60000/' /etc/audit/auditd.conf
systemctl restart auditd
rm -f /etc/credstore.encrypted/custos-sealing-key
find /var/lib/custos -mindepth 1 -maxdepth 1 -not -name spool -not -name lost+found -exec rm -r {} +
printf '[sources.added]\nkind = "file"\npaths = ["/etc/hostname"]\n' >/etc/custos/conf.d/added.toml
custos-node init --fleet /root/fleet.toml --token cloud.token --name cloud-1
systemctl start custos-node
eventually status_is '.sources.added == 1'
augenrules --load >/dev/null
eventually custos-node doctor
custos-node doctor

# Of all alerts so far, as "state: detail".
coverage_alerts() {
    { custos-admin alerts --all --json || [ $? = 1 ]; } |
        jq --raw-output 'select(.kind == "source-failing" and .node == "cloud-1") | .state + ": " + .detail'
}

is_alerted() {
    coverage_alerts | grep "^open: audit: $1"
}

is_resolved() {
    coverage_alerts | fails grep '^open'
}

# Takes the command that blinds it, the alert's first words, the doctor's, and the cure.
blind() {
    local began=$SECONDS
    $1 >/dev/null
    eventually is_alerted "$2"
    echo "\`$1\` alerted after $((SECONDS - began)) s"
    ((SECONDS - began <= 60))
    says "$3" custos-node doctor
    $4 >/dev/null
    eventually is_resolved
}

# The collector has to know that there were rules.
eventually sh -c "custos-admin report --node cloud-1 | grep -E '^cloud-1 +audit .* ok'"
for _ in 1 2 3; do
    augenrules --load >/dev/null
done
# An alert would come within 30 s, and there is nothing else to wait for.
sleep 35
equal "$(coverage_alerts)" ""

blind "auditctl -e 0" "the kernel's auditing is off" "auditctl -e 1" "auditctl -e 1"
blind "auditctl -D" "there are no audit rules" "there are no audit rules" "augenrules --load"
blind "systemctl stop auditd" "auditd or its plugin" "start auditd" "systemctl start auditd"
equal "$(coverage_alerts | cut -d: -f1 | xargs)" "resolved resolved resolved"
helper=$(pgrep --full '^/usr/bin/custos-node audit-watch')
equal "$(ps -o user= -p "$helper") $(awk '/^CapPrm/ { print $2 }' "/proc/$helper/status")" "custos 0000000040000000"

custos-node leave
eventually fails systemctl --quiet is-active custos-node
systemctl start custos-node
equal "$(systemctl show --property=ConditionResult --value custos-node)" no
eventually sh -c '! custos-admin report | grep cloud-1'
equal "$({ custos-admin alerts --json || true; } | jq 'select(.kind == "unresponsive" and .node == "cloud-1")')" ""
rm /etc/custos/conf.d/added.toml
