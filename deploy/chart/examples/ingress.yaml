# Clients with one key reach the routers through ingress-nginx, which ends TLS.
secrets:
  apiKey: api-key

ingress:
  enabled: true
  className: nginx
  host: llm.example.com
  tlsSecret: llm-tls

networkPolicy:
  gateway:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: ingress-nginx}
