# shellcheck shell=bash
# Under the paper's rules, sealing a record causes no record.

systemctl --quiet unmask systemd-journald-audit.socket
systemctl stop systemd-journald
systemctl start systemd-journald-audit.socket systemd-journald
auditctl -m "paper rules on"
auditctl -R /usr/share/custos/audit/paper.rules >/dev/null
/bin/echo under-paper-rules >/dev/null
records=$(custos-node status --json | jq .sources.audit)
eventually status_is ".sources.audit > $records"
auditctl -D -k custos >/dev/null
auditctl -R /usr/share/custos/audit/own-writes.rules >/dev/null
systemctl --quiet mask --now systemd-journald-audit.socket
catch_up
sed -n '/paper rules on/,$p' sealed.tmp | grep --text '^type=SYSCALL.* key="custos"' >paper.log
says 'exe="/usr/bin/echo"' cat paper.log
equal "$(grep --text --count -e ' GID="custos"' -e 'exe="/usr/lib/systemd/systemd-journald"' paper.log || true)" 0
