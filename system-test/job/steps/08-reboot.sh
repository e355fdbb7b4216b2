# shellcheck shell=bash
# The status 75 asks for a reboot.

auditctl -m "before the reboot"
custos-node status --json | jq .boot >boot-before
exit 75
