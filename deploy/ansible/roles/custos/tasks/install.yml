- name: Copy the packages
  ansible.builtin.copy:
    src: "{{ custos_packages }}/{{ custos_cpu }}/{{ item }}{{ custos_ending }}"
    dest: /var/cache/custos/
    mode: "0644"
  loop: "{{ custos_policy + custos_wanted }}"

- name: Install them with apt
  ansible.builtin.apt:
    deb: /var/cache/custos/{{ item }}{{ custos_ending }}
  loop: "{{ custos_policy + custos_wanted }}"
  throttle: "{{ custos_installs_at_once }}"
  when: custos_is_debian

- name: Install them with dnf
  ansible.builtin.dnf:
    name: /var/cache/custos/{{ item }}{{ custos_ending }}
    # They are your own build, which nobody has signed.
    disable_gpg_check: true
  loop: "{{ custos_policy + custos_wanted }}"
  throttle: "{{ custos_installs_at_once }}"
  when: not custos_is_debian
