{{- $pools := include "pdgate.pools" . | fromJson }}
{{- range $name, $pool := $pools }}
{{- if mod (mul $pool.tpSize $pool.ppSize) $pool.nodes }}
{{- fail (printf "workers.%s: nodes must divide tpSize times ppSize" $name) }}
{{- end }}
{{- $grouped := gt (int $pool.nodes) 1 }}
{{- $object := dict "name" (printf "%s-%s" (include "pdgate.name" $) $name) }}
{{- $_ := set $object "apiVersion" ($grouped | ternary "leaderworkerset.x-k8s.io/v1" "apps/v1") }}
{{- $_ := set $object "kind" ($grouped | ternary "LeaderWorkerSet" "Deployment") }}
{{- $labels := include "pdgate.labels" (list $ "worker") }}
{{- $selector := set (include "pdgate.selector" (list $ "worker") | fromYaml) "pdgate/pool" $name }}
---
apiVersion: {{ $object.apiVersion }}
kind: {{ $object.kind }}
metadata:
  name: {{ $object.name }}
  labels: {{- $labels | nindent 4 }}
spec:
  {{- include "pdgate.replicas" (list $ $object $pool.replicas $pool.maxReplicas) | nindent 2 }}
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
    matchLabels: {{ toJson $selector }}
  template: {{- include "pdgate.workerPod" (list $ $name $pool) | nindent 4 }}
  {{- end }}
{{- with $pool.disruptionBudget }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $object.name }}-workers
  labels: {{- $labels | nindent 4 }}
spec:
  {{- toYaml . | nindent 2 }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{ toJson $selector }}
{{- end }}
{{- if $pool.maxReplicas }}
---
{{ include "pdgate.autoscaler" (list $ $name $pools $object) }}
{{- end }}
{{- end }}
