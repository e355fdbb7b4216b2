# shellcheck shell=bash
# What the scripts here share. Each gets a folder that `cargo xtask dist` has made, one with further programs, and
# namespaces of its own.
set -Eeuo pipefail
trap 'echo "FAILED at ${BASH_SOURCE[0]}:$LINENO: $BASH_COMMAND"' ERR

dist=$(realpath "$1")
helpers=$(realpath "$2")
PATH=$helpers/python/bin:$helpers/helm/bin:$helpers/usr/bin:$PATH:/usr/sbin
export LD_LIBRARY_PATH=$helpers/usr/lib/x86_64-linux-gnu
# shellcheck disable=SC2034
cpu=$(basename "$dist")
work=$(mktemp -d)
# All that is mounted below it goes with it.
mount -t tmpfs -o mode=755 none "$work"
trap 'cd / && umount --lazy "$work" && rmdir "$work"' EXIT
cd "$work"
ip link set lo up

# Makes the folder $1 with the image's files, and with what a container's runtime adds.
unpack_image() {
    mkdir "$1.layout"
    tar --extract --file "$dist"/*.oci.tar --directory "$1.layout"
    umoci --log error raw unpack --rootless --image "$1.layout:$(umoci ls --layout "$1.layout")" "$1"
    mkdir -p "$1"/{dev,proc}
    mount --rbind /dev "$1/dev"
    mount -t proc none "$1/proc"
}
