#!/bin/bash
# The demo runs from the image's files alone, under emulation if they are for another CPU.
# shellcheck source=crates/dev/install-test/helpers.sh
. "$(dirname "$0")/helpers.sh"

if [ "$cpu" != "$(uname -m)" ]; then
    # Since Linux 6.7 a user namespace has its own list of emulators.
    mkdir emulators
    mount -t binfmt_misc none emulators
    sed "s|:/usr/|:$helpers/usr/|" "$helpers/usr/lib/binfmt.d/qemu-$cpu.conf" >emulators/register
fi
unpack_image root
env --ignore-environment PATH=/usr/bin "$(command -v chroot)" root custos-admin demo
