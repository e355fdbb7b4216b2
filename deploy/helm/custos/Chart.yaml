apiVersion: v2
name: custos
description: A Custos node on each machine of a cluster, which seals the containers' logs
type: application
version: 0.2.0
appVersion: 0.2.0
