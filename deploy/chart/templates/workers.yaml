{{- range $name, $given := .Values.workers }}
{{- if $given }}
{{- $pool := deepCopy $.Values.workerDefaults }}
{{- range $key, $value := $given }}
{{- if not (or (eq $key "role") (hasKey $pool $key)) }}
{{- fail (printf "workers.%s.%s is not a setting; see workerDefaults" $name $key) }}
{{- end }}
{{- $_ := set $pool $key $value }}
{{- end }}
{{- if not (has $pool.role (list "prefill" "decode" "both")) }}
{{- fail (printf "workers.%s.role must be prefill, decode or both" $name) }}
{{- end }}
{{- if mod (mul $pool.tpSize $pool.ppSize) (max 1 $pool.nodes) }}
{{- fail (printf "workers.%s: nodes must divide tpSize times ppSize" $name) }}
{{- end }}
{{- $grouped := gt (int $pool.nodes) 1 }}
---
apiVersion: {{ $grouped | ternary "leaderworkerset.x-k8s.io/v1" "apps/v1" }}
kind: {{ $grouped | ternary "LeaderWorkerSet" "Deployment" }}
metadata:
  name: {{ include "pdgate.name" $ }}-{{ $name }}
  labels: {{- include "pdgate.labels" (list $ "worker") | nindent 4 }}
spec:
  replicas: {{ $pool.replicas }}
  {{- if $grouped }}
  # A leader is not ready until its followers have joined, so they cannot wait for that.
  startupPolicy: LeaderCreated
  leaderWorkerTemplate:
    size: {{ $pool.nodes }}
    restartPolicy: RecreateGroupOnPodRestart
    workerTemplate: {{- include "pdgate.workerPod" (list $ $name $pool) | nindent 6 }}
  {{- else }}
  # There may be no spare GPU to start a new worker on before an old one has left.
  strategy:
    rollingUpdate: {maxUnavailable: 1, maxSurge: 1}
  selector:
    matchLabels:
      {{- include "pdgate.selector" (list $ "worker") | nindent 6 }}
      pdgate/pool: {{ $name | quote }}
  template: {{- include "pdgate.workerPod" (list $ $name $pool) | nindent 4 }}
  {{- end }}
{{- end }}
{{- end }}
