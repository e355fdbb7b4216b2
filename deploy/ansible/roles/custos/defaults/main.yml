# On the machine that runs Ansible: the folder with x86_64/ and aarch64/, as `cargo xtask dist` makes them.
custos_packages: "{{ playbook_dir }}/../../target/dist"
custos_version: 0.2.0-1
# An upgrade restarts a node, which needs peers that are up to take its last block.
custos_installs_at_once: 1

# Where the other members dial this host.
custos_address: "{{ ansible_host | default(inventory_hostname) }}"

# For the administrator's host. The first counts only when the fleet is made, as in ["--replicas", "2"].
custos_fleet_flags: []
# It is needed only when there is a new host to enrol.
custos_fleet_key: /var/lib/custos-admin/fleet.key

# For a node. The first two count only when it is made.
custos_name: "{{ inventory_hostname }}"
custos_site: ""
# The text of /etc/custos/conf.d/ansible.toml, such as further sources.
custos_settings: ""
# Whether to load the baseline of audit rules.
custos_baseline_rules: true
