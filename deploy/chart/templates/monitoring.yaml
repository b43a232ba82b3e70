{{- $name := include "pdgate.name" . }}
{{- $labels := merge (include "pdgate.labels" (list . "monitoring") | fromYaml) .Values.monitoring.labels }}
{{- if .Values.monitoring.prometheusOperator }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ $name }}
  labels: {{ toJson $labels }}
spec:
  selector:
    matchLabels: {{- include "pdgate.release" . | nindent 6 }}
  podMetricsEndpoints:
    {{- if .Values.secrets.routerTls }}
    - port: http
      interval: 15s
      relabelings:
        - {action: drop, sourceLabels: [__meta_kubernetes_pod_container_name], regex: router}
    # A pod is scraped by its address, which the routers' certificate does not name.
    - port: http
      interval: 15s
      scheme: https
      tlsConfig: {insecureSkipVerify: true}
      relabelings:
        - {action: keep, sourceLabels: [__meta_kubernetes_pod_container_name], regex: router}
    {{- else }}
    - {port: http, interval: 15s}
    {{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $name }}
  labels: {{ toJson $labels }}
spec: {{- .Files.Get "monitoring/alerts.yml" | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.grafanaDashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-grafana
  labels: {{ toJson (merge (dict "grafana_dashboard" "1") $labels) }}
data:
  pdgate.json: {{ .Files.Get "monitoring/grafana.json" | toJson }}
{{- end }}
