# shellcheck shell=bash
# This kernel takes the hooks, and a line that is erased at once is sealed. The gateway's unit can take port 443 and reach
# a node. `cargo xtask capture-test` and `gateway-test` have the rest.

printf 'calls = []\nlogs = ["/var/log/brief.log"]\nnode-user = "root"\n' >/etc/custos/capture.toml
systemctl start custos-capture
printf here-and-gone >/var/log/brief.log
rm /var/log/brief.log

# A fleet of its own, since their coming and going would alert.
custos-admin init --dir brief-admin --listen 127.0.0.1:7500 2>/dev/null
custos-node init --dir brief --name brief --listen 127.0.0.1:7501 --fleet brief-admin/fleet.toml 2>/dev/null
custos-admin enrol --dir brief-admin brief 2>/dev/null
printf '[sources.capture]\nkind = "capture"\n[sources.dav]\nkind = "gateway"\n' >>brief/config.toml
custos-admin run --dir brief-admin 2>/dev/null &
collector=$!
custos-node run --dir brief 2>/dev/null &
node=$!
eventually says 'path="/var/log/brief.log" exe="/usr/bin/bash" data="here-and-gone"' \
    custos-reconstruct fetch --dir brief-admin --node brief --source capture --timeout 30s

start_gateway
eventually says 'custos-record: brief/dav/' ask_gateway

systemctl stop nginx
kill $node $collector
wait
dpkg --remove custos-capture custos-gateway >/dev/null
test ! -e /sys/fs/bpf/custos
