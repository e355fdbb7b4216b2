- name: Reload the node
  ansible.builtin.command: custos-node reload
  changed_when: true
