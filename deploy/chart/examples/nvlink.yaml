# A prefill and a decode share each node of eight GPUs, and KV between them moves over NVLink.
# NEVER RUN: check each link's transport in `pdgate status`. Links between nodes need rdma.yaml too.
# The pods see every GPU and ask for none, so keep all else off these nodes with the taint below.
# The namespace must allow privileged pods.
workerDefaults:
  replicas: 2
  tpSize: 4
  gpuResource: ""
  runtimeClassName: nvidia
  nodeSelector: {pdgate/nvlink: "true"}
  tolerations: [{key: pdgate/nvlink, operator: Exists}]
  # NCCL shares GPU memory only between processes that see each other and the same /dev/shm.
  hostIPC: true
  hostPID: true
  env:
    - {name: NVIDIA_VISIBLE_DEVICES, value: all}
    # Otherwise NCCL takes pods with different host names for different machines.
    - name: NCCL_HOSTID
      valueFrom:
        fieldRef: {fieldPath: spec.nodeName}
    # Its newer way of sharing memory uses a socket that cannot cross network namespaces.
    - {name: NCCL_CUMEM_ENABLE, value: "0"}
    - {name: NCCL_CUMEM_HOST_ENABLE, value: "0"}

workers:
  prefill:
    role: prefill
    args: [--device=cuda, --base-gpu-id=0]
    affinity:
      podAntiAffinity:
        requiredDuringSchedulingIgnoredDuringExecution:
          - {topologyKey: kubernetes.io/hostname, labelSelector: {matchLabels: {pdgate/pool: prefill}}}
  decode:
    role: decode
    args: [--device=cuda, --base-gpu-id=4]
    affinity:
      podAntiAffinity:
        requiredDuringSchedulingIgnoredDuringExecution:
          - {topologyKey: kubernetes.io/hostname, labelSelector: {matchLabels: {pdgate/pool: decode}}}
      podAffinity:
        requiredDuringSchedulingIgnoredDuringExecution:
          - {topologyKey: kubernetes.io/hostname, labelSelector: {matchLabels: {pdgate/pool: prefill}}}
