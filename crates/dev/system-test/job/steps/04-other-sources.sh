# shellcheck shell=bash
# A reload adds the journal, a file and syslog sockets, inside the unit's sandbox.

install -m 640 -g adm /dev/null /var/log/app.log
cat >>/var/lib/custos/config.toml <<'TOML'
[sources.journal]
kind = "journald"
from = "now"

[sources.app]
kind = "file"
paths = ["/var/log/app.log"]

[sources.home]
kind = "file"
paths = ["/home/logs/*.log"]

[sources.syslog]
kind = "syslog"
unix = "/run/custos/syslog"
udp = "0.0.0.0:514"
tcp = "0.0.0.0:514"
TOML
pid=$(node_pid)
systemctl reload custos-node
equal "$(node_pid)" "$pid"
says "let custos-node.socket open it" custos-node status

mkdir -p /home/logs /etc/systemd/system/custos-node.service.d
echo "from a folder that the unit hides" >/home/logs/a.log
says "BindReadOnlyPaths=" custos-node check
printf '[Service]\nProtectHome=tmpfs\nBindReadOnlyPaths=/home/logs\n' >/etc/systemd/system/custos-node.service.d/home.conf
systemctl daemon-reload

systemctl --quiet stop custos-node
systemctl --quiet enable --now custos-node.socket
logger --server 127.0.0.1 --port 514 --udp "udp before the start"
logger --server 127.0.0.1 --port 514 --tcp --octet-count "tcp before the start"
systemctl start custos-node
logger --socket /run/custos/syslog "unix after the start"
eventually status_is '.sources.syslog == 3 and .sources.home == 1'
status_is '[.inputs[].error] | all(. == null)'

# journald's own protocol, with a field that imitates the end of an entry.
perl -MSocket -e '
    my $blob = "\0\xff\n\n__CURSOR=forged\n";
    socket(my $journal, AF_UNIX, SOCK_DGRAM, 0);
    send($journal, "SYSLOG_IDENTIFIER=probe\nMESSAGE\n" . pack("Q<", 9) . "two\nlines\nBLOB\n" . pack("Q<", length $blob) . "$blob\n",
        0, pack_sockaddr_un("/run/systemd/journal/socket")) or die $!'
# One entry of 3 MB, which is more than a record holds.
{ printf 'SYSLOG_IDENTIFIER=probe\nMESSAGE=large\nLARGE=' && head -c 2250000 /dev/urandom | base64 --wrap=0 && echo; } | logger --journald

# A file that only root may read is a fault that `check` names, although root runs it.
install -m 600 /dev/null /var/log/secret.log
sed 's|"/var/log/app.log"|"/var/log/secret.log"|' /var/lib/custos/config.toml >/root/candidate.toml
says "FAULT    cannot read /var/log/secret.log" custos-node check /root/candidate.toml
