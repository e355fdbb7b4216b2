image:
  # Where you have pushed the image that `cargo xtask dist` builds.
  repository: ""
  # The default is the chart's appVersion.
  tag: ""
  pullSecrets: []

# The text of the fleet's public file: --set-file fleet=fleet.toml
fleet: ""
# A Secret of yours, with a token from `custos-admin token` under the key `token`.
tokenSecret: custos-token

# Peers dial this port at the machine's own address.
port: 7401
# Whether that address is one of IPv6.
ipv6: false
# On the machine. It holds the node's keys and blocks, so it has to outlast the pod.
stateDir: /var/lib/custos-containers
# Patterns of files in /var/log/containers that are not sealed, such as "*_kube-system_*".
exclude: []

resources:
  requests:
    cpu: 20m
    memory: 64Mi
nodeSelector:
  kubernetes.io/os: linux
# Every machine has logs.
tolerations:
  - operator: Exists
