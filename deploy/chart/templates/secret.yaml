{{- if not .Values.secrets.clusterToken }}
{{- $name := include "pdgate.tokenSecret" . }}
{{- $kept := dig "data" "token" "" (lookup "v1" "Secret" .Release.Namespace $name) }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  labels: {{- include "pdgate.labels" (list . "token") | nindent 4 }}
data:
  token: {{ $kept | default (randAlphaNum 40 | b64enc) | quote }}
{{- end }}
