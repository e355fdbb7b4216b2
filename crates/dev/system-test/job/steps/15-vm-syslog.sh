# shellcheck shell=bash
# Messages go to the VM's host too. `cargo xtask system-test` runs the node there, and checks it afterwards.

systemctl --quiet stop custos-node.socket custos-node.path custos-node.service
equal "$(stat --dereference --format='%G %a %s' /run/custos-syslog)" "custos-syslog 660 16777216"
printf 'module(load="imuxsock" SysSock.Use="off")\ninput(type="imuxsock" Socket="/run/rsyslog.sock" UseSysTimeStamp="on")\n' >rsyslog.conf
printf 'local3.* /var/log/chatter.log\nuser.* /var/log/user.log\n' >>rsyslog.conf
ln -sfn /run/rsyslog.sock /dev/log
rsyslogd -n -f "$PWD/rsyslog.conf" -i NONE &
daemon=$!
eventually test -S /run/rsyslog.sock
echo /usr/lib/custos/libcustos-syslog.so >/etc/ld.so.preload

/job/chatter socket 10000 1
eventually grep --quiet "message 9999 " /var/log/chatter.log
sed -e '101s/No such/Some such/' -e '5000d' -e '7001s/thread 0/thread 1/' /var/log/chatter.log >/out/chatter.log

# This user may not open the memory.
setpriv --reuid=2000 --regid=2000 --clear-groups /job/chatter socket 3 1
eventually grep --quiet "messages of chatter that did not reach the VM's host: 3" /var/log/user.log

kill $daemon
wait $daemon
/job/chatter socket 10000 1

# A program of the system's own, through PAM.
su --command=true root
