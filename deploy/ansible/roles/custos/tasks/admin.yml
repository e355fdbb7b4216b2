- name: Install the administrator's commands
  ansible.builtin.import_tasks: install.yml
  vars:
    custos_wanted: [custos-reconstruct, custos-admin]

- name: Make the fleet
  ansible.builtin.command:
    argv: "{{ ['custos-admin', 'init'] + custos_addresses + custos_fleet_flags | map('string') | list }}"
    creates: /var/lib/custos-admin/fleet.toml
  vars:
    custos_addresses: [--listen, "{{ custos_listens_on }}:7400", --advertise, "{{ custos_dialled_as }}:7400"]

- name: Start the collector
  ansible.builtin.systemd:
    name: custos-collector
    state: started
