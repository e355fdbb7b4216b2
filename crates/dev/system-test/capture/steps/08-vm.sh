# shellcheck shell=bash
# A process gains root, and the host halts the VM 10 ms later. `cargo xtask capture-test` plays the host.
# shellcheck source=crates/dev/system-test/capture/capture-helpers.sh
. /job/capture-helpers.sh

systemctl --quiet stop custos-node.path custos-node.service custos-collector.service ssh
capture_with 'vm-memory = "/run/custos-syslog"'
install -m 4755 /job/workload /usr/local/bin/gain
# The host kills the VM in the last run.
for ((run = 1; ; run++)); do
    setpriv --reuid=2000 --regid=2000 --clear-groups gain gain /run/custos-syslog $run
done
