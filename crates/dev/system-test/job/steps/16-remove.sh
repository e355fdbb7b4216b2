# shellcheck shell=bash
# Removing the packages ends their processes and keeps the data.

systemctl stop custos-collector
find /var/lib/custos /var/lib/custos-admin -type f -not -path '*/spool/*' -exec md5sum {} + >data.md5
systemctl start custos-collector
dpkg --remove custos-node custos-admin custos-syslog >/dev/null
eventually fails plugin_pid
fails systemctl --quiet is-active custos-collector
says "is kept" dpkg --purge custos-node custos-admin
grep -v report/ data.md5 | md5sum --check --quiet
test ! -e /etc/audit/plugins.d/custos.conf
fails grep --quiet custos /etc/ld.so.preload
systemctl --quiet is-active auditd
