# shellcheck shell=sh disable=SC2034,SC2154
# This begins each script of each package, after a line that sets $package. debian.sh or rpm.sh follows.
# They make no key, so an image can be cloned after installing. They remove no data, not even at a purge.

# Installing enables the first kind. The operator enables the others, of which an upgrade restarts those that run.
enabled='' optional='' restarted='' data=''
case $package in
custos-node)
    enabled='custos-node.service custos-node.path' data=/var/lib/custos
    optional='custos-adaptive.service custos-node.socket' restarted=custos-adaptive.service
    ;;
custos-admin) enabled=custos-collector.service data=/var/lib/custos-admin ;;
custos-capture) optional='custos-capture.service custos-capture-hooks.service' restarted=custos-capture.service ;;
custos-gateway) optional=custos-gateway.service restarted=$optional data=/var/lib/custos-gateway ;;
custos-reconstruct) optional='custos-archive.service custos-follow@*.service' restarted=$optional data=/var/lib/custos-reader ;;
esac
# The pattern is for systemctl.
set -f

# In an image that is being built, neither systemd nor auditd is this system's own.
is_booted() {
    [ -z "$DPKG_ROOT" ] && [ -d /run/systemd/system ]
}

# Takes a command with its first arguments, and the units.
for_each() {
    for unit in $2; do
        $1 "$unit" || echo "$package: '$1 $unit' failed; see 'journalctl -u $unit'" >&2
    done
}

# auditd then starts a new plugin, replaces one whose program has changed, and ends one that is gone.
reload_auditd() {
    if [ "$package" = custos-node ] && systemctl --quiet is-active auditd.service; then
        # Debian's SELinux policy does not let auditctl send the signal.
        auditctl --signal HUP >/dev/null 2>&1 || systemctl kill --kill-who=main --signal=HUP auditd.service ||
            echo "$package: run 'service auditd reload' to reload auditd's plugins" >&2
    fi
}

# Gives the files of Custos the labels that the loaded policy has for them. Its arguments go to restorecon.
relabel() {
    if is_booted && command -v selinuxenabled >/dev/null && selinuxenabled; then
        set +f
        restorecon -i "$@" /usr/bin/custos-* /var/lib/custos* /var/log/custos-follow /run/custos*
        set -f
    fi
}

# Before any daemon starts.
set_up_package() {
    case $package in
    custos-selinux)
        semodule ${DPKG_ROOT:+--noreload --path "$DPKG_ROOT"} --priority 200 --install "$DPKG_ROOT/usr/share/selinux/packages/custos.cil" ||
            return
        relabel -R
        ;;
    custos-syslog)
        if is_booted && [ -S /run/udev/control ]; then
            udevadm control --reload
            udevadm trigger --subsystem-match=pci --attr-match=device=0x1110
            udevadm settle
        fi
        ;;
    # The package manager may have unpacked it before the module was loaded.
    *) relabel ;;
    esac
}

# After its daemons have stopped, and before its files go.
take_down_package() {
    case $package in
    custos-selinux)
        semodule ${DPKG_ROOT:+--noreload --path "$DPKG_ROOT"} --priority 200 --remove custos || true
        relabel -R
        ;;
    custos-syslog)
        # Or every program would complain of the missing library.
        if [ -f "$DPKG_ROOT/etc/ld.so.preload" ]; then
            sed -i 's|[^ :]*/libcustos-syslog\.so||g' "$DPKG_ROOT/etc/ld.so.preload"
        fi
        ;;
    esac
}
