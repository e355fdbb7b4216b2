# shellcheck shell=bash
# The units are valid and sandboxed.

for unit in custos-node custos-collector custos-adaptive; do
    systemd-analyze security --no-pager --threshold=20 $unit.service | tail -n 1
done
equal "$(systemd-analyze verify --man=no /lib/systemd/system/custos-* 2>&1)" ""
