# Routers and registries in front of vLLM pods that already run in the release's namespace.
# The connector, NIXL or Mooncake, is detected.
workers: {prefill: null, decode: null}

secrets:
  workerApiKey: vllm-key

discovery:
  enabled: true
  port: 8000
  prefillSelector: {app: vllm, role: prefill}
  decodeSelector: {app: vllm, role: decode}
