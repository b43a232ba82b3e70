# Routers and registries in front of SGLang pods that already run, in LeaderWorkerSets or not.
# The selectors may match followers too: they are watched, and get no traffic.
workers: {prefill: null, decode: null}

discovery:
  enabled: true
  namespace: sglang
  port: 30000
  prefillSelector: {app: sglang, role: prefill}
  decodeSelector: {app: sglang, role: decode}
