# shellcheck shell=bash
# With SELinux enforcing, the RPMs' scripts load the module, and the plugin and the daemons run in its domains.
# shellcheck source=crates/dev/system-test/rpms/selinux-helpers.sh
. /job/selinux-helpers.sh

equal "$(getenforce)" Enforcing
# Debian's own packages meet the dependencies, which rpm cannot know.
rpm --install --nodeps --force-debian /job/x86_64/custos-selinux-*.rpm
rpm --install --nodeps --force-debian /job/x86_64/custos-{node,admin,reconstruct,capture,gateway,sim,syslog}-*.rpm
equal "$(id -Gn custos) $(id -gn custos-admin) $(id -gn custos-gateway)" "custos adm systemd-journal custos custos-gateway"
eventually test -s /var/lib/custos/spool/tally
equal "$(domain_of "$(plugin_pid)")" custos_plugin_t
cp /usr/share/custos/audit/baseline.rules /etc/audit/rules.d/50-custos-baseline.rules
augenrules --load >/dev/null

custos-admin init --advertise 127.0.0.1:7400 --period 4s --timeout 3900ms --replicas 1 2>/dev/null
systemctl start custos-collector
custos-node init --fleet /var/lib/custos-admin/fleet.toml
# The peer stands for another host, so its program has no label of Custos.
install -D /usr/bin/custos-node /usr/local/bin/peer-node
peer-node init --dir /srv/peer --name peer --listen 127.0.0.1:7402 --fleet /var/lib/custos-admin/fleet.toml 2>/dev/null
custos-admin enrol /var/lib/custos/enrol.json /srv/peer 2>/dev/null
peer-node run --dir /srv/peer >/dev/null 2>&1 &
eventually status_is .enrolled
runs_as custos-node custos_node_t
runs_as custos-collector custos_collector_t
catch_up
echo "for the node to hold" | peer-node feed --dir /srv/peer --source app --wait replicated
echo "for the peer to hold" | custos-node feed --source app --wait replicated
status_is .realtime
eventually custos-node doctor
equal "$(restorecon -nvR /var/lib/custos* /run/custos* 2>&1)" ""
has_no_denials
