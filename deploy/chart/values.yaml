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
  # Keys `tls.crt` and `tls.key`, as cert-manager writes them: the routers then serve https.
  routerTls: ""

# "::" in an IPv6 or dual-stack cluster.
listenHost: 0.0.0.0
logFormat: json
# An OpenTelemetry collector, such as http://collector:4317. Routers and workers send it spans.
tracesEndpoint: ""

router:
  replicas: 2
  # Processes that relay tokens. Use one for every 15,000 tokens a second at the peak, plus one
  # for every 600 requests a second. Each needs a core and 100 MiB, and so does the parent of several.
  processes: 1
  # More flags, such as ["--policy", "least_work"].
  args: []
  env: []
  # How long open streams may go on after a pod is told to stop.
  drainSeconds: 180
  service: {type: ClusterIP, port: 30000, annotations: {}}
  resources:
    requests: {cpu: "1", memory: 256Mi}
    limits: {memory: 2Gi}
  # An HPA on CPU use, from `replicas` up.
  autoscaling: {enabled: false, maxReplicas: 4, cpuPercent: 60}
  nodeSelector: {}
  tolerations: []

# A Gateway API route to the routers.
httpRoute:
  enabled: false
  # Your Gateway, such as [{name: public, namespace: gateways}].
  parentRefs: []
  hostnames: []
  # With secrets.routerTls, a BackendTLSPolicy's `validation`: the routers' name and their issuer.
  backendTls: {}

# Or an Ingress. It has the annotations that ingress-nginx needs, and these are added to them.
ingress:
  enabled: false
  className: ""
  host: ""
  # A Secret with the host's certificate.
  tlsSecret: ""
  annotations: {}

# What both of those expose.
exposure:
  # These are the clients' routes. /metrics, the page and the registry's routes stay inside.
  paths: [/v1, /generate, /tokenize, /abort_request]
  # Streams get a keep-alive this often, so that no proxy takes a long wait for a dead connection.
  keepAliveSeconds: 10
  # The chart exposes no router that lacks secrets.apiKey and secrets.routerConfig, unless this is set.
  allowAnonymous: false

registry:
  # Workers are told every registry's address, so a change here restarts them.
  replicas: 2
  args: []
  env: []
  # Only workers that are posted by hand need this. It cannot be changed by an upgrade.
  persistence: {enabled: false, size: 1Gi, storageClass: ""}
  resources:
    requests: {cpu: 250m, memory: 192Mi}
    limits: {memory: 1Gi}
  nodeSelector: {}
  tolerations: []

# The model of every pool that names none.
model:
  # A name on the hub, or a folder under /models.
  path: HuggingFaceTB/SmolLM2-135M-Instruct
  servedName: ""
  # A PersistentVolumeClaim to mount at /models. If empty, each pod downloads for itself.
  claim: ""

# What every pool has unless it says otherwise.
workerDefaults:
  replicas: 1
  # Above `replicas`, this lets the autoscaler size the pool between the two.
  maxReplicas: 0
  # A pool's own `path`, `servedName` and `claim`. With a path, it takes nothing from `model`.
  model: {}
  # If empty, images.worker.
  image: ""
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
  # A PodDisruptionBudget's maxUnavailable or minAvailable. Empty makes none.
  disruptionBudget: {maxUnavailable: 1}
  # The rest go into the pod as they are. `securityContext` replaces keys of the container's.
  volumes: []
  volumeMounts: []
  podLabels: {}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  topologySpreadConstraints: []
  priorityClassName: ""
  runtimeClassName: ""
  serviceAccountName: ""
  hostIPC: false
  hostPID: false
  securityContext: {}

# Pools of workers, by name. A role is prefill, decode, both or auto. Set a pool to null to omit it.
workers:
  prefill: {role: prefill}
  decode: {role: decode}

# How pools with `maxReplicas` follow the number of workers that pdgate says they need.
autoscaler:
  # keda, or hpa if an adapter serves Prometheus's series as external metrics.
  kind: keda
  # For keda, such as http://prometheus-operated.monitoring:9090.
  prometheusUrl: ""
  # A worker is slow to start, so the need must stay low for this long before one is removed.
  scaleDownSeconds: 600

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
  # The pods of the gateway or the ingress controller, which may call the routers too.
  gateway: []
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
