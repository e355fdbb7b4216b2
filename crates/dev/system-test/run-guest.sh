#!/bin/bash
# Boots a throw-away copy of the guest, runs JOBDIR/job.sh in it as root, and exits with that script's status, or with
# 125 if it never ended. The guest has an emulated TPM, a small empty disk as /dev/vdd, and no network unless given one.
# MEMORY names a file of 16 MiB that it shares as an ivshmem device.
# usage: [LIMIT=seconds] [MEMORY=file] [THREAD=multi] run-guest.sh GUESTDIR JOBDIR OUTDIR [QEMU-ARGUMENT...]
set -euo pipefail
guest=$1 job=$2 out=$3
scratch=$(mktemp -d)
rm -rf "$out" && mkdir -p "$out"
tar chf "$scratch/in.tar" -C "$job" .
truncate -s 1G "$scratch/out.tar"
mke2fs -q -t ext4 "$scratch/small.img" 400M >/dev/null

swtpm socket --tpm2 --tpmstate "dir=$scratch" --ctrl "type=unixio,path=$scratch/tpm" --daemon --pid "file=$scratch/pid"
tpm=$(cat "$scratch/pid")
trap 'kill "$tpm" 2>/dev/null || true; rm -rf "$scratch"' EXIT

disks=()
for disk in "$guest/rootfs.img,snapshot=on" "$scratch/in.tar,readonly=on" "$scratch/out.tar" "$scratch/small.img,cache=unsafe"; do
    disks+=(-drive "file=$disk,format=raw,if=none,id=d${#disks[@]}" -device "virtio-blk-pci,drive=d${#disks[@]}")
done
shared=()
if [ -n "${MEMORY:-}" ]; then
    shared=(-object "memory-backend-file,id=syslog,share=on,size=16M,mem-path=$MEMORY" -device "ivshmem-plain,memdev=syslog")
fi
# These defend against a real CPU's faults, and only slow an emulated one.
faster="mitigations=off tsc=reliable"
# At random addresses, QEMU translates a program anew each time that it starts.
faster+=" norandmaps"
# With a thread for each CPU, QEMU 7.2 can keep the translation of a breakpoint that the kernel has set and removed while
# patching itself, as for a probe. The guest then hangs. Only measurements take that risk.
accelerator=tcg,thread=${THREAD:-single}
timeout --foreground "${LIMIT:-1500}" qemu-system-x86_64 -accel "$accelerator" -cpu qemu64 -M q35 -smp 2 -m 1536 \
    -nodefaults -nic none -display none -serial "file:$out/console.log" -serial stdio \
    -kernel "$guest/vmlinuz" -initrd "$guest/initrd.img" \
    -append "root=/dev/vda rw console=ttyS0 quiet audit=1 audit_backlog_limit=8192 systemd.unit=multi-user.target $faster $(<"$guest/kernel-arguments")" \
    -chardev "socket,id=tpm,path=$scratch/tpm" -tpmdev emulator,id=tpm,chardev=tpm -device tpm-tis,tpmdev=tpm \
    -device virtio-rng-pci "${disks[@]}" "${shared[@]}" "${@:4}" </dev/null | sed --unbuffered 's/\r$//' || echo "qemu failed, or ran out of time" >&2

tar xf "$scratch/out.tar" --no-same-owner -C "$out"
if [ ! -f "$out/status" ]; then
    tail -n 20 "$out/console.log" >&2
    exit 125
fi
exit "$(cat "$out/status")"
