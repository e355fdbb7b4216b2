# shellcheck shell=bash
# Reinstalling restarts the node, and removing keeps its data. Installing once more meets a fault of auditd, which alerts.
# shellcheck source=crates/dev/system-test/rpms/selinux-helpers.sh
. /job/selinux-helpers.sh

before=$(node_pid)
rpm --reinstall --nodeps --force-debian /job/x86_64/custos-node-*.rpm
fails equal "$(node_pid)" "$before" >/dev/null
systemctl --quiet is-enabled custos-node
runs_as custos-node custos_node_t
catch_up

rpm --erase --nodeps --force-debian custos-node
eventually fails plugin_pid
fails systemctl --quiet is-active custos-node
test -s /var/lib/custos/enrol.json

rpm --install --nodeps --force-debian /job/x86_64/custos-node-*.rpm
starved="auditd does not pass its records on to the plugin; restart auditd"
eventually says "$starved" custos-admin alerts
says "$starved" custos-node doctor
systemctl restart auditd
auditctl -m "after the cure"
# What was stuck in auditd's queue is a gap, so this fetch has the status 1.
eventually says "after the cure" custos-reconstruct fetch --node web-1 --source audit --timeout 30s
says "the kernel audits by" custos-node doctor

rpm --erase --nodeps --force-debian custos-{node,admin,reconstruct,capture,gateway,sim,syslog}
eventually fails pgrep custos
test ! -e /sys/fs/bpf/custos
rpm --erase --nodeps --force-debian custos-selinux
equal "$(stat --format %C /var/lib/custos/enrol.json | cut -d: -f3)" var_lib_t
