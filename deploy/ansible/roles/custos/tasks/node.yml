- name: Install auditd
  ansible.builtin.package:
    name: "{{ 'auditd' if custos_is_debian else 'audit' }}"

- name: Install the node
  ansible.builtin.import_tasks: install.yml
  vars:
    custos_wanted: [custos-node]

- name: Put the baseline of audit rules in place
  ansible.builtin.copy:
    src: /usr/share/custos/audit/baseline.rules
    remote_src: true
    dest: /etc/audit/rules.d/50-custos-baseline.rules
    mode: "0640"
  when: custos_baseline_rules | bool
  register: custos_rules

# A handler would be dropped if a later task failed, and the next run would not call it.
- name: Load the audit rules
  ansible.builtin.command: augenrules --load
  when: custos_rules is changed
  changed_when: true

- name: Write the node's settings
  ansible.builtin.copy:
    content: "# Ansible writes this file.\n{{ custos_settings }}\n"
    dest: /etc/custos/conf.d/ansible.toml
    mode: "0644"
  notify: Reload the node

# Here and not in admin.yml, so that --limit can name just a new host.
- name: Read the fleet's public file
  ansible.builtin.slurp:
    src: /var/lib/custos-admin/fleet.toml
  delegate_to: "{{ custos_admin_host }}"
  register: custos_fleet_file

- name: Hand it to the host
  ansible.builtin.copy:
    content: "{{ custos_fleet_file.content | b64decode }}"
    dest: /etc/custos/fleet.toml
    mode: "0644"

- name: Make the node
  ansible.builtin.command:
    argv: "{{ custos_init + custos_addresses + (['--site', custos_site | string] if custos_site else []) }}"
    creates: /var/lib/custos/enrol.json
  vars:
    custos_init: [custos-node, init, --fleet, /etc/custos/fleet.toml, --name, "{{ custos_name }}"]
    custos_addresses: [--listen, "{{ custos_listens_on }}:7401", --advertise, "{{ custos_dialled_as }}:7401"]

- name: Check its settings
  ansible.builtin.command: custos-node check
  register: custos_check
  changed_when: false
  # With 1, a source cannot be read yet, and the node keeps trying.
  failed_when: custos_check.rc not in [0, 1]

- name: Start the node
  ansible.builtin.systemd:
    name: custos-node
    state: started
