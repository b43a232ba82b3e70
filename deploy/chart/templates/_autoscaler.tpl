{{/* What sizes one pool to the workers that its model needs. Takes (list $ poolName pools object). */}}
{{- define "pdgate.autoscaler" -}}
{{- $ := index . 0 }}
{{- $name := index . 1 }}
{{- $pool := get (index . 2) $name }}
{{- $object := index . 3 }}
{{- $autoscaler := $.Values.autoscaler }}
{{- if or (lt (int $pool.replicas) 1) (lt (int $pool.maxReplicas) (int $pool.replicas)) }}
{{- fail (printf "workers.%s: with maxReplicas, replicas must be from 1 to maxReplicas" $name) }}
{{- end }}

{{- /* Fixed pools meet part of the need. A pool of auto workers meets the need of both roles. */}}
{{- $roles := eq $pool.role "auto" | ternary (list "prefill" "decode") (list $pool.role) }}
{{- $fixed := 0 }}
{{- range $otherName, $other := omit (index . 2) $name }}
{{- $overlaps := or (has $other.role $roles) (and (eq $other.role "auto") (ne $pool.role "both")) }}
{{- if and $overlaps (eq $other.model.name $pool.model.name) }}
{{- if or $other.maxReplicas (not (has $other.role (append $roles $pool.role))) }}
{{- fail (printf "workers.%s and workers.%s meet one need: give maxReplicas to one, the auto pool if there is one" $name $otherName) }}
{{- end }}
{{- $fixed = add $fixed $other.replicas }}
{{- end }}
{{- end }}

{{- $metric := "pdgate_registry_workers_needed" }}
{{- $behavior := dict "scaleDown" (dict "stabilizationWindowSeconds" $autoscaler.scaleDownSeconds) }}
{{- $isKeda := eq $autoscaler.kind "keda" -}}
apiVersion: {{ $isKeda | ternary "keda.sh/v1alpha1" "autoscaling/v2" }}
kind: {{ $isKeda | ternary "ScaledObject" "HorizontalPodAutoscaler" }}
metadata:
  name: {{ $object.name }}
  labels: {{- include "pdgate.labels" (list $ "worker") | nindent 4 }}
spec:
  scaleTargetRef: {{ toJson $object }}
  {{- if $isKeda }}
  {{- $series := printf "%s{namespace=%q,model=%q,role=~%q}" $metric $.Release.Namespace $pool.model.name (join "|" $roles) }}
  minReplicaCount: {{ $pool.replicas }}
  maxReplicaCount: {{ $pool.maxReplicas }}
  advanced:
    horizontalPodAutoscalerConfig: {behavior: {{ toJson $behavior }}}
  triggers:
    - type: prometheus
      metadata:
        serverAddress: {{ required "autoscaler.prometheusUrl is needed for KEDA" $autoscaler.prometheusUrl | quote }}
        query: {{ printf "clamp_min(sum(ceil(max by (role) (%s))) - %d, 0)" $series (int $fixed) | quote }}
        threshold: "1"
        # With no series, the pool keeps its size.
        ignoreNullValues: "false"
  {{- else }}
  {{- if $fixed }}
  {{- fail (printf "workers.%s shares its model and role with a fixed pool, which only autoscaler.kind keda can subtract" $name) }}
  {{- end }}
  {{- if not (regexMatch "^[A-Za-z0-9]([-\\w.]{0,61}[A-Za-z0-9])?$" $pool.model.name) }}
  {{- fail (printf "workers.%s: an HPA selects by labels, so give its model a servedName that is a valid label value" $name) }}
  {{- end }}
  minReplicas: {{ $pool.replicas }}
  maxReplicas: {{ $pool.maxReplicas }}
  behavior: {{ toJson $behavior }}
  metrics:
    - type: External
      external:
        metric:
          name: {{ $metric }}
          selector:
            matchLabels: {model: {{ $pool.model.name | quote }}}
            matchExpressions: [{key: role, operator: In, values: {{ toJson $roles }}}]
        target: {type: AverageValue, averageValue: "1"}
  {{- end }}
{{- end }}
