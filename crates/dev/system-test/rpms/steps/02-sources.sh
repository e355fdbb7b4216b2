# shellcheck shell=bash
# Each kind of source but a VM's is sealed, and adaptive auditing, the gateway and capture work in their domains.
# shellcheck source=crates/dev/system-test/rpms/selinux-helpers.sh
. /job/selinux-helpers.sh

cat >/etc/custos/conf.d/all.toml <<'CONFIG'
[sources.journal]
kind = "journald"
[sources.file]
kind = "file"
paths = ["/var/log/plain.log"]
[sources.syslog]
kind = "syslog"
udp = "0.0.0.0:514"
tcp = "0.0.0.0:514"
unix = "/run/custos/syslog.sock"
[sources.capture]
kind = "capture"
[sources.dav]
kind = "gateway"
[adaptive]
enabled = true
signs = ["root-gain"]
CONFIG
echo "in a file" >/var/log/plain.log
printf 'calls = []\nlogs = ["/var/log/brief.log"]\n' >/etc/custos/capture.toml
echo '-w /srv/secret -p r -k secret' >/etc/audit/full.rules
echo 'FLAGS="--full /etc/audit/full.rules"' >/etc/default/custos-adaptive
systemctl stop custos-node
systemctl start custos-node.socket
systemctl start custos-node custos-capture custos-adaptive
runs_as custos-capture custos_capture_t
runs_as custos-adaptive custos_adaptive_t

echo "and added to it" >>/var/log/plain.log
logger "in the journal"
logger --server 127.0.0.1 --udp --port 514 "over UDP"
logger --server 127.0.0.1 --tcp --port 514 "over TCP"
logger --socket /run/custos/syslog.sock "over a socket"
printf here-and-gone >/var/log/brief.log
eventually has_sealed file "and added to it"
eventually has_sealed journal "in the journal"
for text in "over UDP" "over TCP" "over a socket"; do
    eventually has_sealed syslog "$text"
done
eventually has_sealed capture here-and-gone

useradd --uid 2000 user
install -m 4755 /bin/true /usr/local/bin/setuid-true
auditctl -a always,exit -F arch=b64 -S execve -F uid=2000
eventually status_is .adaptive.rules
setpriv --reuid=2000 --regid=2000 --clear-groups /usr/local/bin/setuid-true
eventually says secret auditctl -l

start_gateway
runs_as custos-gateway custos_gateway_t
eventually says 'custos-record: web-1/dav/' ask_gateway

systemctl stop custos-adaptive
fails says secret auditctl -l >/dev/null
has_no_denials
