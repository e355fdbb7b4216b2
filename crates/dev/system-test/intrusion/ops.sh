# shellcheck shell=bash
# Sets the fleet up, plays the intrusion among routine work, and fetches the case into /out.
servers=(web-1 app-1 db-1)

printf '#!/bin/sh\necho only-for-this-test\n' >/tmp/password
chmod +x /tmp/password
export SSH_ASKPASS=/tmp/password SSH_ASKPASS_REQUIRE=force

on_all() {
    local server jobs=()
    for server in "${servers[@]}"; do
        "$1" "$server" &
        jobs+=($!)
    done
    for job in "${jobs[@]}"; do
        wait "$job"
    done
}

prepare() {
    eventually ssh -n -o ConnectTimeout=10 "$1" true || eventually ssh -n -o ConnectTimeout=10 "$1" true
    tar -c -C /root .ssh fleet.toml | ssh "$1" 'tar -x -C /root && for user in deploy alice; do
        cp -r /root/.ssh /home/$user/ && chown -R $user: /home/$user/.ssh; done'
    ssh -n "$1" custos-node init --fleet /root/fleet.toml --advertise "$(getent hosts "$1" | cut -d' ' -f1):7401" 2>/dev/null
    ssh -n "$1" cat /var/lib/custos/enrol.json >"/tmp/$1.json"
}

load_rules() {
    ssh -n "$1" augenrules --load >/dev/null
}

release() {
    ssh -n "$1" 'echo >/run/done' || true
}

dpkg --install /job/old/custos-{admin,reconstruct}_*.deb >/dev/null
custos-admin init --period 4s --timeout 3900ms --fanout 2 --replicas 2 --advertise 10.0.0.5:7400 >/dev/null
systemctl start custos-collector
install -m 644 /var/lib/custos-admin/fleet.toml /root/fleet.toml
ssh-keygen -q -t ed25519 -N '' -f /root/.ssh/id_ed25519
cp /root/.ssh/id_ed25519.pub /root/.ssh/authorized_keys
trap 'on_all release' EXIT
on_all prepare
custos-admin enrol /tmp/*-1.json
on_all load_rules
echo "-- the fleet is up (at $SECONDS s)"

# app-1 runs a hook whenever it is told to, under no login.
ssh app-1 bash -s <<'SETUP'
printf '#!/bin/sh\n/bin/echo routine-hook\n' | install --owner deploy /dev/stdin /srv/app/backup.sh
mkfifo /run/backup
systemd-run --quiet --uid deploy --unit backup bash -c 'while read -r </run/backup; do /srv/app/backup.sh; done'
echo >/run/backup
SETUP

# Each routine session has a name, which it says on every host that it reaches. So a test can tell a false hop. Many
# have the intruder's user, way and command line.
routine() {
    local user=$1 first=$2 second=$3 round
    for round in {1..8}; do
        local name="routine-$first-$user-$round"
        local work="/bin/echo $name; echo $name >/tmp/$name; rm /tmp/$name"
        if ((round % 2)); then
            ssh -n "$user@$first" "$work; echo '$work' | ssh $user@$second bash -s"
        else
            ssh -n -tt "$user@$first" "$work; ssh -n $second '$work'"
        fi
    done >/dev/null
}
routines=()
for way in 'deploy web-1 app-1' 'alice web-1 app-1' 'deploy app-1 db-1' 'alice db-1 web-1'; do
    # shellcheck disable=SC2086 # It has three words.
    routine $way &
    routines+=($!)
done

# On db-1: take the data, wait for the word, and wipe the logs and the node.
cat >/tmp/on-db <<'SCRIPT'
cp /srv/db/customers /tmp/.loot
gzip /tmp/.loot
mkfifo /tmp/.go /tmp/.never
read -r </tmp/.go
sudo bash -c 'read -rt 8 <>/tmp/.never
    node=$(systemctl show --property=MainPID --value custos-node)
    rm -rf /var/log/*
    read -rt 25 <>/tmp/.never
    rm /tmp/.loot.gz
    read -rt 15 <>/tmp/.never
    kill -STOP $node
    rm -rf /var/lib/custos/*'
SCRIPT
# On app-1: plant that in the hook, and leave.
cat >/tmp/on-app <<SCRIPT
cat >/srv/app/.new <<'HOOK'
#!/bin/sh
ssh deploy@db-1 bash -s <<'INNER'
$(cat /tmp/on-db)
INNER
HOOK
chmod +x /srv/app/.new
mv /srv/app/.new /srv/app/backup.sh
SCRIPT

intruder=(ssh -b 203.0.113.7 -o PubkeyAuthentication=no -o NumberOfPasswordPrompts=1)
eventually ssh -n web-1 grep -q alice /var/log/auth.log
for guess in admin alice; do
    fails "${intruder[@]}" -n "$guess@web-1" true 2>/dev/null
done
"${intruder[@]}" deploy@web-1 'id; cat >/tmp/.x; ssh deploy@app-1 bash -s </tmp/.x; rm /tmp/.x
    sudo sed -i /203.0.113.7/d /var/log/auth.log' </tmp/on-app
# From here on, app-1 gives out the process ids again that the intruder and the others have had.
ssh -n app-1 'echo 480 >/proc/sys/kernel/ns_last_pid; echo >/run/backup'
for job in "${routines[@]}"; do
    wait "$job"
done
echo "-- the routine work is done (at $SECONDS s)"
eventually ssh -n db-1 test -p /tmp/.go
ssh -n db-1 'sysctl -q fs.protected_fifos=0; echo >/tmp/.go'

# Asking db-1 by ssh would put a record after the intruder's last.
is_silent() {
    { custos-admin alerts --json || true; } | jq --exit-status 'select(.node == "db-1" and .kind == "unresponsive")' &&
        { custos-reconstruct fetch --node db-1 --timeout 5s --source audit --output /tmp/db-1.log || true; } &&
        grep --quiet 'name="/tmp/.loot.gz".*DELETE' /tmp/db-1.log
}
eventually is_silent

custos-reconstruct fetch --all --timeout 20s --case case || [ $? = 1 ]
rm -f case/.[a-z]*
cp /root/fleet.toml fleet.toml
mkdir logs
for log in web-1.audit web-1.auth app-1.audit db-1.audit db-1.auth; do
    custos-reconstruct fetch --node "${log%.*}" --source "${log#*.}" --timeout 20s --output "logs/$log" 2>/dev/null || [ $? = 1 ]
done
ssh -n web-1 cat /var/log/auth.log >logs/edited-auth.log
echo "-- passed (at $SECONDS s)"
