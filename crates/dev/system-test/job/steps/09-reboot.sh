# shellcheck shell=bash
# The status 75 asks for a reboot.

auditctl -m "before the reboot"
# The node will find this entry in a boot that is over.
systemd-run --quiet --property=Before=custos-node.service --property=RemainAfterExit=yes \
    --property='ExecStop=/usr/bin/logger --tag probe 0 after the node stopped' true
custos-node status --json | jq .boot >boot-before
exit 75
