{{- if .Values.discovery.enabled }}
{{- $account := printf "%s-registry" (include "pdgate.name" .) }}
{{- $role := printf "%s-%s" .Release.Namespace $account }}
{{- $namespace := .Values.discovery.namespace | default .Release.Namespace }}
{{- $labels := include "pdgate.labels" (list . "registry") }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $account }}
  labels: {{- $labels | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $role }}
  namespace: {{ $namespace | quote }}
  labels: {{- $labels | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $role }}
  namespace: {{ $namespace | quote }}
  labels: {{- $labels | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $role }}}
subjects:
  - {kind: ServiceAccount, name: {{ $account }}, namespace: {{ .Release.Namespace | quote }}}
{{- end }}
