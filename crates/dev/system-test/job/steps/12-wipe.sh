# shellcheck shell=bash
# An intruder erases audit.log and the node's store. The peers give the log back.

auditctl -a always,exit -F arch=b64 -S execve -F uid=2000 -k known
setpriv --reuid=2000 --regid=2000 --clear-groups /usr/bin/id --user >/dev/null
auditctl -m "the end of what is compared"
eventually has_sealed audit "the end of what is compared"
echo marker | custos-node feed --source marker --wait replicated

systemctl --quiet stop custos-node.socket custos-node.path
systemctl kill --signal=KILL custos-node
systemctl --quiet stop custos-node
find /var/log/audit -name 'audit.log*' | sort --version-sort --reverse | xargs cat >erased.log
rm /var/log/audit/audit.log*
# The plugin still runs, and would make files in the spool while `rm` empties it.
mkdir /var/lib/custos/wiped
mv /var/lib/custos/{log,replicas,index,state,spool} /var/lib/custos/wiped
rm -r /var/lib/custos/wiped

custos-reconstruct fetch --node web-1 --timeout 30s --source audit --output fetched.log --bundle case.custos
custos-reconstruct verify --fleet /root/fleet.toml case.custos >/dev/null

# The differences that docs/sources.md lists, and no others.
compared() {
    LC_ALL=C sed -n '/before the node existed/,/the end of what is compared/p' "$1" |
        LC_ALL=C grep --text --invert-match -e '^type=EOE ' -e '^type=DAEMON_CONFIG '
}
compared erased.log >erased.compared
compared fetched.log >fetched.compared
diff --text erased.compared fetched.compared >differences || [ $? = 1 ]
echo "$(wc -l <fetched.compared) records are equal, and auditd kept back $(grep --text --count '^<' differences || true) as it stopped"
# Each difference must be a run of records that only audit.log has, and that ends with auditd's last.
awk 'function judge() { if (last != "" && last !~ /^< type=DAEMON_END /) { print "unexpected: " last; failed = 1 } }
    /^[0-9]/ { judge() } { last = $0 } /^>/ { judge() } END { judge(); exit failed }' differences
(($(grep --text --count 'key="burst"' fetched.compared) >= 57000))
tail -n 5000 fetched.log >last.log
says "/usr/bin/id --user" ausearch --input last.log --key known --interpret
equal "$(lasting_alerts)" ""
