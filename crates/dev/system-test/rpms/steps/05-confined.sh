# shellcheck shell=bash
# The module keeps the node from a file that is no log, until its boolean is set, and the plugin from the node's keys.
# shellcheck source=crates/dev/system-test/rpms/selinux-helpers.sh
. /job/selinux-helpers.sh

echo "not labelled as a log" >/srv/other.txt
printf '[sources.other]\nkind = "file"\npaths = ["/srv/other.txt"]\n' >/etc/custos/conf.d/other.toml
systemctl reload custos-node
eventually says 'Permission denied' custos-node status
fails has_no_denials >/dev/null
setsebool custos_read_all_files on
eventually has_sealed other "not labelled as a log"

# Takes a domain, a type, a class and a permission. The kernel's answer is 1 or 0.
may() {
    local class=/sys/fs/selinux/class/$3 allowed
    exec 3<>/sys/fs/selinux/access
    printf '%s' "system_u:system_r:$1:s0 system_u:object_r:$2:s0 $(<"$class/index")" >&3
    allowed=$(cut --delimiter ' ' --fields 1 <&3)
    [ -n "$allowed" ] && echo $(((0x$allowed >> ($(<"$class/perms/$4") - 1)) & 1))
}
equal "$(may custos_node_t custos_node_key_t file read)" 1
equal "$(may custos_plugin_t custos_node_key_t file read)" 0
equal "$(may custos_plugin_t unreserved_port_t tcp_socket name_connect)" 0
equal "$(may custos_node_t var_log_t file write)" 0
equal "$(may custos_node_t custos_admin_data_t file read)" 0
equal "$(may custos_node_t shadow_t file read)" 0
equal "$(stat --format %C /var/lib/custos/state/* | cut -d: -f3 | uniq)" custos_node_key_t
