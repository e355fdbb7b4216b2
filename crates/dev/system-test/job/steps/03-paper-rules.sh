# shellcheck shell=bash
# Under the paper's rules, sealing a record causes no record.

auditctl -m "paper rules on"
auditctl -R /usr/share/custos/audit/paper.rules >/dev/null
/bin/echo under-paper-rules >/dev/null
records=$(custos-node status --json | jq .sources.audit)
eventually status_is ".sources.audit > $records"
auditctl -D -k custos >/dev/null
auditctl -R /usr/share/custos/audit/own-writes.rules >/dev/null
catch_up
sed -n '/paper rules on/,$p' sealed.tmp | grep --text '^type=SYSCALL.* key="custos"' >paper.log
says 'exe="/usr/bin/echo"' cat paper.log
equal "$(grep --text --count -e ' GID="custos"' -e 'exe="/usr/lib/systemd/systemd-journald"' paper.log || true)" 0

# The journal gets a second copy of each audit record, which from here on would only make this test slow.
systemctl --quiet mask --now systemd-journald-audit.socket
systemctl restart systemd-journald
