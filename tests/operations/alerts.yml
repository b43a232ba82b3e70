# Unit tests of the alerts, for `promtool test rules`.
rule_files: [../../deploy/chart/monitoring/alerts.yml]
evaluation_interval: 30s

tests:
  - name: the KV buffer fills and nothing moves, beside a worker that is only busy
    interval: 30s
    input_series:
      - {series: 'pdgate_engine_running{instance="stuck"}', values: 2x40}
      - {series: 'pdgate_engine_waiting{instance="stuck"}', values: 50x40}
      - {series: 'pdgate_engine_prefill_tokens_total{instance="stuck"}', values: 0x40}
      - {series: 'pdgate_engine_generated_tokens_total{instance="stuck"}', values: 0x40}
      - {series: 'pdgate_kv_handoff_tokens_total{instance="stuck"}', values: 0x40}
      - {series: 'pdgate_kv_pages{instance="stuck"}', values: 100x40}
      - {series: 'pdgate_kv_pages_in_use{instance="stuck"}', values: 100x40}
      - {series: 'pdgate_kv_rooms{instance="stuck"}', values: 0x40}
      - {series: 'pdgate_engine_running{instance="busy"}', values: 2x40}
      - {series: 'pdgate_engine_waiting{instance="busy"}', values: 0x40}
      - {series: 'pdgate_engine_prefill_tokens_total{instance="busy"}', values: 0x40}
      - {series: 'pdgate_engine_generated_tokens_total{instance="busy"}', values: 0+100x40}
      - {series: 'pdgate_kv_handoff_tokens_total{instance="busy"}', values: 0x40}
      - {series: 'pdgate_kv_pages{instance="busy"}', values: 100x40}
      - {series: 'pdgate_kv_pages_in_use{instance="busy"}', values: 100x40}
      - {series: 'pdgate_kv_rooms{instance="busy"}', values: 0x40}
    alert_rule_test:
      - eval_time: 30s
        alertname: PdgateWorkerStalled
        exp_alerts: []
      - eval_time: 4m
        alertname: PdgateWorkerStalled
        exp_alerts:
          - exp_labels: {severity: critical, instance: "stuck"}
            exp_annotations:
              summary: "stuck holds requests, but computes and moves nothing"
      - eval_time: 11m
        alertname: PdgateKvPoolFull
        exp_alerts:
          - exp_labels: {severity: warning, instance: "stuck"}
            exp_annotations:
              summary: "Requests keep waiting for KV pages at stuck"
      - eval_time: 11m
        alertname: PdgateKvPagesLeaked
        exp_alerts: []

  - name: any engine stops answering while its health stays green
    interval: 30s
    input_series:
      - {series: 'pdgate_router_requests_in_flight', values: 9x60}
      - {series: 'pdgate_router_inter_token_seconds_count', values: 0+50x20 1000x40}
      - {series: 'pdgate_router_requests_total{model="m",status="200"}', values: 0+1x20 20x40}
    alert_rule_test:
      - eval_time: 10m
        alertname: PdgateRequestsStalled
        exp_alerts: []
      - eval_time: 21m
        alertname: PdgateRequestsStalled
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: "Requests are open, but no token or answer comes"
      - eval_time: 21m
        alertname: PdgateRoutersGone
        exp_alerts: []

  - name: pages leak, and a rank hangs
    interval: 30s
    input_series:
      - {series: 'pdgate_engine_running{instance="leaky"}', values: 0x40}
      - {series: 'pdgate_engine_waiting{instance="leaky"}', values: 0x40}
      - {series: 'pdgate_engine_prefill_tokens_total{instance="leaky"}', values: 0x40}
      - {series: 'pdgate_engine_generated_tokens_total{instance="leaky"}', values: 0x40}
      - {series: 'pdgate_kv_handoff_tokens_total{instance="leaky"}', values: 0x40}
      - {series: 'pdgate_kv_pages{instance="leaky"}', values: 100x40}
      - {series: 'pdgate_kv_pages_in_use{instance="leaky"}', values: 7x40}
      - {series: 'pdgate_kv_rooms{instance="leaky"}', values: 0x40}
      - {series: 'pdgate_registry_incident_timestamp_seconds{instance="a",worker="w",kind="stuck",rank="2",node_rank="1"}', values: _ _ 60x40}
    alert_rule_test:
      - eval_time: 4m
        alertname: PdgateWorkerStalled
        exp_alerts: []
      - eval_time: 4m
        alertname: PdgateKvPagesLeaked
        exp_alerts:
          - exp_labels: {severity: warning, instance: "leaky"}
            exp_annotations:
              summary: "leaky holds KV pages for no request"
      - eval_time: 2m
        alertname: PdgateWorkerHung
        exp_alerts:
          - exp_labels: {severity: warning, worker: "w", kind: "stuck", rank: "2", node_rank: "1"}
            exp_annotations:
              summary: "w hung: stuck, rank 2, node 1"
      - eval_time: 2m
        alertname: PdgateWorkerCrashed
        exp_alerts: []
      - eval_time: 12m
        alertname: PdgateWorkerHung
        exp_alerts: []

  - name: half a worker is listed, or a follower is taken for a worker
    interval: 30s
    input_series:
      - {series: 'pdgate_registry_rank_state{worker="w",rank="1",node_rank="1",state="missing"}', values: 1x40}
      - {series: 'pdgate_registry_rank_state{worker="w",rank="0",node_rank="0",state="ready"}', values: 1x40}
      - {series: 'pdgate_registry_stray_follower{worker="f"}', values: 1x40}
      - {series: 'pdgate_registry_worker_state{worker="p",state="misconfigured"}', values: 1x40}
      - {series: 'pdgate_registry_link_state{prefill="p",decode="d",state="broken"}', values: 1x40}
      - {series: 'pdgate_registry_link_state{prefill="p",decode="e",state="up"}', values: 1x40}
    alert_rule_test:
      - eval_time: 5m
        alertname: PdgateRankMissing
        exp_alerts: []
      - eval_time: 11m
        alertname: PdgateRankMissing
        exp_alerts:
          - exp_labels: {severity: warning, worker: "w", node_rank: "1"}
            exp_annotations:
              summary: "w is still waiting for node 1"
      - eval_time: 11m
        alertname: PdgateStrayFollower
        exp_alerts:
          - exp_labels: {severity: warning, worker: "f"}
            exp_annotations:
              summary: "f is part of a worker, but its leader is unknown"
      - eval_time: 3m
        alertname: PdgateWorkerMisconfigured
        exp_alerts:
          - exp_labels: {severity: warning, worker: "p"}
            exp_annotations:
              summary: "p cannot be used as it is listed"
      - eval_time: 3m
        alertname: PdgateLinkBroken
        exp_alerts:
          - exp_labels: {severity: warning, prefill: "p", decode: "d"}
            exp_annotations:
              summary: "KV cannot move from p to d"

  - name: a pipeline stage keeps crashing in hand-offs, as two registries both report
    interval: 30s
    input_series:
      - {series: 'pdgate_registry_incident_timestamp_seconds{instance="a",worker="w",kind="exception",rank="1",node_rank="0"}', values: _ _ 60x40}
      - {series: 'pdgate_registry_incident_timestamp_seconds{instance="b",worker="w",kind="exception",rank="1",node_rank="0"}', values: _ _ 60x40}
      - {series: 'pdgate_registry_incidents_total{instance="a",kind="exception"}', values: 0 0 1x15 2x9 3x9}
      - {series: 'pdgate_registry_incidents_total{instance="b",kind="exception"}', values: 0 0 1x15 2x9 3x9}
      - {series: 'pdgate_router_requests_total{model="m",status="200"}', values: 0+100x40}
      - {series: 'pdgate_router_attempt_failures_total{model="m",owner="link"}', values: 0+10x40}
      - {series: 'pdgate_router_fallbacks_total{model="m"}', values: 0+10x40}
    alert_rule_test:
      - eval_time: 2m
        alertname: PdgateWorkerCrashed
        exp_alerts:
          - exp_labels: {severity: warning, worker: "w", kind: "exception", rank: "1", node_rank: "0"}
            exp_annotations:
              summary: "w crashed: exception, rank 1, node 0"
      - eval_time: 12m
        alertname: PdgateCrashesRepeat
        exp_alerts: []
      - eval_time: 16m
        alertname: PdgateCrashesRepeat
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: "Workers have failed three times or more in half an hour"
      - eval_time: 7m
        alertname: PdgateHandoffsFailing
        exp_alerts:
          - exp_labels: {severity: warning, model: "m"}
            exp_annotations:
              summary: "Hand-offs of m keep failing, and are retried"
      - eval_time: 7m
        alertname: PdgateDecodesPrefilling
        exp_alerts:
          - exp_labels: {severity: warning, model: "m"}
            exp_annotations:
              summary: "No prefill of m is usable, so decodes do their work"
      - eval_time: 7m
        alertname: PdgateRequestsFailing
        exp_alerts: []

  - name: a burst overloads the cluster, and a node is lost
    interval: 30s
    input_series:
      - {series: 'pdgate_router_requests_total{model="m",status="200"}', values: 0+100x40}
      - {series: 'pdgate_router_requests_total{model="m",status="429"}', values: 0+20x40}
      - {series: 'pdgate_router_requests_total{model="m",status="503"}', values: 0+5x40}
      - {series: 'pdgate_router_time_to_first_token_seconds_bucket{model="m",le="20.0"}', values: 0+90x40}
      - {series: 'pdgate_router_time_to_first_token_seconds_bucket{model="m",le="320.0"}', values: 0+100x40}
      - {series: 'pdgate_router_time_to_first_token_seconds_bucket{model="m",le="+Inf"}', values: 0+100x40}
      - {series: 'pdgate_registry_incident_timestamp_seconds{instance="a",worker="w",kind="unreachable",node_rank="1"}', values: _ _ 60x40}
    alert_rule_test:
      - eval_time: 7m
        alertname: PdgateRequestsRefused
        exp_alerts:
          - exp_labels: {severity: warning, model: "m"}
            exp_annotations:
              summary: "Over 5% of requests for m are refused as overload"
      - eval_time: 7m
        alertname: PdgateRequestsFailing
        exp_alerts:
          - exp_labels: {severity: critical, model: "m"}
            exp_annotations:
              summary: "Over 1% of requests for m fail"
      - eval_time: 7m
        alertname: PdgateFirstTokenSlow
        exp_alerts:
          - exp_labels: {severity: warning, model: "m"}
            exp_annotations:
              summary: "1% of streams of m wait over 20 s for a token"
      - eval_time: 2m
        alertname: PdgateWorkerCrashed
        exp_alerts:
          - exp_labels: {severity: warning, worker: "w", kind: "unreachable", node_rank: "1"}
            exp_annotations:
              summary: "w crashed: unreachable, node 1"

  - name: clients that err or hang up are no fault of the cluster
    interval: 30s
    input_series:
      - {series: 'pdgate_router_requests_total{model="m",status="200"}', values: 0+10x40}
      - {series: 'pdgate_router_requests_total{model="m",status="400"}', values: 0+50x40}
      - {series: 'pdgate_router_requests_total{model="m",status="499"}', values: 0+50x40}
      - {series: 'pdgate_router_time_to_first_token_seconds_bucket{model="m",le="20.0"}', values: 0+10x40}
      - {series: 'pdgate_router_time_to_first_token_seconds_bucket{model="m",le="+Inf"}', values: 0+10x40}
    alert_rule_test:
      - eval_time: 10m
        alertname: PdgateRequestsFailing
        exp_alerts: []
      - eval_time: 10m
        alertname: PdgateRequestsRefused
        exp_alerts: []
      - eval_time: 10m
        alertname: PdgateFirstTokenSlow
        exp_alerts: []

  - name: a model's workers die and are forgotten, and the control plane fails
    interval: 30s
    input_series:
      - {series: 'pdgate_registry_model_serving{model="m"}', values: 1x4 0x9 stale}
      - {series: 'pdgate_registry_model_serving{model="fine"}', values: 1x60}
      - {series: 'pdgate_registry_connected{instance="r"}', values: 0x40}
      - {series: 'pdgate_registry_discovery_failing{instance="g"}', values: 1x40}
      - {series: 'pdgate_registry_heartbeats_refused_total{instance="g"}', values: 0+60x40}
      - {series: 'pdgate_registry_heartbeats_refused_total{instance="r"}', values: 3x40}
      - {series: 'pdgate_registry_worker_unpaired{worker="d"}', values: 1x40}
      - {series: 'pdgate_config_last_reload_successful{instance="g"}', values: 0x40}
      - {series: 'pdgate_config_last_reload_successful{instance="r"}', values: 1x40}
    alert_rule_test:
      - eval_time: 5m
        alertname: PdgateConfigRejected
        exp_alerts:
          - exp_labels: {severity: warning, instance: "g"}
            exp_annotations:
              summary: "g has rejected a change to its config or secret files"
      - eval_time: 5m
        alertname: PdgateHeartbeatsRefused
        exp_alerts:
          - exp_labels: {severity: warning, instance: "g"}
            exp_annotations:
              summary: "g refuses heartbeats for a wrong token"
      - eval_time: 11m
        alertname: PdgateWorkerUnpaired
        exp_alerts:
          - exp_labels: {severity: warning, worker: "d"}
            exp_annotations:
              summary: "d is ready, but no peer can exchange KV with it"
      - eval_time: 2m
        alertname: PdgateModelDown
        exp_alerts: []
      - eval_time: 25m
        alertname: PdgateModelDown
        exp_alerts:
          - exp_labels: {severity: critical, model: "m"}
            exp_annotations:
              summary: "No workers can serve m"
      - eval_time: 3m
        alertname: PdgateRegistryLost
        exp_alerts:
          - exp_labels: {severity: warning, instance: "r"}
            exp_annotations:
              summary: "Router r has no registry, and finds no new workers"
      - eval_time: 6m
        alertname: PdgateDiscoveryFailing
        exp_alerts:
          - exp_labels: {severity: warning, instance: "g"}
            exp_annotations:
              summary: "g cannot list pods"
      - eval_time: 3m
        alertname: PdgateRoutersGone
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: "No router can be scraped"

  - name: one model has a long queue and too few workers, and another only the wrong split
    interval: 30s
    input_series:
      - {series: 'pdgate_router_held_seconds_bucket{model="short",le="10"}', values: 0x80}
      - {series: 'pdgate_router_held_seconds_bucket{model="short",le="40"}', values: 0+9x80}
      - {series: 'pdgate_router_held_seconds_bucket{model="short",le="+Inf"}', values: 0+9x80}
      - {series: 'pdgate_router_held_seconds_bucket{model="split",le="10"}', values: 0+9x80}
      - {series: 'pdgate_router_held_seconds_bucket{model="split",le="40"}', values: 0+9x80}
      - {series: 'pdgate_router_held_seconds_bucket{model="split",le="+Inf"}', values: 0+9x80}
      - {series: 'pdgate_registry_workers_needed{model="short",role="prefill"}', values: 3x80}
      - {series: 'pdgate_registry_workers_needed{model="short",role="decode"}', values: 2x80}
      - {series: 'pdgate_registry_workers_ready{model="short",role="prefill"}', values: 2x80}
      - {series: 'pdgate_registry_workers_ready{model="short",role="decode"}', values: 2x80}
      - {series: 'pdgate_registry_workers_needed{model="split",role="prefill"}', values: 3x80}
      - {series: 'pdgate_registry_workers_needed{model="split",role="decode"}', values: 1x80}
      - {series: 'pdgate_registry_workers_ready{model="split",role="prefill"}', values: 2x80}
      - {series: 'pdgate_registry_workers_ready{model="split",role="decode"}', values: 2x80}
      - {series: 'pdgate_registry_role_changes_total{outcome="done"}', values: 0+1x80}
      - {series: 'pdgate_registry_role_changes_total{outcome="failed"}', values: 0x40 1x40}
    alert_rule_test:
      - eval_time: 15m
        alertname: PdgateQueueSlow
        exp_alerts:
          - exp_labels: {severity: warning, model: short}
            exp_annotations:
              summary: "10% of held requests for short wait over 10 s for a prefill"
      - eval_time: 35m
        alertname: PdgateWorkersShort
        exp_alerts:
          - exp_labels: {severity: warning, model: short}
            exp_annotations:
              summary: "short needs more workers than it has, however they are split"
      - {eval_time: 15m, alertname: PdgateRoleChangeFailed, exp_alerts: []}
      - eval_time: 25m
        alertname: PdgateRoleChangeFailed
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: "A worker has failed to change its role"

  - name: one tenant is refused and waits, while another is served
    interval: 30s
    input_series:
      - {series: 'pdgate_router_tenant_time_to_first_token_seconds_bucket{tenant="batch",le="20"}', values: 0x80}
      - {series: 'pdgate_router_tenant_time_to_first_token_seconds_bucket{tenant="batch",le="40"}', values: 0+9x80}
      - {series: 'pdgate_router_tenant_time_to_first_token_seconds_bucket{tenant="batch",le="+Inf"}', values: 0+9x80}
      - {series: 'pdgate_router_tenant_time_to_first_token_seconds_bucket{tenant="search",le="20"}', values: 0+9x80}
      - {series: 'pdgate_router_tenant_time_to_first_token_seconds_bucket{tenant="search",le="40"}', values: 0+9x80}
      - {series: 'pdgate_router_tenant_time_to_first_token_seconds_bucket{tenant="search",le="+Inf"}', values: 0+9x80}
      - {series: 'pdgate_router_tenant_requests_total{tenant="batch",status="200"}', values: 0+5x80}
      - {series: 'pdgate_router_tenant_requests_total{tenant="batch",status="429"}', values: 0+5x80}
      - {series: 'pdgate_router_tenant_requests_total{tenant="search",status="200"}', values: 0+50x80}
      - {series: 'pdgate_router_tenant_requests_total{tenant="search",status="429"}', values: 0+1x80}
    alert_rule_test:
      - eval_time: 20m
        alertname: PdgateTenantLimited
        exp_alerts:
          - exp_labels: {severity: warning, tenant: batch}
            exp_annotations:
              summary: "Over 20% of the requests of batch are refused"
      - eval_time: 20m
        alertname: PdgateTenantSlow
        exp_alerts:
          - exp_labels: {severity: warning, tenant: batch}
            exp_annotations:
              summary: "10% of the streams of batch wait over 20 s for a token"

  - name: one router loses a process
    interval: 30s
    input_series:
      - {series: 'pdgate_router_process_restarts_total{instance="a"}', values: 0x10 1x30}
      - {series: 'pdgate_router_process_restarts_total{instance="b"}', values: 2x40}
    alert_rule_test:
      - eval_time: 8m
        alertname: PdgateRouterProcessLost
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: "A process of router a died or froze, and was replaced"
