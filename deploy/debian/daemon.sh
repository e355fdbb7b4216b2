#!/bin/sh
# The maintainer scripts of the commands: this one file is their postinst, prerm and postrm.
# It makes no key, so an image can be cloned after installing. It removes no data, not even at a purge.
set -e

package=$DPKG_MAINTSCRIPT_PACKAGE
case $package in
custos-node) enabled="custos-node.service custos-node.path" optional="custos-adaptive.service custos-node.socket" data=/var/lib/custos ;;
custos-capture) enabled='' optional='custos-capture.service custos-capture-hooks.service' data='' ;;
custos-gateway) enabled='' optional=custos-gateway.service data=/var/lib/custos-gateway ;;
custos-reconstruct) enabled='' optional='' data=/var/lib/custos-reader ;;
*) enabled=custos-collector.service optional='' data=/var/lib/custos-admin ;;
esac

# In an image that is being built, neither systemd nor auditd is this system's own.
is_booted() {
    [ -z "$DPKG_ROOT" ] && [ -d /run/systemd/system ]
}

# auditd then starts a new plugin, replaces one whose program has changed, and ends one that is gone.
reload_auditd() {
    if [ "$package" = custos-node ] && systemctl --quiet is-active auditd.service; then
        auditctl --signal HUP >/dev/null || echo "$package: run \`auditctl --signal reload\` to reload auditd's plugins" >&2
    fi
}

# These are the operator's to enable. The pattern stands for the instances that are running.
for_readers() {
    [ "$package" != custos-reconstruct ] || systemctl "$1" custos-archive.service 'custos-follow@*.service' || true
}

case $DPKG_MAINTSCRIPT_NAME:$1 in
postinst:configure | postinst:abort-*)
    systemd-sysusers ${DPKG_ROOT:+--root="$DPKG_ROOT"} "$package.conf"
    systemd-tmpfiles ${DPKG_ROOT:+--root="$DPKG_ROOT"} --create "$package.conf"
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
        for unit in $enabled; do
            deb-systemd-invoke restart "$unit" || echo "$package: $unit did not start; see \`journalctl -u $unit\`" >&2
        done
        [ "$package" != custos-node ] || deb-systemd-invoke try-restart custos-adaptive.service || true
        case $package in custos-capture | custos-gateway) deb-systemd-invoke try-restart "$package.service" || true ;; esac
        for_readers try-restart
    fi
    ;;
prerm:remove)
    if is_booted; then
        for unit in $optional $enabled; do
            deb-systemd-invoke stop "$unit" || true
        done
        for_readers stop
    fi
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
