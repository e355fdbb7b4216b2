apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-fleet
  labels: {{- include "custos.labels" . | nindent 4 }}
data:
  fleet.toml: {{ required "give the fleet's public file with --set-file fleet=fleet.toml" .Values.fleet | toJson }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-settings
  labels: {{- include "custos.labels" . | nindent 4 }}
data:
  containers.toml: {{ include "custos.settings" . | toJson }}
