# docs/operations.md says what to do about each. Routers and registries all report the table, so
# its metrics are taken by their maximum.
groups:
  - name: pdgate-serving
    rules:
      - alert: PdgateModelDown
        # A model's series ends after a planned stop or a registry's restart, and the alert must not.
        expr: |
          max by (model) (max_over_time(pdgate_registry_model_serving[1h]))
          unless max by (model) (pdgate_registry_model_serving) == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "No workers can serve {{ $labels.model }}"
      - alert: PdgateRequestsFailing
        expr: |
          sum by (model) (rate(pdgate_router_requests_total{status=~"5.."}[5m]))
          / sum by (model) (rate(pdgate_router_requests_total[5m])) > 0.01
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Over 1% of requests for {{ $labels.model }} fail"
      - alert: PdgateRequestsRefused
        expr: |
          sum by (model) (rate(pdgate_router_requests_total{status="429"}[5m]))
          / sum by (model) (rate(pdgate_router_requests_total[5m])) > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Over 5% of requests for {{ $labels.model }} are refused as overload"
      - alert: PdgateFirstTokenSlow
        expr: |
          histogram_quantile(0.99, sum by (model, le) (
            rate(pdgate_router_time_to_first_token_seconds_bucket[5m]))) > 20
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "1% of streams of {{ $labels.model }} wait over 20 s for a token"

  - name: pdgate-queue-and-tenants
    rules:
      - alert: PdgateQueueSlow
        expr: |
          histogram_quantile(0.9, sum by (model, le) (
            rate(pdgate_router_held_seconds_bucket[5m]))) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "10% of held requests for {{ $labels.model }} wait over 10 s for a prefill"
      - alert: PdgateWorkersShort
        expr: |
          sum by (model) (max by (model, role) (pdgate_registry_workers_needed))
          > sum by (model) (max by (model, role) (pdgate_registry_workers_ready))
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} needs more workers than it has, however they are split"
      - alert: PdgateRoleChangeFailed
        expr: sum(increase(pdgate_registry_role_changes_total{outcome="failed"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: A worker has failed to change its role
      - alert: PdgateTenantLimited
        expr: |
          sum by (tenant) (rate(pdgate_router_tenant_requests_total{status="429"}[5m]))
          / sum by (tenant) (rate(pdgate_router_tenant_requests_total[5m])) > 0.2
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Over 20% of the requests of {{ $labels.tenant }} are refused"
      - alert: PdgateTenantSlow
        # A small tenant's waits do not show in its model's figures.
        expr: |
          histogram_quantile(0.9, sum by (tenant, le) (
            rate(pdgate_router_tenant_time_to_first_token_seconds_bucket[5m]))) > 20
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "10% of the streams of {{ $labels.tenant }} wait over 20 s for a token"

  - name: pdgate-hangs
    rules:
      - alert: PdgateRequestsStalled
        # From the routers' figures alone, so it holds for any engine.
        expr: |
          sum(min_over_time(pdgate_router_requests_in_flight[5m])) > 0
          unless sum(increase(pdgate_router_inter_token_seconds_count[5m])) > 0
          unless sum(increase(pdgate_router_requests_total{status="200"}[5m])) > 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Requests are open, but no token or answer comes
      - alert: PdgateWorkerStalled
        expr: |
          min_over_time(pdgate_engine_running[2m]) + min_over_time(pdgate_engine_waiting[2m]) > 0
          and increase(pdgate_engine_prefill_tokens_total[2m])
            + increase(pdgate_engine_generated_tokens_total[2m])
            + increase(pdgate_kv_handoff_tokens_total[2m]) == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} holds requests, but computes and moves nothing"
      - alert: PdgateKvPoolFull
        expr: pdgate_kv_pages_in_use / pdgate_kv_pages > 0.9 and pdgate_engine_waiting > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Requests keep waiting for KV pages at {{ $labels.instance }}"
      - alert: PdgateKvPagesLeaked
        expr: |
          pdgate_kv_pages_in_use > 0
          and pdgate_engine_running + pdgate_engine_waiting + pdgate_kv_rooms == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} holds KV pages for no request"

  - name: pdgate-workers
    rules:
      - alert: PdgateWorkerCrashed
        expr: |
          time() - max by (worker, kind, rank, node_rank) (
            pdgate_registry_incident_timestamp_seconds{kind=~"exception|exit|unreachable"}) < 600
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.worker }} crashed: {{ $labels.kind }}
            {{- with $labels.rank }}, rank {{ . }}{{ end }}
            {{- with $labels.node_rank }}, node {{ . }}{{ end }}
      - alert: PdgateWorkerHung
        expr: |
          time() - max by (worker, kind, rank, node_rank) (
            pdgate_registry_incident_timestamp_seconds{kind=~"silent|stuck"}) < 600
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.worker }} hung: {{ $labels.kind }}
            {{- with $labels.rank }}, rank {{ . }}{{ end }}
            {{- with $labels.node_rank }}, node {{ . }}{{ end }}
      - alert: PdgateCrashesRepeat
        # Not by worker, since a pod that is made again has a new address.
        expr: max(sum by (instance) (increase(pdgate_registry_incidents_total[30m]))) >= 3
        labels: {severity: critical}
        annotations:
          summary: Workers have failed three times or more in half an hour
      - alert: PdgateRankMissing
        expr: max by (worker, node_rank) (pdgate_registry_rank_state{state="missing"})
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.worker }} is still waiting for node {{ $labels.node_rank }}"
      - alert: PdgateStrayFollower
        expr: max by (worker) (pdgate_registry_stray_follower)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.worker }} is part of a worker, but its leader is unknown"
      - alert: PdgateWorkerMisconfigured
        expr: max by (worker) (pdgate_registry_worker_state{state="misconfigured"})
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.worker }} cannot be used as it is listed"
      - alert: PdgateWorkerUnpaired
        expr: max by (worker) (pdgate_registry_worker_unpaired)
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.worker }} is ready, but no peer can exchange KV with it"
      - alert: PdgateLinkBroken
        expr: max by (prefill, decode) (pdgate_registry_link_state{state="broken"})
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "KV cannot move from {{ $labels.prefill }} to {{ $labels.decode }}"
      - alert: PdgateHandoffsFailing
        expr: |
          sum by (model) (rate(pdgate_router_attempt_failures_total{owner=~"link|prefill"}[5m]))
          / sum by (model) (rate(pdgate_router_requests_total[5m])) > 0.02
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Hand-offs of {{ $labels.model }} keep failing, and are retried"
      - alert: PdgateDecodesPrefilling
        expr: sum by (model) (rate(pdgate_router_fallbacks_total[2m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "No prefill of {{ $labels.model }} is usable, so decodes do their work"

  - name: pdgate-control
    rules:
      - alert: PdgateRegistryLost
        expr: pdgate_registry_connected == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "Router {{ $labels.instance }} has no registry, and finds no new workers"
      - alert: PdgateHeartbeatsRefused
        # The worker is in no list, so only the registry can show this.
        expr: rate(pdgate_registry_heartbeats_refused_total[2m]) > 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} refuses heartbeats for a wrong token"
      - alert: PdgateConfigRejected
        expr: pdgate_config_last_reload_successful == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has rejected a change to its config or secret files"
      - alert: PdgateDiscoveryFailing
        expr: pdgate_registry_discovery_failing == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot list pods"
      - alert: PdgateRouterProcessLost
        expr: increase(pdgate_router_process_restarts_total[10m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "A process of router {{ $labels.instance }} died or froze, and was replaced"
      - alert: PdgateRoutersGone
        expr: absent(pdgate_router_requests_in_flight)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No router can be scraped
