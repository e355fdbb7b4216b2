#!/bin/bash
# Five guests share a network, and root may log in from any to any. `admin` follows the guides, and then ends the others.
# shellcheck source=crates/dev/system-test/job/helpers.sh
. /job/helpers.sh
host=$(cat /job/host)
nodes=(web-1 web-2 db-1 db-2)

join_network "$host" '10.0.0.1 admin' '10.0.0.2 web-1' '10.0.0.3 web-2' '10.0.0.4 db-1' '10.0.0.5 db-2'
# All are copies of one disk.
rm /etc/machine-id
systemd-machine-id-setup 2>/dev/null
systemctl restart systemd-journald

install -D -m 600 /etc/ssh/ssh_host_ed25519_key /root/.ssh/id_ed25519
cp /etc/ssh/ssh_host_ed25519_key.pub /root/.ssh/authorized_keys
printf '%s\n' 'ControlMaster auto' 'ControlPath /run/ssh-%h' 'ControlPersist 1h' >/root/.ssh/config
ln /job/{old,new}/custos-{node,admin,reconstruct}_*.deb /root
mkfifo /run/done
systemctl start ssh
if [ "$host" != admin ]; then
    read -r </run/done
    exit
fi

mkdir /media/backup
mount /dev/vdd /media/backup
systemctl unmask syslog.socket

end_nodes() {
    for node in "${nodes[@]}"; do
        ssh -n "$node" 'echo >/run/done' || true
    done
}
trap end_nodes EXIT
for node in admin "${nodes[@]}"; do
    eventually ssh -n -o ConnectTimeout=10 "$node" true
done
for guide in /job/guides/[0-9]*.md; do
    echo "-- $(basename "$guide") (at $SECONDS s)"
    bash /job/follow.sh "$guide" "${nodes[@]}"
done
echo "-- passed"
