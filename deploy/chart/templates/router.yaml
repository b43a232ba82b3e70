{{- $self := list . "router" }}
{{- $router := .Values.router }}
{{- $object := dict "apiVersion" "apps/v1" "kind" "Deployment" "name" (printf "%s-router" (include "pdgate.name" .)) }}
{{- $scheme := empty .Values.secrets.routerTls | ternary "HTTP" "HTTPS" }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $object.name }}
  labels: {{- include "pdgate.labels" $self | nindent 4 }}
spec:
  {{- include "pdgate.replicas" (list . $object $router.replicas $router.autoscaling.enabled) | nindent 2 }}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {{- include "pdgate.selector" $self | nindent 6 }}
  template:
    metadata:
      labels: {{- include "pdgate.labels" $self | nindent 8 }}
    spec:
      {{- include "pdgate.pod" (list . $router) | nindent 6 }}
      {{- include "pdgate.spread" $self | nindent 6 }}
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: {{ add $router.drainSeconds 15 }}
      volumes: {{- include "pdgate.filesVolume" $self | nindent 8 }}
      containers:
        - name: router
          image: {{ .Values.images.router | quote }}
          {{- include "pdgate.container" . | nindent 10 }}
          args:
            - router
            {{- include "pdgate.commonArgs" . | nindent 12 }}
            - --port=30000
            - --shutdown-grace-period-secs={{ $router.drainSeconds }}
            {{- if gt (int $router.processes) 1 }}
            - --processes={{ $router.processes }}
            {{- end }}
            {{- if or .Values.httpRoute.enabled .Values.ingress.enabled }}
            - --keep-alive-interval-secs={{ .Values.exposure.keepAliveSeconds }}
            {{- end }}
            {{- if .Values.secrets.routerTls }}
            - --tls-cert-path=/etc/pdgate/tls.crt
            - --tls-key-path=/etc/pdgate/tls.key
            {{- end }}
            {{- include "pdgate.traceArgs" . | indent 12 }}
            {{- include "pdgate.registryArgs" . | indent 12 }}
            {{- include "pdgate.extraArgs" $router.args | indent 12 }}
          env:
            {{- include "pdgate.filesEnv" $self | indent 12 }}
            {{- include "pdgate.items" $router.env | indent 12 }}
          ports:
            - {name: http, containerPort: 30000}
          readinessProbe:
            httpGet: {path: /readiness, port: http, scheme: {{ $scheme }}}
            periodSeconds: 2
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /liveness, port: http, scheme: {{ $scheme }}}
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            # A draining router refuses new requests, so the Service must drop it first.
            preStop:
              sleep: {seconds: 5}
          resources: {{ toJson $router.resources }}
          volumeMounts:
            - {name: secrets, mountPath: /etc/pdgate, readOnly: true}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $object.name }}
  labels: {{- include "pdgate.labels" $self | nindent 4 }}
  annotations: {{ toJson $router.service.annotations }}
spec:
  type: {{ $router.service.type }}
  selector: {{- include "pdgate.selector" $self | nindent 4 }}
  ports:
    - {name: http, port: {{ $router.service.port }}, targetPort: http, appProtocol: {{ lower $scheme }}}
---
{{ include "pdgate.budget" $self }}
{{- if $router.autoscaling.enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: {{ $object.name }}
  labels: {{- include "pdgate.labels" $self | nindent 4 }}
spec:
  scaleTargetRef: {{ toJson $object }}
  minReplicas: {{ $router.replicas }}
  maxReplicas: {{ $router.autoscaling.maxReplicas }}
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: {{ $router.autoscaling.cpuPercent }}}
{{- end }}
