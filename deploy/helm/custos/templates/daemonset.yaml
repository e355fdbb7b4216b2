apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "custos.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "custos.labels" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "custos.labels" . | nindent 8 }}
      annotations:
        # A change of the settings restarts the nodes.
        checksum/settings: {{ include "custos.settings" . | sha256sum | quote }}
    spec:
      # The roster has one address for each node, and a pod's own would change.
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      automountServiceAccountToken: false
      # A node hands its last block to its peers before it ends.
      terminationGracePeriodSeconds: 90
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      initContainers:
        # On a machine that has joined before, it changes nothing, and the token may have expired.
        - name: join
          {{- include "custos.container" . | nindent 10 }}
          command:
            - custos-node
            - init
            - --fleet=/etc/custos/fleet/fleet.toml
            - --token=/etc/custos/token/token
            - --name=$(MACHINE_NAME)
            {{- if .Values.ipv6 }}
            - --listen=[::]:{{ .Values.port }}
            - --advertise=[$(MACHINE_ADDRESS)]:{{ .Values.port }}
            {{- else }}
            - --listen=0.0.0.0:{{ .Values.port }}
            - --advertise=$(MACHINE_ADDRESS):{{ .Values.port }}
            {{- end }}
          env:
            - { name: MACHINE_NAME, valueFrom: { fieldRef: { fieldPath: spec.nodeName } } }
            - { name: MACHINE_ADDRESS, valueFrom: { fieldRef: { fieldPath: status.hostIP } } }
          volumeMounts:
            {{- include "custos.mounts" . | nindent 12 }}
            - { name: fleet, mountPath: /etc/custos/fleet, readOnly: true }
            - { name: token, mountPath: /etc/custos/token, readOnly: true }
      containers:
        - name: node
          {{- include "custos.container" . | nindent 10 }}
          command: [custos-node, run]
          ports:
            - { name: mesh, containerPort: {{ .Values.port }} }
          readinessProbe:
            tcpSocket: { port: mesh }
          volumeMounts:
            {{- include "custos.mounts" . | nindent 12 }}
            # The files in containers/ are links into pods/.
            - { name: logs, mountPath: /var/log, readOnly: true }
      volumes:
        - { name: state, hostPath: { path: {{ .Values.stateDir | quote }}, type: DirectoryOrCreate } }
        - { name: logs, hostPath: { path: /var/log, type: Directory } }
        - { name: machine-id, hostPath: { path: /etc/machine-id, type: File } }
        - { name: settings, configMap: { name: {{ .Release.Name }}-settings } }
        - { name: fleet, configMap: { name: {{ .Release.Name }}-fleet } }
        - { name: token, secret: { secretName: {{ .Values.tokenSecret | quote }}, defaultMode: 256 } }
