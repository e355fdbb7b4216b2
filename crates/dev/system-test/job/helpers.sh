# shellcheck shell=bash
# What every step can use.
unset BASH_ENV
set -Eeuo pipefail
trap 'echo "FAILED at ${BASH_SOURCE[0]}:$LINENO: $BASH_COMMAND"' ERR

# Runs the command until it succeeds. The limit only keeps a broken build from hanging.
eventually() {
    local deadline=$((SECONDS + 180))
    until "$@" >/dev/null 2>&1; do
        if ((SECONDS > deadline)); then
            echo "gave up waiting for: $*"
            "$@" || true
            return 1
        fi
        sleep 1
    done
}

fails() {
    ! "$@"
}

equal() {
    [ "$1" = "$2" ] || { echo "expected '$2', got '$1'" && false; }
}

# Whether the command's output has the text, whatever its status.
says() {
    local text=$1 output
    shift
    output=$("$@" 2>&1) || true
    [[ $output == *"$text"* ]] || { echo "no '$text' in: $output" && false; }
}

status_is() {
    custos-node status --json | jq --exit-status "$1" >/dev/null
}

fetch() {
    custos-reconstruct fetch --node web-1 --timeout 30s --source "$1" --output "$2" "${@:3}" 2>verdict ||
        { cat verdict && false; }
}

# Fetches what the node has sealed in this step. The whole log is too much to ask for again and again.
TZ=UTC printf -v step_began '%(%FT%TZ)T' -1
fetch_recent() {
    fetch "$1" "$2" --since "$step_began"
}

# Whether the node has sealed this text in this source, in this step.
has_sealed() {
    fetch_recent "$1" sealed.tmp && grep --text --quiet --fixed-strings "$2" sealed.tmp
}

# The kinds of all alerts so far that do not pass by themselves.
lasting_alerts() {
    { custos-admin alerts --all --json || [ $? = 1 ]; } |
        jq --raw-output 'select(.kind != "unresponsive" and .kind != "under-replicated") | .kind' | sort -u | xargs
}

# Makes so many audit events of two records each, under the rule that the first step loads.
make_events() {
    setpriv --reuid=2000 --regid=2000 --clear-groups dd if=/dev/zero of=/dev/null bs=1 count="$1" status=none
}

# Waits until auditd has written, and the node has committed, all audit records so far.
catch_up() {
    local mark="mark-$RANDOM-$RANDOM"
    auditctl -m "$mark"
    eventually has_sealed audit "$mark"
}

# Whether a follower writes new audit records to this file.
flows_to() {
    auditctl -m flows-on
    grep --quiet flows-on "$1"
}

# In front of nginx, on port 443.
start_gateway() {
    openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -subj /CN=web-1 -out certificate.pem -keyout key.pem 2>/dev/null
    install -m 640 -g custos-gateway certificate.pem key.pem /etc/custos/
    sed -i 's/^module.*/module = "webdav"/; s/:8080/:80/' /etc/custos/gateway.toml
    systemctl start nginx custos-gateway
}

ask_gateway() {
    printf 'GET /absent HTTP/1.1\r\nHost: web-1\r\nConnection: close\r\n\r\n' | openssl s_client -quiet -connect 127.0.0.1:443
}

# For guests that share a network. Takes this guest's name, and then each guest's address and name as one word.
join_network() {
    local device
    hostname "$1"
    printf '%s\n' '127.0.0.1 localhost' "${@:2}" >/etc/hosts
    device=$(basename /sys/class/net/e*)
    ip link set "$device" up
    ip address add "$(getent hosts "$1" | cut -d' ' -f1)/24" dev "$device"
    printf '%s\n' 'StrictHostKeyChecking no' 'UserKnownHostsFile /dev/null' 'LogLevel ERROR' 'KexAlgorithms curve25519-sha256' \
        >/etc/ssh/ssh_config.d/test.conf
}

plugin_pid() {
    pgrep --full '^/usr/bin/custos-node audit-plugin'
}

node_pid() {
    systemctl show --property=MainPID --value custos-node
}

# From /job/old or /job/new. This guest has no SELinux.
install_packages() {
    dpkg --install "/job/$1"/custos-{node,admin,reconstruct,capture,gateway,sim,syslog}_*.deb >/dev/null
}
