{{- $self := list . "router" }}
{{- $router := .Values.router }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "pdgate.name" . }}-router
  labels: {{- include "pdgate.labels" $self | nindent 4 }}
spec:
  replicas: {{ $router.replicas }}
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
            {{- include "pdgate.registryArgs" . | indent 12 }}
            {{- include "pdgate.extraArgs" $router.args | indent 12 }}
          env:
            {{- include "pdgate.filesEnv" $self | indent 12 }}
          ports:
            - {name: http, containerPort: 30000}
          readinessProbe:
            httpGet: {path: /readiness, port: http}
            periodSeconds: 2
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /liveness, port: http}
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
  name: {{ include "pdgate.name" . }}-router
  labels: {{- include "pdgate.labels" $self | nindent 4 }}
  annotations: {{ toJson $router.service.annotations }}
spec:
  type: {{ $router.service.type }}
  selector: {{- include "pdgate.selector" $self | nindent 4 }}
  ports:
    - {name: http, port: {{ $router.service.port }}, targetPort: http}
---
{{ include "pdgate.budget" $self }}
