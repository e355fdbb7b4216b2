custos_admin_host: "{{ groups['custos_admin'] | first }}"
custos_cpu: "{{ ansible_facts['architecture'] }}"
custos_is_debian: "{{ ansible_facts['os_family'] == 'Debian' }}"
custos_deb_ending: "_{{ custos_version }}_{{ {'x86_64': 'amd64', 'aarch64': 'arm64'}[custos_cpu] }}.deb"
custos_rpm_ending: "-{{ custos_version }}.{{ custos_cpu }}.rpm"
custos_ending: "{{ custos_deb_ending if custos_is_debian else custos_rpm_ending }}"
custos_dialled_as: "{{ '[' ~ custos_address ~ ']' if ':' in custos_address else custos_address }}"
custos_listens_on: "{{ '[::]' if ':' in custos_address else '0.0.0.0' }}"
custos_request_path: /var/cache/custos/enrol-{{ inventory_hostname }}.json
custos_has_selinux: "{{ ansible_facts['selinux']['status'] | default('') == 'enabled' }}"
# An RPM needs the module wherever the system's policy is installed.
custos_policy: "{{ ['custos-selinux'] if custos_has_selinux or not custos_is_debian else [] }}"
