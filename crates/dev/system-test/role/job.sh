#!/bin/bash
# The Ansible role with the portable Debian packages, beside systemd and auditd.
# shellcheck source=crates/dev/system-test/job/helpers.sh
. /job/helpers.sh
mkdir -p /var/tmp/work && cd /var/tmp/work
export LC_ALL=C.UTF-8 HOME=/root ANSIBLE_PIPELINING=true ANSIBLE_GATHER_TIMEOUT=120 ANSIBLE_DISPLAY_SKIPPED_HOSTS=false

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
echo "-- passed"
