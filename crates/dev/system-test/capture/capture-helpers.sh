# shellcheck shell=bash
# What the steps of the capture test share.

# Restarts the helper with these lines as its settings.
capture_with() {
    printf '%s\n' "$@" >/etc/custos/capture.toml
    systemctl restart custos-capture
}

# As the SQL tables write times.
began=$EPOCHREALTIME
TZ=UTC printf -v since '%(%FT%T)T.%sZ' "${began%.*}" "${began#*.}"

# Keeps the records of this step, of those in the file.
keep_recent() {
    awk -F'[(:]' -v began="$began" '$2 >= began' "$1" >recent.tmp
    mv recent.tmp "$1"
}

# Waits until all so far is committed. This step's records are then in `sealed.tmp`, and the log is in the bundle `step`.
fetch_capture() {
    local mark="mark-$RANDOM-$RANDOM"
    /bin/true "$mark"
    eventually has_captured "$mark"
}

# Drops make `fetch` exit with 1.
has_captured() {
    custos-reconstruct fetch --node web-1 --source capture --output sealed.tmp --bundle step 2>verdict || [ $? = 1 ]
    keep_recent sealed.tmp
    grep --quiet --fixed-strings "$1" sealed.tmp
}

# Gives the rows without their heading. `recent` is a condition for those of this step.
sql() {
    { custos-reconstruct query step --csv "${1//recent/time >= \'$since\'}" 2>verdict || [ $? = 1 ] || cat verdict >&2; } |
        tail -n +2 | tr -d '\r'
}

# A field of the capture source in the node's status.
capture_status() {
    custos-node status --json | jq ".inputs[] | select(.source == \"capture\") | .$1"
}

capture_status_is() {
    [ "$(capture_status "$1")" = "$2" ]
}

# Runs the workload in a new folder that its user may write.
work_in() {
    rm -rf "/var/tmp/$1"
    install -d -o 2000 "/var/tmp/$1"
    (cd "/var/tmp/$1" && exec /job/workload "${@:2}")
}
