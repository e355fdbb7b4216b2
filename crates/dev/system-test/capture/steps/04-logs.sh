# shellcheck shell=bash
# A line that is written to a log and erased at once is sealed, and can be a vital sign.
# shellcheck source=crates/dev/system-test/capture/capture-helpers.sh
. /job/capture-helpers.sh

mkdir -p /var/log/app
capture_with 'calls = []' 'logs = ["/var/log/app"]'
/job/workload log /var/log/app/app.log
/job/workload log /var/log/app.log
signs=$(custos-node status --json | jq '.vital_signs["root-gain"].records')
echo 'su[1]: pam_unix(su:session): session opened for user root' >/var/log/app/auth.log
unshare --user --map-root-user --mount sh -c 'printf unshared >>/var/log/app/auth.log'
rm /var/log/app/auth.log
fetch_capture
sql "SELECT text FROM log_writes WHERE recent AND path = '/var/log/app/app.log' ORDER BY number" | sed 's/\\n//g' | tr -d '"\n' >taken
equal "$(tr -d x <taken) $(tr -cd x <taken | wc -c)" "by writeby writevby ring 100000"
equal "$(grep --count /var/log/app.log\" sealed.tmp)" 1
equal "$(sql 'SELECT text FROM log_writes WHERE recent AND userns')" unshared
says 'session opened for user root' ausearch --input sealed.tmp --message TRUSTED_APP --interpret
status_is ".vital_signs[\"root-gain\"].records > $signs"
