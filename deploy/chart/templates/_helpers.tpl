{{- define "pdgate.name" -}}
{{- $name := contains "pdgate" .Release.Name | ternary .Release.Name (printf "%s-pdgate" .Release.Name) -}}
{{- $name | trunc 32 | trimSuffix "-" -}}
{{- end }}

{{- define "pdgate.release" -}}
app.kubernetes.io/name: pdgate
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* Takes (list $ component). */}}
{{- define "pdgate.selector" -}}
{{ include "pdgate.release" (first .) }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "pdgate.labels" -}}
{{ include "pdgate.selector" . }}
app.kubernetes.io/version: {{ (first .).Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- end }}

{{- define "pdgate.tokenSecret" -}}
{{ .Values.secrets.clusterToken | default (printf "%s-token" (include "pdgate.name" .)) }}
{{- end }}

{{/* Takes (list variable secret key). Gives nothing if no Secret is named. */}}
{{- define "pdgate.fromSecret" -}}
{{- if index . 1 -}}
- name: {{ index . 0 }}
  valueFrom:
    secretKeyRef: {name: {{ index . 1 | quote }}, key: {{ index . 2 }}}
{{- end }}
{{- end }}

{{/*
The Secrets that a component reads, by their variable. They are mounted as files, so that a change
needs no restart. This and the next two take (list $ component).
*/}}
{{- define "pdgate.files" -}}
{{- $secrets := (first .).Values.secrets -}}
PDGATE_CLUSTER_TOKEN_FILE: {secret: {{ include "pdgate.tokenSecret" (first .) | quote }}, key: token, path: cluster-token}
{{- if ne (last .) "worker" }}
PDGATE_READ_ONLY_TOKEN_FILE: {secret: {{ $secrets.readOnlyToken | default "" | quote }}, key: token, path: read-only-token}
PDGATE_WORKER_API_KEY_FILE: {secret: {{ $secrets.workerApiKey | default "" | quote }}, key: key, path: worker-api-key}
{{- end }}
{{- if eq (last .) "router" }}
PDGATE_API_KEY_FILE: {secret: {{ $secrets.apiKey | default "" | quote }}, key: key, path: api-key}
PDGATE_CONFIG: {secret: {{ $secrets.routerConfig | default "" | quote }}, key: config.yaml, path: config.yaml}
{{- end }}
{{- end }}

{{- define "pdgate.filesEnv" -}}
{{- range $variable, $file := include "pdgate.files" . | fromYaml }}
{{- if $file.secret }}
- {name: {{ $variable }}, value: /etc/pdgate/{{ $file.path }}}
{{- end }}
{{- end }}
{{- end }}

{{- define "pdgate.filesVolume" -}}
- name: secrets
  projected:
    defaultMode: 0440
    sources:
      {{- range include "pdgate.files" . | fromYaml }}
      {{- if .secret }}
      - secret: {name: {{ .secret | quote }}, items: [{key: {{ .key }}, path: {{ .path }}}]}
      {{- end }}
      {{- end }}
      {{- with eq (last .) "router" | ternary (first .).Values.secrets.routerTls "" }}
      - secret: {name: {{ . | quote }}, items: [{key: tls.crt, path: tls.crt}, {key: tls.key, path: tls.key}]}
      {{- end }}
{{- end }}

{{- define "pdgate.items" -}}
{{- range . }}
- {{ toJson . }}
{{- end }}
{{- end }}

{{- define "pdgate.traceArgs" -}}
{{- with .Values.tracesEndpoint }}
- --enable-trace
- {{ printf "--otlp-traces-endpoint=%s" . | quote }}
{{- end }}
{{- end }}

{{/*
The `replicas` line of a workload. Takes (list $ object replicas isAutoscaled), where the object has
apiVersion, kind and name. An autoscaled one keeps its present size: with the line left out, the
upgrade that turns autoscaling on would shrink it to one. Tools that only render get no line.
*/}}
{{- define "pdgate.replicas" -}}
{{- $object := index . 1 }}
{{- if not (index . 3) -}}
replicas: {{ index . 2 }}
{{- else }}
{{- with lookup $object.apiVersion $object.kind (first .).Release.Namespace $object.name -}}
replicas: {{ .spec.replicas }}
{{- end }}
{{- end }}
{{- end }}

{{- define "pdgate.commonArgs" -}}
- {{ printf "--host=%s" .Values.listenHost | quote }}
- --log-format={{ .Values.logFormat }}
{{- end }}

{{- define "pdgate.registryArgs" -}}
{{- $name := printf "%s-registry" (include "pdgate.name" .) }}
{{- range until (int .Values.registry.replicas) }}
- --registry=http://{{ $name }}-{{ . }}.{{ $name }}.{{ $.Release.Namespace }}.svc:8990
{{- end }}
{{- end }}

{{- define "pdgate.extraArgs" -}}
{{- range . }}
- {{ . | toString | quote }}
{{- end }}
{{- end }}

{{/* Takes (list $ values), where the values have a nodeSelector and tolerations. */}}
{{- define "pdgate.pod" -}}
# A Service named pdgate would otherwise set PDGATE_PORT, which is read as --port.
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
imagePullSecrets: {{ toJson (first .).Values.images.pullSecrets }}
nodeSelector: {{ toJson (last .).nodeSelector }}
tolerations: {{ toJson (last .).tolerations }}
{{- end }}

{{- define "pdgate.container" -}}
imagePullPolicy: {{ .Values.images.pullPolicy }}
# The last line of the log is the first cause, so `kubectl describe pod` shows it.
terminationMessagePolicy: FallbackToLogsOnError
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{- define "pdgate.spread" -}}
topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: kubernetes.io/hostname
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels: {{- include "pdgate.selector" . | nindent 8 }}
{{- end }}

{{- define "pdgate.budget" -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "pdgate.name" (first .) }}-{{ last . }}
  labels: {{- include "pdgate.labels" . | nindent 4 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "pdgate.selector" . | nindent 6 }}
{{- end }}
