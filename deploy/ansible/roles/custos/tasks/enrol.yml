- name: Ask the node whether it is enrolled
  ansible.builtin.command: custos-node status --json
  register: custos_status
  changed_when: false
  # 1 only says that something needs attention.
  failed_when: custos_status.rc not in [0, 1]
  check_mode: false

- name: Enrol it
  when: not (custos_status.stdout | from_json).enrolled
  block:
    - name: Read its request
      ansible.builtin.slurp:
        src: /var/lib/custos/enrol.json
      register: custos_request

    - name: Hand it to the administrator's host
      ansible.builtin.copy:
        content: "{{ custos_request.content | b64decode }}"
        dest: "{{ custos_request_path }}"
        mode: "0644"
      delegate_to: "{{ custos_admin_host }}"

    - name: Add it to the roster
      ansible.builtin.command:
        argv: [custos-admin, enrol, --key, "{{ custos_fleet_key }}", --reason, Ansible, "{{ custos_request_path }}"]
      delegate_to: "{{ custos_admin_host }}"
      # Each signs the next roster.
      throttle: 1
      changed_when: true

    - name: Wait until it has the roster, for which it has to reach the collector
      ansible.builtin.command: custos-node status --json
      register: custos_later_status
      changed_when: false
      failed_when: custos_later_status.rc not in [0, 1]
      until: "'\"enrolled\":true' in custos_later_status.stdout"
      retries: 30
      delay: 2
