- name: Check the inventory
  ansible.builtin.assert:
    that: groups['custos_admin'] | default([]) | length == 1
    fail_msg: The group custos_admin has to have exactly one host.
    quiet: true

- name: Set up the administrator's host
  ansible.builtin.import_tasks: admin.yml
  when: "'custos_admin' in group_names"

- name: Set up each node
  ansible.builtin.import_tasks: node.yml
  when: "'custos_nodes' in group_names"

- name: Apply the settings
  ansible.builtin.meta: flush_handlers

- name: Enrol each node
  ansible.builtin.import_tasks: enrol.yml
  when: "'custos_nodes' in group_names"
