# KEDA sizes each pool to the workers that pdgate says it needs. Needs the Prometheus Operator.
workers:
  prefill: {role: prefill, replicas: 1, maxReplicas: 8}
  decode: {role: decode, replicas: 2, maxReplicas: 8}

autoscaler:
  prometheusUrl: http://prometheus-operated.monitoring:9090

monitoring:
  prometheusOperator: true
