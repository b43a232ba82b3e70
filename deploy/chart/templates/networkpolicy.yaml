{{- define "pdgate.policyHead" -}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "pdgate.name" (first .) }}-{{ last . }}
  labels: {{- include "pdgate.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "pdgate.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    {{- with (first .).Values.networkPolicy.monitoring }}
    - from: {{ toJson . }}
      ports: [{port: http}]
    {{- end }}
{{- end }}

{{- if .Values.networkPolicy.enabled }}
{{ include "pdgate.policyHead" (list . "router") }}
    - from: {{ toJson .Values.networkPolicy.clients }}
      ports: [{port: http}]
    {{- with .Values.networkPolicy.gateway }}
    - from: {{ toJson . }}
      ports: [{port: http}]
    {{- end }}
{{- range $component := list "registry" "worker" }}
---
{{ include "pdgate.policyHead" (list $ $component) }}
    - from:
        - podSelector:
            matchLabels: {{- include "pdgate.release" $ | nindent 14 }}
      ports: [{port: http}]
    {{- if eq $component "worker" }}
    # Ranks talk over ports that they pick, and those connections carry no token.
    - from:
        - podSelector:
            matchLabels: {{- include "pdgate.selector" (list $ "worker") | nindent 14 }}
    {{- end }}
{{- end }}
{{- end }}
