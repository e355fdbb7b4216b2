# shellcheck shell=bash
# A server with sshd, auditd and a node. It waits until `ops` has done.
host=$1

useradd --create-home --uid 1000 --shell /bin/bash deploy
useradd --create-home --uid 1001 --shell /bin/bash alice
printf '%s:only-for-this-test\n' root deploy | chpasswd --crypt-method SHA512
echo 'deploy ALL=(ALL) NOPASSWD: ALL' >/etc/sudoers.d/deploy
printf 'PermitRootLogin yes\nMaxStartups 100\n' >/etc/ssh/sshd_config.d/test.conf
install --directory --owner deploy /srv/app /srv/db
echo 'a customer' >/srv/db/customers

# The three differ in what they log, as real hosts do.
[ "$host" != db-1 ] || sed -i 's/^log_format.*/log_format = RAW/' /etc/audit/auditd.conf
sed -i 's/^q_depth.*/q_depth = 60000/' /etc/audit/auditd.conf
systemctl restart auditd
dpkg --install /job/old/custos-node_*.deb >/dev/null
mkdir -p /etc/custos/conf.d
if [ "$host" = app-1 ]; then
    printf '[sources.journal]\nkind = "journald"\nfrom = "now"\n' >/etc/custos/conf.d/logins.toml
else
    rm /etc/systemd/system/syslog.socket
    systemctl daemon-reload
    systemctl start rsyslog
    printf '[sources.auth]\nkind = "file"\npaths = ["/var/log/auth.log"]\n' >/etc/custos/conf.d/logins.toml
fi
cp /usr/share/custos/audit/baseline.rules /etc/audit/rules.d/50-custos-baseline.rules
cp /usr/share/custos/audit/trace.rules /etc/audit/rules.d/60-custos-trace.rules

mkfifo /run/done
systemctl start ssh
read -r </run/done
