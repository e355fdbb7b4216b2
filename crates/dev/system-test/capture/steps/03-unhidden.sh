# shellcheck shell=bash
# Neither a race, io_uring, a link nor a 32-bit call hides a file or an address. Filters leave out what they name.
# shellcheck source=crates/dev/system-test/capture/capture-helpers.sh
. /job/capture-helpers.sh

# From here on, auditd has no part in it.
auditctl --signal TERM
auditctl -e 0 >/dev/null

capture_with '[only]' 'users = ["worker"]'
work_in hidden hidden >opened
fetch_capture
sed -n 's/^type=PATH.* name="\(.*race-.\)" inode=\([0-9]*\) .*/\2 \1/p' sealed.tmp >recorded
diff opened <(cut -d' ' -f1 recorded)
diff <(sort -u recorded) <(stat --format='%i %n' /var/tmp/hidden/race-? | sort)
equal "$(sql "SELECT syscall, action, path FROM files WHERE recent AND uid = 2000 AND success AND path NOT LIKE '%race-_'
              AND action != 'execute' AND syscall != 'symlink' ORDER BY number" | xargs)" \
    "openat,create,/var/tmp/hidden/by-ring unlinkat,delete,/var/tmp/hidden/by-ring openat,read,/etc/hostname creat,create,/var/tmp/hidden/by-32-bits"
# The second sendmmsg begins no flow.
equal "$(sql 'SELECT DISTINCT syscall, address, port FROM connections WHERE recent AND uid = 2000 ORDER BY address' | xargs)" \
    "connect,127.0.0.3,4003 sendmmsg,127.0.0.4,53 sendmmsg,127.0.0.5,53 sendmmsg,127.0.0.6,53"
equal "$(grep --count '^type=SYSCALL.* syscall=307 ' sealed.tmp)" 3

container=docker-$(printf 'c0ffee12%.0s' 1 2 3 4 5 6 7 8).scope
mkdir -p "/sys/fs/cgroup/wanted/$container" /sys/fs/cgroup/wanted/noisy /var/tmp/noisy/but
in_cgroup() { (echo 0 >"/sys/fs/cgroup/$1/cgroup.procs" && exec "${@:2}"); }
capture_with 'calls = ["openat"]' '[only]' 'cgroups = ["/wanted"]' 'paths = ["/var/tmp", "/var/tmp/noisy/but"]' \
    '[ignore]' 'cgroups = ["/wanted/noisy"]' 'paths = ["/var/tmp/noisy"]' 'users = ["worker"]'
in_cgroup "wanted/$container" unshare --pid --fork touch /var/tmp/seen-1 /var/tmp/noisy/{unseen,but/seen-2} /tmp/unseen
in_cgroup wanted/noisy touch /var/tmp/unseen
in_cgroup wanted setpriv --reuid=2000 touch /var/tmp/unseen-user
touch /var/tmp/unseen
# A user cannot have a folder ignored by mounting it under such a name.
in_cgroup wanted unshare --user --map-root-user --mount sh -c 'mount --bind /tmp /var/tmp/noisy && touch /var/tmp/noisy/seen-3'
fetch_capture
equal "$(sql "SELECT path FROM files WHERE recent AND path LIKE '%seen%' ORDER BY number" | xargs)" \
    "/var/tmp/seen-1 /var/tmp/noisy/but/seen-2 /var/tmp/noisy/seen-3"
says ' container="c0ffee12c0ff"' grep 'syscall=257 .*comm="touch"' sealed.tmp

# The node and the helper are left out, but not another program of their name and their user.
capture_with 'calls = ["all"]' '[only]' 'users = ["custos"]'
setpriv --reuid=custos --regid=custos --clear-groups custos-node --version
fetch_capture
equal "$(grep --count " pid=$(node_pid) " sealed.tmp || true)" 0
says 'exe="/usr/bin/custos-node"' grep 'syscall=1 ' sealed.tmp
