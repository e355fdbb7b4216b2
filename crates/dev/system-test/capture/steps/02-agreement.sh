# shellcheck shell=bash
# On one workload, capture and auditd record the same calls, and `ausearch` reads both.
# shellcheck source=crates/dev/system-test/capture/capture-helpers.sh
. /job/capture-helpers.sh

capture_with '[only]' 'users = ["worker"]'
calls=$(grep --only-matching --max-count=1 -- '-S read[^ ]*' /usr/share/custos/audit/paper.rules)
# shellcheck disable=SC2086 # a flag and its value
auditctl -a always,exit -F arch=b64 $calls -F uid=2000
work_in usual usual
auditctl -D >/dev/null
catch_up
mv sealed.tmp audit.log
keep_recent audit.log
fetch_capture
mv sealed.tmp capture.log
cp audit.log capture.log /out

# All fields but the count of PATH records, since capture has none for a file's folder. Each process keeps its order.
calls_in() {
    sed -n 's/^type=SYSCALL [^ ]* \(.*\) items=[0-9]*\( .* uid=2000 .* exe="[^"]*"\) .*/\1\2/p' "$1" |
        sed 's/\(.* pid=\([0-9]*\) .*\)/\2 \1/' | sort --stable --numeric-sort --key=1,1
}
diff <(calls_in audit.log) <(calls_in capture.log)
equal "$(calls_in capture.log | grep --only-matching 'syscall=[0-9]*' | sort -u | wc -l)" 44
echo "$(calls_in capture.log | wc -l) calls agree with auditd's, field for field"

for kind in EXECVE SOCKADDR; do
    details_in() { ausearch --input "$1" --uid 2000 --raw | sed -n "s/^type=$kind [^ ]* \([^\x1d]*\).*/\1/p"; }
    diff <(details_in audit.log) <(details_in capture.log)
    test -n "$(details_in capture.log)"
done
files_in() {
    sql "SELECT syscall, action, path, success FROM files WHERE recent AND source = '$1' AND uid = 2000
         AND (path LIKE '/var/tmp/usual/%' OR path = '/etc/shadow') AND syscall NOT IN ('ftruncate', 'fchmod') ORDER BY 1, 2, 3"
}
diff <(files_in audit) <(files_in capture)
equal "$(files_in capture | wc -l)" 17

equal "$(ausearch --input capture.log --debug --raw 2>&1 >/dev/null)" ""
equal "$(ausearch --input capture.log --raw | wc -l)" "$(wc -l <capture.log)"
says 'syscall=rename success=yes' ausearch --input capture.log --file '/var/tmp/usual/with space' --interpret
says 'laddr=127.0.0.1 lport=4001 }' ausearch --input capture.log --syscall connect --executable /job/workload --interpret
says 'exit=EACCES' ausearch --input capture.log --success no --uid 2000 --interpret
