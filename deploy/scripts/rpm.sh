# shellcheck shell=sh disable=SC2154
# An RPM's post, preun and postun, as $stage says. $1 counts the versions that will be installed when all is done.

case $stage:$1 in
post:*)
    [ ! -e "/usr/lib/tmpfiles.d/$package.conf" ] || systemd-tmpfiles --create "$package.conf"
    set_up_package || exit
    [ "$1" != 1 ] || for_each "systemctl --quiet enable" "$enabled"
    if is_booted; then
        systemctl daemon-reload
        reload_auditd
        if [ "$1" = 1 ]; then
            for_each "systemctl start" "$enabled"
        else
            for_each "systemctl try-restart" "$enabled $restarted"
        fi
    fi
    ;;
preun:0)
    ! is_booted || for_each "systemctl --quiet stop" "$optional $enabled"
    for_each "systemctl --quiet disable" "$enabled"
    take_down_package
    ;;
postun:0)
    if is_booted; then
        systemctl daemon-reload
        reload_auditd
    fi
    ;;
esac
