#!/bin/bash
# The Ansible role with the portable Debian packages, and then the RPMs with their scripts, beside systemd and auditd.
# shellcheck source=crates/dev/system-test/job/helpers.sh
. /job/helpers.sh
mkdir -p /var/tmp/work && cd /var/tmp/work
export LC_ALL=C.UTF-8 HOME=/root ANSIBLE_PIPELINING=true ANSIBLE_GATHER_TIMEOUT=120 ANSIBLE_DISPLAY_SKIPPED_HOSTS=false

echo "-- the role"
# Both hosts of the inventory are this guest.
cat >inventory <<'INVENTORY'
[custos_admin]
admin
[custos_nodes]
web-1 custos_site=ams
[all:vars]
ansible_connection=local
ansible_become=false
ansible_python_interpreter=/usr/bin/python3
custos_address=127.0.0.1
custos_packages=/job
custos_fleet_flags=["--replicas", 2]
custos_settings="[sources.journal]\nkind = 'journald'"
INVENTORY
ansible-playbook --inventory inventory /job/ansible/site.yml </dev/null 2>&1 | tee first
status_is '.enrolled and .site == "ams" and .replicas == 2'
says key=clock auditctl -l
catch_up
logger "from the journal"
eventually has_sealed journal "from the journal"
ansible-playbook --inventory inventory /job/ansible/site.yml </dev/null 2>&1 | tee second | tail -n 4
equal "$(grep -c 'changed=0 .*unreachable=0 .*failed=0' second)" 2

echo "-- the RPMs"
rm /etc/audit/rules.d/50-custos-baseline.rules
augenrules --load >/dev/null
dpkg --purge custos-node custos-admin custos-reconstruct >/dev/null 2>&1
eventually fails plugin_pid
rm -r /var/lib/custos{,-admin,-reader} /etc/custos /run/custos
for user in custos-admin custos-reader custos; do userdel $user; done
groupdel --force custos 2>/dev/null || true

# Debian's own packages meet the dependencies, which rpm cannot know.
rpm --install --nodeps --force-debian /job/x86_64/*.rpm
equal "$(id -Gn custos) $(id -gn custos-admin) $(id -gn custos-gateway)" "custos adm systemd-journal custos custos-gateway"
eventually plugin_pid
custos-admin init --advertise 127.0.0.1:7400
systemctl start custos-collector
custos-node init --fleet /var/lib/custos-admin/fleet.toml
custos-admin enrol /var/lib/custos/enrol.json
eventually status_is .enrolled
catch_up

before=$(node_pid)
rpm --reinstall --nodeps --force-debian /job/x86_64/custos-node-*.rpm
fails equal "$(node_pid)" "$before" >/dev/null
systemctl --quiet is-enabled custos-node
catch_up
equal "$(lasting_alerts)" ""

rpm --erase --nodeps --force-debian custos-{node,admin,reconstruct,capture,gateway,sim,syslog}
eventually fails plugin_pid
fails pgrep custos
test -s /var/lib/custos/enrol.json
echo "-- passed"
