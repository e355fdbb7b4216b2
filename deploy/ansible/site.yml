- name: Make and enrol a Custos fleet
  hosts: custos_admin:custos_nodes
  become: true
  roles:
    - custos
