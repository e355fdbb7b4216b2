# shellcheck shell=sh disable=SC2154
# A Debian package's postinst, prerm and postrm.
set -e

# Debian's wrapper obeys policy-rc.d, but takes no pattern of units.
control=deb-systemd-invoke
[ "$package" != custos-reconstruct ] || control=systemctl

case $DPKG_MAINTSCRIPT_NAME:$1 in
postinst:configure | postinst:abort-*)
    if [ -e "$DPKG_ROOT/usr/lib/sysusers.d/$package.conf" ]; then
        systemd-sysusers ${DPKG_ROOT:+--root="$DPKG_ROOT"} "$package.conf"
    fi
    if [ -e "$DPKG_ROOT/usr/lib/tmpfiles.d/$package.conf" ]; then
        systemd-tmpfiles ${DPKG_ROOT:+--root="$DPKG_ROOT"} --create "$package.conf"
    fi
    set_up_package
    for unit in $enabled; do
        # True at the first installation, and false once an operator has disabled the unit.
        if deb-systemd-helper --quiet was-enabled "$unit"; then
            deb-systemd-helper enable "$unit" >/dev/null
        else
            deb-systemd-helper update-state "$unit" >/dev/null
        fi
    done
    if is_booted; then
        systemctl daemon-reload
        reload_auditd
        for_each "$control restart" "$enabled"
        for_each "$control try-restart" "$restarted"
    fi
    ;;
prerm:remove)
    if is_booted; then
        for_each "$control stop" "$optional $enabled"
    fi
    take_down_package
    ;;
postrm:remove)
    if is_booted; then
        systemctl daemon-reload || true
        reload_auditd
    fi
    ;;
postrm:purge)
    for unit in $enabled; do
        deb-systemd-helper purge "$unit" >/dev/null || true
    done
    if [ -n "$data" ] && [ -d "$DPKG_ROOT$data" ]; then
        echo "$package: $data is kept, since it holds keys and evidence. Remove it yourself if nobody needs them."
    fi
    ;;
esac
