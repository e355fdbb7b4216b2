# shellcheck shell=sh disable=SC2154
# The RPMs' %%post, %%preun and %%postun. The line before this file sets $package and $stage.
# $1 counts the versions of the package that will be installed when all is done.
# It makes no key, so an image can be cloned after installing. It removes no data.

case $package in
custos-node) enabled='custos-node.service custos-node.path' optional='custos-adaptive.service custos-node.socket' restarted=custos-adaptive.service ;;
custos-admin) enabled=custos-collector.service optional='' restarted='' ;;
custos-capture) enabled='' optional='custos-capture.service custos-capture-hooks.service' restarted=custos-capture.service ;;
custos-gateway) enabled='' optional=custos-gateway.service restarted=$optional ;;
custos-reconstruct) enabled='' optional='custos-archive.service custos-follow@*.service' restarted=$optional ;;
*) enabled='' optional='' restarted='' ;;
esac
# The pattern is for systemctl.
set -f

is_booted() {
    [ -d /run/systemd/system ]
}

for_each() {
    for unit in $2; do
        systemctl --quiet "$1" "$unit" || echo "$package: cannot $1 $unit; see journalctl -u $unit" >&2
    done
}

# auditd then starts a new plugin, replaces one whose program has changed, and ends one that is gone.
reload_auditd() {
    if [ "$package" = custos-node ] && systemctl --quiet is-active auditd.service; then
        auditctl --signal HUP >/dev/null || echo "$package: run 'service auditd reload' to reload auditd's plugins" >&2
    fi
}

case $stage:$1 in
post:*)
    [ ! -e "/usr/lib/tmpfiles.d/$package.conf" ] || systemd-tmpfiles --create "$package.conf"
    [ "$1" != 1 ] || for_each enable "$enabled"
    if is_booted; then
        systemctl daemon-reload
        reload_auditd
        if [ "$1" = 1 ]; then for_each start "$enabled"; else for_each try-restart "$enabled $restarted"; fi
    fi
    if [ "$package" = custos-syslog ] && [ -S /run/udev/control ]; then
        udevadm control --reload
        udevadm trigger --subsystem-match=pci --attr-match=device=0x1110
    fi
    ;;
preun:0)
    ! is_booted || for_each stop "$optional $enabled"
    for_each disable "$enabled"
    # Or every program would complain of the missing library.
    if [ "$package" = custos-syslog ] && [ -f /etc/ld.so.preload ]; then
        sed -i 's|[^ :]*/libcustos-syslog\.so||g' /etc/ld.so.preload
    fi
    ;;
postun:0)
    if is_booted; then
        systemctl daemon-reload
        reload_auditd
    fi
    ;;
esac
