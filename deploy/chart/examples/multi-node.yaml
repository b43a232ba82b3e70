# Workers that span two nodes of eight GPUs each. Needs the LeaderWorkerSet controller.
model:
  path: Qwen/Qwen2.5-72B-Instruct
  claim: models

workerDefaults:
  nodes: 2
  resources:
    requests: {cpu: "16", memory: 128Gi}

workers:
  prefill: {role: prefill, tpSize: 8, ppSize: 2}
  decode: {role: decode, tpSize: 16, replicas: 2}

monitoring:
  prometheusOperator: true
  grafanaDashboard: true
