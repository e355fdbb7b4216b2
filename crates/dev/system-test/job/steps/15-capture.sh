# shellcheck shell=bash
# This kernel takes the hooks, and a line that is erased at once is sealed. `cargo xtask capture-test` has the rest.

printf 'calls = []\nlogs = ["/var/log/brief.log"]\nnode-user = "root"\n' >/etc/custos/capture.toml
systemctl start custos-capture
printf here-and-gone >/var/log/brief.log
rm /var/log/brief.log

# A fleet of its own, since the helper's coming and going would alert.
custos-admin init --dir brief-admin --listen 127.0.0.1:7500 2>/dev/null
custos-node init --dir brief --name brief --listen 127.0.0.1:7501 --fleet brief-admin/fleet.toml 2>/dev/null
custos-admin enrol --dir brief-admin brief 2>/dev/null
printf '[sources.capture]\nkind = "capture"\n' >>brief/config.toml
custos-admin run --dir brief-admin 2>/dev/null &
collector=$!
custos-node run --dir brief 2>/dev/null &
node=$!
eventually says 'path="/var/log/brief.log" exe="/usr/bin/bash" data="here-and-gone"' \
    custos-reconstruct fetch --dir brief-admin --node brief --source capture --timeout 30s
kill $node $collector
wait
dpkg --remove custos-capture >/dev/null
test ! -e /sys/fs/bpf/custos
