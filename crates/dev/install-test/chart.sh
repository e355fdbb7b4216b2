#!/bin/bash
# The rendered chart fits Kubernetes' schemas. Then its containers run from the image as it describes them, beside a
# collector, and a container's log has to come back. This script stands in for the kubelet; there is no cluster.
here=$(realpath "$(dirname "$0")")
# shellcheck source=crates/dev/install-test/helpers.sh
. "$here/helpers.sh"
chart=$here/../../../deploy/helm/custos

unpack_image tools
PATH=$work/tools/usr/bin:$PATH
custos-admin init --dir admin --listen 127.0.0.1:7400 --period 1s --timeout 900ms
custos-admin delegate --dir admin --names '*' --until 1d
custos-admin run --dir admin 2>collector.log &

values=(--set image.repository=registry.example.org/custos --set-file fleet=admin/fleet.toml --set 'exclude={*_noisy_*}')
helm lint --quiet --strict "$chart" "${values[@]}"
helm template logs "$chart" "${values[@]}" >rendered.yaml
helm template logs "$chart" "${values[@]}" --set ipv6=true >ipv6.yaml
kubernetes-validate --strict rendered.yaml ipv6.yaml

query() {
    yq --slurp --raw-output "$1" rendered.yaml
}
pod='.[] | select(.kind == "DaemonSet") | .spec.template.spec'

# The machine's own files are below machine/, and the cluster's objects below objects/.
mkdir -p machine/etc machine/var/log/{containers,pods/shop} objects/custos-token
echo 0123456789abcdef0123456789abcdef >machine/etc/machine-id
custos-admin token --dir admin --names '*' >objects/custos-token/token
query '.[] | select(.kind == "ConfigMap") | "\(.metadata.name) \(.data | keys[])"' | while read -r name file; do
    # The kubelet makes such links.
    mkdir -p "objects/$name/..data"
    query ".[] | select(.metadata.name == \"$name\") | .data[\"$file\"]" >"objects/$name/..data/$file"
    ln -s "..data/$file" "objects/$name/$file"
done

# Mounts the volumes of the first of the pod's $1 in a root of that name.
prepare() {
    unpack_image "$1"
    local mounts="$pod | .volumes as \$volumes | .$1[0].volumeMounts[] | . as \$mount | \$volumes[] | select(.name == \$mount.name)"
    local source='if .hostPath then "machine" + .hostPath.path else "objects/" + (.configMap.name // .secret.secretName) end'
    query "$mounts | [($source), \$mount.mountPath, if \$mount.readOnly then \"ro\" else \"rw\" end] | @tsv" |
        while read -r from to access; do
            if [ -f "$from" ]; then touch "$1$to"; else mkdir -p "$from" "$1$to"; fi
            mount --bind -o "$access" "$from" "$1$to"
        done
    mount --rbind "$1" "$1"
    mount -o remount,bind,ro "$1"
}

# Runs that container with no capability but the one to enter its root.
run() {
    local command
    # shellcheck disable=SC2016 # The kubelet expands these.
    mapfile -t command < <(query "$pod | .$1[0].command[]" | sed 's/$(MACHINE_NAME)/ip-10-0-0-1.internal/; s/$(MACHINE_ADDRESS)/127.0.0.1/')
    exec env --ignore-environment PATH=/usr/bin setpriv --bounding-set=-all,+sys_chroot --no-new-privs \
        "$(command -v chroot)" "$1" "${command[@]}"
}

prepare initContainers
prepare containers
(run initContainers)
# As at each later start of the pod, when the token is used up.
(run initContainers)
run containers &

for namespace in noisy shop; do
    echo "2027-01-01T00:00:00Z stdout F from $namespace" >"machine/var/log/pods/shop/$namespace.log"
    ln -s "/var/log/pods/shop/$namespace.log" "machine/var/log/containers/web_${namespace}_app.log"
done
until fetched=$(custos-reconstruct fetch --dir admin --node ip-10-0-0-1.internal --source containers 2>verdict) && [ "$fetched" ]; do
    ((SECONDS < 180)) || { cat verdict collector.log && false; }
    sleep 1
done
[ "$fetched" = "2027-01-01T00:00:00Z stdout F from shop" ]
echo "The chart's node has joined, and has sealed a container's log"
