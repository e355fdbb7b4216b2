# shellcheck shell=bash
# Installing starts the plugin and makes no key. `init` starts the node.

# The node gets a small disk of its own, for the step that fills it.
mkdir /var/lib/custos
echo '/dev/vdd /var/lib/custos ext4 defaults 0 0' >>/etc/fstab
mount /var/lib/custos 2>/dev/null
# A later step compares everything, so auditd must keep all its rotated logs.
sed -i 's/^num_logs.*/num_logs = 99/' /etc/audit/auditd.conf
# auditd can read the kernel's backlog faster than it writes to its plugins, and drops what its queue cannot hold.
sed -i 's/^q_depth.*/q_depth = 60000/' /etc/audit/auditd.conf
systemctl restart auditd
# auditd remembers the names of users, but asks again and again for one that does not exist.
useradd --uid 2000 --user-group burst
echo '-a always,exit -F arch=b64 -S write -F uid=2000 -k burst' >/etc/audit/rules.d/70-burst.rules

install_packages old
eventually test -s /var/lib/custos/spool/tally
equal "$(ps -o user= -p "$(plugin_pid)")" custos
equal "$(find /var/lib/custos /var/lib/custos-admin -type f -not -path '*/spool/*')" ""
fails systemctl --quiet is-active custos-node.service custos-collector.service
ls /usr/share/man/man1/custos-{node,node-init,admin-enrol,reconstruct-fetch,sim-plan}.1.gz >/dev/null
custos-sim --version >/dev/null
ls /usr/share/{zsh/vendor-completions/_custos-node,fish/vendor_completions.d/custos-admin.fish} >/dev/null
says ' -F _custos' bash -c '. /usr/share/bash-completion/completions/custos-node && complete -p custos-node'

cp /usr/share/custos/audit/baseline.rules /etc/audit/rules.d/50-custos-baseline.rules
augenrules --load >/dev/null
says key=clock auditctl -l
says key=burst auditctl -l
auditctl -m "before the node existed"

custos-admin init --period 4s --timeout 3900ms --fanout 2 --replicas 2
systemctl start custos-collector
install -m 600 /var/lib/custos-admin/fleet.toml /root/fleet.toml
custos-node init --fleet /root/fleet.toml
eventually systemctl --quiet is-active custos-node

cat >/etc/systemd/system/peer@.service <<'UNIT'
[Unit]
# The peers stand for other hosts, so they outlast the node at a shutdown.
Before=custos-node.service
After=custos-collector.service
[Service]
Type=notify
ExecStart=/usr/local/bin/peer-node run --dir /srv/peer%i
Group=custos
[Install]
WantedBy=multi-user.target
UNIT
cp /usr/bin/custos-node /usr/local/bin/peer-node
for peer in 2 3 4; do
    custos-node init --dir /srv/peer$peer --name peer-$peer --listen 127.0.0.1:740$peer --fleet /root/fleet.toml 2>/dev/null
done
mv /var/lib/custos-admin/fleet.key /root/offline.key
chown root: /root/offline.key
custos-admin enrol --key /root/offline.key /var/lib/custos/enrol.json /srv/peer*
systemctl --quiet enable --now peer@{2,3,4}
eventually status_is .enrolled
eventually has_sealed audit "before the node existed"
equal "$(find /var/lib/custos /var/lib/custos-admin -user root -not -name lost+found)" ""
custos-node check
