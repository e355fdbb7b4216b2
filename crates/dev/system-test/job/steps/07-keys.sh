# shellcheck shell=bash
# The sealing key moves into the TPM, and a node on another machine id does not sign.

key=/var/lib/custos/state/sealing.key
credential=/etc/credstore.encrypted/custos-sealing-key
mkdir -p /etc/credstore.encrypted
head -c 32 /dev/urandom | systemd-creds encrypt --with-key=tpm2 --name=custos-sealing-key - $credential
says "is in the way" custos-node move-key
fails systemctl restart custos-node 2>/dev/null
eventually sh -c 'journalctl --unit=custos-node | grep "does not open this node"'
rm $credential
systemctl restart custos-node

# The unit does not look there, so the node comes back without a credential.
says "gives the node no credential" custos-node move-key --credstore /root/elsewhere
test -s $key
fails test -e /root/elsewhere/custos-sealing-key

custos-node move-key
fails test -e $key
says "a credential already" custos-node move-key

systemd-run --quiet --pipe --same-dir --property=LoadCredentialEncrypted=custos-sealing-key \
    custos-node init --dir spare --name spare --fleet /root/fleet.toml </dev/null 2>/dev/null
equal "$(cd spare/state && echo *.key)" transport.key

systemctl stop peer@4
echo 0123456789abcdef0123456789abcdef >other-id
on_a_clone() {
    unshare --mount sh -c 'mount --bind other-id /etc/machine-id && exec "$@"' - "$@"
}
state=$(cat /srv/peer4/state/sealed.* | md5sum)
says "will not sign here" on_a_clone custos-node run --dir /srv/peer4
equal "$(cat /srv/peer4/state/sealed.* | md5sum)" "$state"
on_a_clone custos-node adopt --dir /srv/peer4 2>/dev/null
on_a_clone custos-node check --dir /srv/peer4 >/dev/null
says "will not sign here" custos-node check --dir /srv/peer4
custos-node adopt --dir /srv/peer4 2>/dev/null
systemctl start peer@4
