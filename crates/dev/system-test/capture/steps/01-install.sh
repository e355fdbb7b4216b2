# shellcheck shell=bash
# The package starts nothing by itself. Its helper has two capabilities and no network.
# shellcheck source=crates/dev/system-test/capture/capture-helpers.sh
. /job/capture-helpers.sh

systemctl --quiet mask --now systemd-journald-audit.socket
systemctl restart systemd-journald
auditctl -e 1 >/dev/null
useradd --uid 2000 --user-group worker
install_packages old
fails test -e /sys/fs/bpf/custos
says 'has 27 of the 27 hooks' setpriv --reuid=2000 custos-capture check
says 'takes CAP_BPF and CAP_PERFMON' setpriv --reuid=2000 custos-capture attach
says CONFIG_DEBUG_INFO_BTF unshare --mount sh -c 'mount -t tmpfs none /sys/kernel/btf && custos-capture check'

custos-admin init --period 4s --timeout 3900ms 2>/dev/null
systemctl start custos-collector
custos-node init --fleet /var/lib/custos-admin/fleet.toml 2>/dev/null
custos-admin enrol /var/lib/custos/enrol.json 2>/dev/null
eventually status_is .enrolled

echo 'calls = []' >/etc/custos/capture.toml
systemctl --quiet enable --now custos-capture
printf '[sources.capture]\nkind = "capture"\n' >>/var/lib/custos/config.toml
custos-node reload
eventually status_is '.sources.capture > 0'
helper=$(systemctl show --property=MainPID --value custos-capture)
says $'CapEff:\t000000c000000000' cat "/proc/$helper/status"
fails test "/proc/$helper/ns/net" -ef /proc/1/ns/net
says 'another custos-capture is running' custos-capture detach
custos-node check >/dev/null
