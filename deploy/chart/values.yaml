# No image is published: build both from deploy/docker, and push them where your cluster pulls.
images:
  router: pdgate-router:0.2.0
  worker: pdgate-worker:0.2.0
  pullPolicy: IfNotPresent
  pullSecrets: []

# Each names a Secret of yours. Running pods follow a change to any but hfToken.
secrets:
  # Key `token`. If empty, the chart makes one and keeps it across upgrades. Tools that only
  # render the chart, such as Argo CD, would get a new one each time, and must set this.
  clusterToken: ""
  # Key `token`: lets people and tools see the cluster, and change nothing.
  readOnlyToken: ""
  # Key `config.yaml`: the routers' --config, with their tenants and aliases.
  routerConfig: ""
  # Key `key`: what clients must send. If empty, whoever can reach the router may generate.
  apiKey: ""
  # Key `key`: what third-party engines want.
  workerApiKey: ""
  # Key `token`: for a gated model.
  hfToken: ""

# "::" in an IPv6 or dual-stack cluster.
listenHost: 0.0.0.0
logFormat: json

router:
  replicas: 2
  # More flags, such as ["--policy", "least_work"].
  args: []
  # How long open streams may go on after a pod is told to stop.
  drainSeconds: 180
  service: {type: ClusterIP, port: 30000, annotations: {}}
  resources:
    requests: {cpu: "1", memory: 256Mi}
    limits: {memory: 2Gi}
  nodeSelector: {}
  tolerations: []

registry:
  # Workers are told every registry's address, so a change here restarts them.
  replicas: 2
  args: []
  # Only workers that are posted by hand need this. It cannot be changed by an upgrade.
  persistence: {enabled: false, size: 1Gi, storageClass: ""}
  resources:
    requests: {cpu: 250m, memory: 192Mi}
    limits: {memory: 1Gi}
  nodeSelector: {}
  tolerations: []

model:
  # A name on the hub, or a folder under /models.
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  servedName: ""
  # A PersistentVolumeClaim to mount at /models. If empty, each pod downloads for itself.
  claim: ""

# What every pool has unless it says otherwise.
workerDefaults:
  replicas: 1
  # With more than one node, a worker is a group of a LeaderWorkerSet.
  nodes: 1
  tpSize: 1
  ppSize: 1
  # A pod asks for one of these for each of its ranks. Empty runs on CPUs.
  gpuResource: nvidia.com/gpu
  args: []
  env: []
  drainSeconds: 120
  # For the download, for every node to join and for the weights to load.
  startupSeconds: 1800
  sharedMemory: 8Gi
  resources:
    requests: {cpu: "2", memory: 8Gi}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}

# Pools of workers, by name. Set one to null to leave it out.
workers:
  prefill: {role: prefill}
  decode: {role: decode}

# Find an existing SGLang, vLLM or TensorRT-LLM fleet by its pods' labels.
discovery:
  enabled: false
  # If empty, the release's own.
  namespace: ""
  port: 8000
  prefillSelector: {}
  decodeSelector: {}
  # Pods that do both roles.
  selector: {}

# Ingress only. Each list holds NetworkPolicy peers.
networkPolicy:
  enabled: true
  # Who may call the routers. An empty list allows anyone.
  clients:
    - podSelector: {}
  # Who may scrape.
  monitoring:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}

monitoring:
  # A PodMonitor and a PrometheusRule, which need the Prometheus Operator.
  prometheusOperator: false
  # Labels by which your Prometheus selects them.
  labels: {}
  # A ConfigMap for Grafana's dashboard sidecar.
  grafanaDashboard: false
