#!/bin/sh
# The maintainer scripts of custos-syslog: this one file is its postinst, prerm and postrm.
set -e

case $DPKG_MAINTSCRIPT_NAME:$1 in
postinst:configure)
    systemd-sysusers ${DPKG_ROOT:+--root="$DPKG_ROOT"} custos-syslog.conf
    if [ -z "$DPKG_ROOT" ] && [ -S /run/udev/control ]; then
        udevadm control --reload
        udevadm trigger --settle --subsystem-match=pci --attr-match=device=0x1110
    fi
    ;;
prerm:remove)
    # Or every program would complain of the missing library.
    if [ -f "$DPKG_ROOT/etc/ld.so.preload" ]; then
        sed -i 's|[^ :]*/libcustos-syslog\.so||g' "$DPKG_ROOT/etc/ld.so.preload"
    fi
    ;;
esac
