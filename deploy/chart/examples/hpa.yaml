# One pool whose workers pdgate splits between the roles, and whose size an HPA sets.
# prometheus-adapter must serve the external metric, with this rule:
#   seriesQuery: pdgate_registry_workers_needed
#   resources: {overrides: {namespace: {resource: namespace}}}
#   metricsQuery: ceil(max by (role) (<<.Series>>{<<.LabelMatchers>>}))
model:
  servedName: chat

workers:
  prefill: null
  decode: null
  auto: {role: auto, replicas: 2, maxReplicas: 16}

autoscaler:
  kind: hpa

monitoring:
  prometheusOperator: true
