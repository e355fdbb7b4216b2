# shellcheck shell=bash
# The node takes its sealing key from the TPM, and the collector's notices reach syslog and a command.
# shellcheck source=crates/dev/system-test/rpms/selinux-helpers.sh
. /job/selinux-helpers.sh

custos-node move-key
fails test -e /var/lib/custos/state/sealing.key

setsebool custos_run_notice_commands on
cat >>/var/lib/custos-admin/config.toml <<'CONFIG'
[notify.log]
syslog = "/dev/log"
[notify.script]
command = ["/bin/sh", "-c", "cat >>/var/lib/custos-admin/notices"]
CONFIG
systemctl reload custos-collector
systemctl stop custos-gateway
eventually grep source-failing /var/lib/custos-admin/notices
systemctl start custos-gateway
eventually says source-failing journalctl --facility=authpriv
has_no_denials
