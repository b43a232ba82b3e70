{{/* Every pool by its name, as JSON, with its defaults and its model filled in. */}}
{{- define "pdgate.pools" -}}
{{- $pools := dict }}
{{- range $name, $given := .Values.workers }}
{{- if $given }}
{{- $pool := deepCopy $.Values.workerDefaults }}
{{- range $key, $value := $given }}
{{- $_ := set $pool $key $value }}
{{- end }}
{{- $model := merge (dict) ($pool.model | default dict) }}
{{- if not $model.path }}
{{- $model = merge $model $.Values.model }}
{{- end }}
{{- $_ := set $model "name" (toString ($model.servedName | default $model.path)) }}
{{- $_ := set $pool "model" $model }}
{{- $_ := set $pools $name $pool }}
{{- end }}
{{- end }}
{{- toJson $pools }}
{{- end }}

{{/* The pod of one node of a worker. Takes (list $ poolName pool). */}}
{{- define "pdgate.workerPod" -}}
{{- $ := index . 0 }}
{{- $pool := index . 2 }}
{{- $resources := deepCopy $pool.resources }}
{{- with $pool.gpuResource }}
{{- $ranks := div (mul $pool.tpSize $pool.ppSize) $pool.nodes }}
{{- $resources = merge $resources (dict "limits" (dict . $ranks)) }}
{{- end -}}
metadata:
  labels:
    {{- include "pdgate.labels" (list $ "worker") | nindent 4 }}
    pdgate/pool: {{ index . 1 | quote }}
    {{- range $key, $value := $pool.podLabels }}
    {{ $key | quote }}: {{ $value | quote }}
    {{- end }}
  annotations: {{ toJson $pool.podAnnotations }}
spec:
  {{- include "pdgate.pod" (list $ $pool) | nindent 2 }}
  affinity: {{ toJson $pool.affinity }}
  {{- range $key := list "topologySpreadConstraints" "priorityClassName" "runtimeClassName" "serviceAccountName" "hostIPC" "hostPID" }}
  {{- with get $pool $key }}
  {{ $key }}: {{ toJson . }}
  {{- end }}
  {{- end }}
  automountServiceAccountToken: false
  terminationGracePeriodSeconds: {{ add $pool.drainSeconds 15 }}
  containers:
    - name: worker
      image: {{ $pool.image | default $.Values.images.worker | quote }}
      {{- $container := include "pdgate.container" $ | fromYaml }}
      {{- range $key, $value := $pool.securityContext }}
      {{- $_ := set $container.securityContext $key $value }}
      {{- end }}
      {{- toYaml $container | nindent 6 }}
      args:
        - worker
        {{- include "pdgate.commonArgs" $ | nindent 8 }}
        - --port=30001
        - --advertise-host=$(POD_IP)
        - --disaggregation-mode={{ eq $pool.role "both" | ternary "null" $pool.role }}
        - {{ printf "--model-path=%s" $pool.model.path | quote }}
        {{- with $pool.model.servedName }}
        - {{ printf "--served-model-name=%v" . | quote }}
        {{- end }}
        - --device={{ empty $pool.gpuResource | ternary "cpu" "cuda" }}
        - --tp-size={{ $pool.tpSize }}
        - --pp-size={{ $pool.ppSize }}
        {{- if gt (int $pool.nodes) 1 }}
        - --nnodes={{ $pool.nodes }}
        - --node-rank=$(LWS_WORKER_INDEX)
        - --dist-init-addr=$(LWS_LEADER_ADDRESS):20000
        {{- end }}
        - --drain-timeout={{ $pool.drainSeconds }}
        - --dist-timeout={{ $pool.startupSeconds }}
        {{- include "pdgate.traceArgs" $ | indent 8 }}
        {{- include "pdgate.registryArgs" $ | indent 8 }}
        {{- include "pdgate.extraArgs" $pool.args | indent 8 }}
      env:
        - name: POD_IP
          valueFrom:
            fieldRef: {fieldPath: status.podIP}
        # Triton and torch keep compiled kernels under HOME, and only /tmp can be written.
        - {name: HOME, value: /tmp}
        {{- include "pdgate.filesEnv" (list $ "worker") | indent 8 }}
        {{- include "pdgate.fromSecret" (list "HF_TOKEN" $.Values.secrets.hfToken "token") | nindent 8 }}
        {{- include "pdgate.items" $pool.env | indent 8 }}
      ports:
        - {name: http, containerPort: 30001}
      startupProbe:
        httpGet: {path: /health, port: http}
        periodSeconds: 2
        failureThreshold: {{ div $pool.startupSeconds 2 }}
      readinessProbe:
        httpGet: {path: /ready, port: http}
        periodSeconds: 2
        timeoutSeconds: 3
      # A worker exits when a rank fails. This is for a node process that hangs.
      livenessProbe:
        httpGet: {path: /health, port: http}
        timeoutSeconds: 5
        terminationGracePeriodSeconds: 5
      resources: {{ toJson $resources }}
      volumeMounts:
        - {name: models, mountPath: /models}
        {{- if not $pool.hostIPC }}
        - {name: shared-memory, mountPath: /dev/shm}
        {{- end }}
        - {name: scratch, mountPath: /tmp}
        - {name: secrets, mountPath: /etc/pdgate, readOnly: true}
        {{- include "pdgate.items" $pool.volumeMounts | indent 8 }}
  volumes:
    {{- include "pdgate.filesVolume" (list $ "worker") | nindent 4 }}
    - name: models
      {{- if $pool.model.claim }}
      persistentVolumeClaim: {claimName: {{ $pool.model.claim | quote }}}
      {{- else }}
      emptyDir: {}
      {{- end }}
    - name: shared-memory
      emptyDir: {medium: Memory, sizeLimit: {{ $pool.sharedMemory }}}
    - name: scratch
      emptyDir: {}
    {{- include "pdgate.items" $pool.volumes | indent 4 }}
{{- end }}
