#!/bin/bash
# Builds a Debian bookworm guest with systemd and auditd: DIR/{rootfs.img,vmlinuz,initrd.img}.
# usage: build-guest.sh DIR [FURTHER,PACKAGES]
# It needs root, mmdebstrap and mke2fs. mmdebstrap keeps daemons from starting, and the private PID namespace keeps
# anything in the tree from controlling this machine's audit subsystem.
set -euo pipefail
guest=${1:?usage: build-guest.sh DIR}
tree=$guest/tree
# A guest is used again for as long as its recipe stays the same.
recipe=$(cat "$0" && echo "${2:-}")
[ "$recipe" != "$(cat "$guest/recipe" 2>/dev/null)" ] || exit 0
[ "$(id -u)" = 0 ] || { echo "building the guest takes root" >&2 && exit 1; }
rm -rf --one-file-system "$tree" "$guest"/{recipe,rootfs.img}
mkdir -p "$guest"

packages=linux-image-cloud-amd64,systemd,systemd-sysv,udev,dbus,kmod,zstd,procps,auditd
packages+=,iproute2,openssh-client,openssh-server,sudo
packages+=,apache2-utils,nginx-light,openssl,redis-server
packages+=,jq,logrotate,rsyslog,systemd-journal-remote,libtss2-esys-3.0.2-0,libtss2-mu0,libtss2-rc0,libtss2-tcti-device0
packages+=${2:+,$2}
unshare --mount --pid --kill-child --mount-proc mmdebstrap --mode=root --variant=apt --include="$packages" bookworm "$tree"

# Nothing of the build machine may stay in the guest.
echo web-1 >"$tree/etc/hostname"
echo '127.0.0.1 localhost web-1' >"$tree/etc/hosts"
sed -i 's/ root@.*//' "$tree"/etc/ssh/ssh_host_*.pub
: >"$tree/etc/resolv.conf"
: >"$tree/etc/apt/sources.list"
echo '/dev/vda / ext4 defaults 0 0' >"$tree/etc/fstab"

# The jobs that need these servers start them.
rm "$tree"/etc/systemd/system/multi-user.target.wants/{nginx,redis-server,rsyslog,ssh}.service
ln -s /dev/null "$tree/etc/systemd/system/syslog.socket"

# At each boot this runs job.sh from the tar on /dev/vdb. Unless the job asks for a reboot with status 75, /out then
# goes back as a tar on /dev/vdc.
cat >"$tree/usr/local/sbin/run-job" <<'JOB'
#!/bin/sh
mkdir -p /job /out && cd /job && tar xf /dev/vdb --no-same-owner
bash ./job.sh >/dev/ttyS1 2>&1
status=$?
[ $status = 75 ] && exec systemctl reboot
echo $status >/out/status
journalctl --no-pager _TRANSPORT=stdout _TRANSPORT=syslog + _PID=1 >/out/journal
tar cf /dev/vdc -C /out . && sync
systemctl poweroff -ff
JOB
chmod +x "$tree/usr/local/sbin/run-job"
cat >"$tree/etc/systemd/system/job.service" <<'UNIT'
[Unit]
Description=Run the test job
After=multi-user.target
[Service]
ExecStart=/usr/local/sbin/run-job
UNIT
ln -s ../job.service "$tree/etc/systemd/system/multi-user.target.wants/"

# With a policy among its packages, the guest enforces SELinux. Its job then runs as root does after a login.
: >"$guest/kernel-arguments"
if [ -d "$tree/etc/selinux/default" ]; then
    echo security=selinux enforcing=1 >"$guest/kernel-arguments"
    echo SELinuxContext=unconfined_u:unconfined_r:unconfined_t:s0-s0:c0.c1023 >>"$tree/etc/systemd/system/job.service"
    unshare --mount --pid --kill-child --mount-proc --root "$tree" setfiles -m -F -e /proc /etc/selinux/default/contexts/files/file_contexts /
fi

cp "$tree"/boot/vmlinuz-* "$guest/vmlinuz"
cp "$tree"/boot/initrd.img-* "$guest/initrd.img"
mke2fs -q -t ext4 -d "$tree" "$guest/rootfs.img" 3G
rm -rf --one-file-system "$tree"
echo "$recipe" >"$guest/recipe"
