# shellcheck shell=bash
# The units are valid and sandboxed.

for unit in custos-node custos-collector custos-adaptive; do
    systemd-analyze security --no-pager --threshold=20 $unit.service | tail -n 1
done
equal "$(systemd-analyze verify --man=no /lib/systemd/system/custos-* 2>&1)" ""

# With the drop-in for SGX, the node's sandbox opens for the enclave's device, and for no other. The TPM's two stand in.
units=/run/systemd/system
sed '/^Exec/d; /^Restart/d; s/^Type=.*/Type=oneshot/; /^\(State\|Runtime\)Directory/d' /lib/systemd/system/custos-node.service >$units/probe.service
mkdir $units/probe.service.d
may_open() {
    printf '[Service]\nExecStart=/bin/sh -c ": <>%s"\n' "$1" >$units/probe.service.d/open.conf
    systemctl daemon-reload
    systemctl start probe 2>/dev/null
}
cp -a /dev/tpmrm0 /dev/sgx_enclave
cp -a /dev/tpm0 /dev/other
chown root:sgx /dev/{sgx_enclave,other}
chmod 660 /dev/{sgx_enclave,other}
fails may_open /dev/sgx_enclave
cp /usr/share/custos/systemd/sgx.conf $units/probe.service.d
fails may_open /dev/other
may_open /dev/sgx_enclave
equal "$(systemctl show --property=MemoryDenyWriteExecute --value probe)" no
rm -r $units/probe.service* /dev/{sgx_enclave,other}
