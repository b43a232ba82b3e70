{{- $self := list . "registry" }}
{{- $name := printf "%s-registry" (include "pdgate.name" .) }}
{{- $registry := .Values.registry }}
{{- $discovery := .Values.discovery }}
{{- if and $discovery.enabled (not (or $discovery.prefillSelector $discovery.decodeSelector $discovery.selector)) }}
{{- fail "discovery needs prefillSelector and decodeSelector, or selector" }}
{{- end }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
  labels: {{- include "pdgate.labels" $self | nindent 4 }}
spec:
  replicas: {{ $registry.replicas }}
  serviceName: {{ $name }}
  podManagementPolicy: Parallel
  # An update goes on only when the replica before has heard from every worker.
  minReadySeconds: 10
  selector:
    matchLabels: {{- include "pdgate.selector" $self | nindent 6 }}
  template:
    metadata:
      labels: {{- include "pdgate.labels" $self | nindent 8 }}
    spec:
      {{- include "pdgate.pod" (list . $registry) | nindent 6 }}
      {{- include "pdgate.spread" $self | nindent 6 }}
      automountServiceAccountToken: {{ $discovery.enabled }}
      {{- if $discovery.enabled }}
      serviceAccountName: {{ $name }}
      {{- end }}
      terminationGracePeriodSeconds: 10
      volumes: {{- include "pdgate.filesVolume" $self | nindent 8 }}
      containers:
        - name: registry
          image: {{ .Values.images.router | quote }}
          {{- include "pdgate.container" . | nindent 10 }}
          args:
            - bootstrap
            {{- include "pdgate.commonArgs" . | nindent 12 }}
            - --port=8990
            {{- if $registry.persistence.enabled }}
            - --state-file=/state/registry.json
            {{- end }}
            {{- if $discovery.enabled }}
            - --service-discovery
            - --service-discovery-namespace={{ $discovery.namespace | default .Release.Namespace }}
            - --service-discovery-port={{ $discovery.port }}
            {{- range $flag, $labels := dict "prefill-selector" $discovery.prefillSelector "decode-selector" $discovery.decodeSelector "selector" $discovery.selector }}
            {{- range $key, $value := $labels }}
            - --{{ $flag }}={{ $key }}={{ $value }}
            {{- end }}
            {{- end }}
            {{- end }}
            {{- include "pdgate.extraArgs" $registry.args | indent 12 }}
          env:
            {{- include "pdgate.filesEnv" $self | indent 12 }}
            {{- include "pdgate.items" $registry.env | indent 12 }}
          ports:
            - {name: http, containerPort: 8990}
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          resources: {{ toJson $registry.resources }}
          volumeMounts:
            - {name: secrets, mountPath: /etc/pdgate, readOnly: true}
          {{- if $registry.persistence.enabled }}
            - {name: state, mountPath: /state}
  volumeClaimTemplates:
    - metadata: {name: state}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $registry.persistence.storageClass }}
        storageClassName: {{ . | quote }}
        {{- end }}
        resources:
          requests: {storage: {{ $registry.persistence.size }}}
          {{- end }}
---
# Headless, since every node reports to every replica.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "pdgate.labels" $self | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "pdgate.selector" $self | nindent 4 }}
  ports:
    - {name: http, port: 8990, targetPort: http}
---
{{ include "pdgate.budget" $self }}
