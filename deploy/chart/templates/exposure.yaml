{{- $name := printf "%s-router" (include "pdgate.name" .) }}
{{- $labels := include "pdgate.labels" (list . "router") }}
{{- $secrets := .Values.secrets }}
{{- $route := .Values.httpRoute }}
{{- $ingress := .Values.ingress }}
{{- $policy := .Values.networkPolicy }}
{{- if or $route.enabled $ingress.enabled }}
{{- if not (or $secrets.apiKey $secrets.routerConfig .Values.exposure.allowAnonymous) }}
{{- fail "an exposed router needs secrets.apiKey, or tenants in secrets.routerConfig; to serve anyone, set exposure.allowAnonymous" }}
{{- end }}
{{- if and $policy.enabled $policy.clients (not $policy.gateway) }}
{{- fail "the NetworkPolicy would keep the gateway out: name its pods in networkPolicy.gateway" }}
{{- end }}
{{- end }}

{{- if $route.enabled }}
{{- if not $route.parentRefs }}
{{- fail "httpRoute.parentRefs must name a Gateway" }}
{{- end }}
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  parentRefs: {{ toJson $route.parentRefs }}
  hostnames: {{ toJson $route.hostnames }}
  rules:
    - matches:
        {{- range .Values.exposure.paths }}
        - path: {type: PathPrefix, value: {{ . | quote }}}
        {{- end }}
      backendRefs:
        - {name: {{ $name }}, port: {{ .Values.router.service.port }}}
      # Envoy would cut a reply after 15 s. The router has deadlines of its own.
      timeouts: {request: 0s}
{{- if $secrets.routerTls }}
{{- if not $route.backendTls }}
{{- fail "with secrets.routerTls, the gateway needs httpRoute.backendTls to verify the routers" }}
{{- end }}
---
apiVersion: gateway.networking.k8s.io/v1
kind: BackendTLSPolicy
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
spec:
  targetRefs: [{group: "", kind: Service, name: {{ $name }}}]
  validation: {{ toJson $route.backendTls }}
{{- end }}
{{- end }}

{{- if $ingress.enabled }}
{{- $annotations := deepCopy $ingress.annotations }}
{{- $protocol := empty $secrets.routerTls | ternary "HTTP" "HTTPS" }}
{{- range $key, $value := dict "proxy-buffering" "off" "proxy-read-timeout" "1830" "proxy-body-size" "64m" "backend-protocol" $protocol }}
{{- $annotations = merge $annotations (dict (printf "nginx.ingress.kubernetes.io/%s" $key) $value) }}
{{- end }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: {{ $name }}
  labels: {{- $labels | nindent 4 }}
  annotations: {{ toJson $annotations }}
spec:
  {{- with $ingress.className }}
  ingressClassName: {{ . | quote }}
  {{- end }}
  {{- with $ingress.tlsSecret }}
  tls:
    - {secretName: {{ . | quote }}, hosts: [{{ required "ingress.tlsSecret needs ingress.host" $ingress.host | quote }}]}
  {{- end }}
  rules:
    - host: {{ $ingress.host | quote }}
      http:
        paths:
          {{- range .Values.exposure.paths }}
          - path: {{ . | quote }}
            pathType: Prefix
            backend:
              service: {name: {{ $name }}, port: {name: http}}
          {{- end }}
{{- end }}
