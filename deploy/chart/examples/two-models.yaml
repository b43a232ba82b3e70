# A second model beside the default pools, with its own weights, image and nodes.
workers:
  coder-prefill: &coder
    role: prefill
    model: {path: /weights/qwen3-coder, servedName: coder}
    image: pdgate-worker:0.2.0
    tpSize: 2
    nodeSelector: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3}
    volumes: [{name: weights, persistentVolumeClaim: {claimName: weights, readOnly: true}}]
    volumeMounts: [{name: weights, mountPath: /weights, readOnly: true}]
  coder-decode:
    <<: *coder
    role: decode
