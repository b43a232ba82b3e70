# Tenants reach the routers through a Gateway, with TLS on both hops.
secrets:
  routerConfig: tenants
  routerTls: router-tls

httpRoute:
  enabled: true
  parentRefs: [{name: public, namespace: gateways}]
  hostnames: [llm.example.com]
  backendTls:
    hostname: llm-pdgate-router.llm.svc
    caCertificateRefs: [{group: "", kind: ConfigMap, name: cluster-ca}]

networkPolicy:
  gateway:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: envoy-gateway-system}
