# shellcheck shell=bash
# The follower and the archiver run under their units, set up as their guides say.

install -m 644 /var/lib/custos-admin/fleet.toml /tmp/fleet.toml
runuser -u custos-reader -- custos-reconstruct init --dir /var/lib/custos-reader --name outlet --fleet /tmp/fleet.toml
cp /var/lib/custos-reader/enrol.json /tmp/outlet.json
chmod 644 /tmp/outlet.json
custos-admin enrol /tmp/outlet.json --key /root/offline.key
echo 'OPTIONS=--skip-history --timeout 30s --output /var/log/custos-follow/all.jsonl' >/etc/custos/follow-siem.env
echo 'OPTIONS=--to /var/lib/custos-archive --timeout 30s --every 10s' >/etc/custos/archive.env
systemctl start custos-follow@siem custos-archive
for unit in custos-follow@siem custos-archive; do
    systemd-analyze security --no-pager --threshold=20 $unit.service | tail -n 1
done

eventually flows_to /var/log/custos-follow/all.jsonl
eventually test -e /var/lib/custos-archive/index/0000000001
equal "$(systemctl show --property=NRestarts --value custos-follow@siem custos-archive | xargs)" "0 0"
systemctl stop custos-follow@siem custos-archive
fails systemctl --quiet is-failed custos-follow@siem custos-archive
says VERIFIED custos-reconstruct archive --dir /var/lib/custos-reader --to /var/lib/custos-archive --verify
