#!/bin/bash
# What the audit rules cost a file-heavy worker, with the node sealing every record.
# shellcheck source=crates/dev/system-test/job/helpers.sh
. /job/helpers.sh
mkdir -p /var/tmp/work && cd /var/tmp/work
FILES=2000

systemctl --quiet mask --now systemd-journald-audit.socket
systemctl restart systemd-journald
sed -i 's/^q_depth.*/q_depth = 60000/' /etc/audit/auditd.conf
dpkg --install /job/old/custos-{node,admin}_*.deb >/dev/null
auditctl -e 1 >/dev/null
custos-admin init 2>/dev/null
custos-node init --fleet /var/lib/custos-admin/fleet.toml 2>/dev/null
printf '[adaptive]\nenabled = true\nsigns = ["pattern"]\n[vital-signs]\npatterns = ["a vital sign"]\n' >>/var/lib/custos/config.toml
systemctl restart custos-node

sealed() {
    custos-node status --json | jq .delays.enclave.count
}

# Waits until the node has had next to nothing new for a second.
settle() {
    local before=-1 after
    while after=$(sealed) && ((after > before + 2000)); do
        before=$after
        sleep 1
    done
}

measure() {
    local before times
    settle
    before=$(sealed)
    times=$(for _ in 1 2 3 4 5; do /job/worker $FILES; done | sort -n | xargs)
    settle
    read -r least _ median _ most <<<"$times"
    none=${none:-$median}
    printf '%-24s %7s s (%s to %s) %6.2f times %8d records a run\n' "$1" "$median" "$least" "$most" \
        "$(jq --null-input "$median / $none")" $((($(sealed) - before) / 5))
}

/job/worker $FILES >/dev/null
auditctl -D >/dev/null
measure "no rules"
auditctl -R /usr/share/custos/audit/baseline.rules >/dev/null
measure "baseline"

echo 'FLAGS="--quiet 1h"' >/etc/default/custos-adaptive
systemctl start custos-adaptive
eventually status_is '.adaptive.rules == "baseline"'
measure "adaptive, quiet"
auditctl -m "a vital sign"
eventually status_is '.adaptive.rules == "full"'
measure "adaptive, after a sign"
systemctl stop custos-adaptive
measure "adaptive, back again"
auditctl -R /usr/share/custos/audit/full.rules >/dev/null
measure "full"
auditctl -D >/dev/null
auditctl -s | grep lost
