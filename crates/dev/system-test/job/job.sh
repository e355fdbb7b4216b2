#!/bin/bash
# Runs each file in steps/ once, in order, and goes on after a reboot. Each step builds on what the last one left.
set -euo pipefail
mkdir -p /var/tmp/done /var/tmp/work
cd /var/tmp/work

for step in /job/steps/*.sh; do
    name=$(basename "$step" .sh)
    [ -e "/var/tmp/done/$name" ] && continue
    touch "/var/tmp/done/$name"
    echo "-- $name (at $SECONDS s of this boot)"
    status=0
    BASH_ENV=/job/helpers.sh bash "$step" || status=$?
    if [ $status != 0 ] && [ $status != 75 ]; then
        journalctl --no-pager --lines=12 --unit='custos-*'
        custos-node status || true
        custos-admin alerts --all || true
    fi
    [ $status = 0 ] || exit $status
done
echo "-- passed"
