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
  annotations: {{ toJson $pool.podAnnotations }}
spec:
  {{- include "pdgate.pod" (list $ $pool) | nindent 2 }}
  affinity: {{ toJson $pool.affinity }}
  automountServiceAccountToken: false
  terminationGracePeriodSeconds: {{ add $pool.drainSeconds 15 }}
  containers:
    - name: worker
      image: {{ $.Values.images.worker | quote }}
      {{- include "pdgate.container" $ | nindent 6 }}
      args:
        - worker
        {{- include "pdgate.commonArgs" $ | nindent 8 }}
        - --port=30001
        - --advertise-host=$(POD_IP)
        - --disaggregation-mode={{ eq $pool.role "both" | ternary "null" $pool.role }}
        - {{ printf "--model-path=%s" $.Values.model.path | quote }}
        {{- with $.Values.model.servedName }}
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
        {{- range $pool.env }}
        - {{ toJson . }}
        {{- end }}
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
        - {name: shared-memory, mountPath: /dev/shm}
        - {name: scratch, mountPath: /tmp}
        - {name: secrets, mountPath: /etc/pdgate, readOnly: true}
  volumes:
    {{- include "pdgate.filesVolume" (list $ "worker") | nindent 4 }}
    - name: models
      {{- if $.Values.model.claim }}
      persistentVolumeClaim: {claimName: {{ $.Values.model.claim | quote }}}
      {{- else }}
      emptyDir: {}
      {{- end }}
    - name: shared-memory
      emptyDir: {medium: Memory, sizeLimit: {{ $pool.sharedMemory }}}
    - name: scratch
      emptyDir: {}
{{- end }}
