{{- define "custos.labels" -}}
app.kubernetes.io/name: custos
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* Only root may read the containers' logs. As their owner it needs no capability. */}}
{{- define "custos.container" -}}
{{- $repository := required "set image.repository to where you have pushed the image" .Values.image.repository -}}
image: {{ printf "%s:%s" $repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
resources: {{ toJson .Values.resources }}
securityContext:
  runAsUser: 0
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: { drop: [ALL] }
  seccompProfile: { type: RuntimeDefault }
{{- end }}

{{- define "custos.mounts" -}}
- { name: state, mountPath: /var/lib/custos }
- { name: settings, mountPath: /etc/custos/conf.d, readOnly: true }
- { name: machine-id, mountPath: /etc/machine-id, readOnly: true }
{{- end }}

{{- define "custos.settings" -}}
[sources.containers]
kind = "file"
paths = ["/var/log/containers/*.log"]
exclude = {{ toJson .Values.exclude }}
{{- end }}
