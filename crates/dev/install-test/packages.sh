#!/bin/bash
# The RPMs go into a root whole, need no glibc after 2.28, and have audit rules for their CPU.
# shellcheck source=crates/dev/install-test/helpers.sh
. "$(dirname "$0")/helpers.sh"

# This root has no shell and no glibc. The guest runs the scripts.
rpm --root "$work/root" --install --nodeps --noscripts --ignorearch --force-debian "$dist"/*.rpm
rpm --root "$work/root" --verify --all --nodeps --noscripts
[ "$(rpm --root "$work/root" --query --all --queryformat '%{ARCH}\n' | uniq --count | xargs)" = "8 $cpu" ]
ls root/usr/lib/systemd/system/custos-node.service root/usr/share/man/man1/custos-node-init.1.gz >/dev/null
[ "$(rpm --root "$work/root" --query --configfiles custos-node)" = /etc/audit/plugins.d/custos.conf ]

for program in root/usr/bin/* root/usr/lib/custos/*.so; do
    newest=$(readelf --version-info "$program" | grep -oE 'GLIBC_[0-9.]+' | sort --version-sort | tail -n 1)
    printf '%s\n' "$newest" GLIBC_2.28 | sort --version-sort --check
done

dpkg-deb --extract "$dist"/custos-node_*.deb debian
cmp {root,debian}/usr/bin/custos-node
diff --recursive {root,debian}/usr/share/custos/audit

calls=$(grep -hoP '^-a .*arch=b64 -S \K\S+' root/usr/share/custos/audit/*.rules | tr , '\n' | sort --unique)
for call in $calls; do
    ausyscall "$cpu" "$call" --exact >/dev/null
done
echo "8 RPMs are whole, and auditd knows all $(wc -w <<<"$calls") calls of the rules for $cpu"
