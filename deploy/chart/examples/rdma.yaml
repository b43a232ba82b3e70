# KV moves over InfiniBand or RoCE. NEVER RUN: check each link's transport in `pdgate status`.
# Needs the RDMA shared device plugin, and for RoCE a Multus network. Both names here are examples.
# The namespace must allow privileged pods.
workerDefaults:
  resources:
    requests: {cpu: "8", memory: 64Gi}
    limits: {rdma/rdma_shared_device_a: 1}
  podAnnotations:
    k8s.v1.cni.cncf.io/networks: roce
  # RDMA pins memory, and only root gets a capability that Kubernetes adds.
  # Leave this out if your container runtime has no memlock limit.
  securityContext:
    runAsNonRoot: false
    runAsUser: 0
    capabilities: {drop: [ALL], add: [IPC_LOCK]}
  env:
    - {name: NCCL_SOCKET_IFNAME, value: "=eth0"}
    # A worker then fails where it would otherwise fall back to TCP.
    - {name: NCCL_NET, value: IB}
