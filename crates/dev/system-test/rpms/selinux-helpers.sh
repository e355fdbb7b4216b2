# shellcheck shell=bash
# What the steps with SELinux share.

domain_of() {
    tr -d '\0' <"/proc/$1/attr/current" | cut --delimiter : --fields 3
}

# Takes a unit and a domain.
runs_as() {
    equal "$(domain_of "$(systemctl show --property=MainPID --value "$1")")" "$2"
}

# Neither of a domain of Custos, nor of another at one of its files.
has_no_denials() {
    ! grep --no-filename --extended-regexp 'avc: +denied.*context=[a-z_:]*custos_' /var/log/audit/audit.log*
}
