# shellcheck shell=bash
# The follower and the archiver work in their domain.
# shellcheck source=crates/dev/system-test/rpms/selinux-helpers.sh
. /job/selinux-helpers.sh

install -m 644 /var/lib/custos-admin/fleet.toml /etc/custos/fleet.toml
runuser -u custos-reader -- custos-reconstruct init --dir /var/lib/custos-reader --name outlet --fleet /etc/custos/fleet.toml
custos-admin enrol /var/lib/custos-reader/enrol.json 2>/dev/null
echo 'OPTIONS=--skip-history --timeout 30s' >/etc/custos/follow-siem.env
echo 'OPTIONS=--to /var/lib/custos-archive --timeout 30s --every 10s' >/etc/custos/archive.env
systemctl start custos-follow@siem custos-archive
runs_as custos-follow@siem custos_reader_t
runs_as custos-archive custos_reader_t

eventually flows_to /var/log/custos-follow/siem.jsonl
eventually test -e /var/lib/custos-archive/index/0000000001
systemctl stop custos-follow@siem custos-archive
has_no_denials
