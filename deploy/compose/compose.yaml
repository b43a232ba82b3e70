# A router, a prefill, a decode, Prometheus and Grafana. Ports are published on loopback only.
name: pdgate

x-pdgate: &pdgate
  restart: unless-stopped
  init: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  stop_grace_period: 190s

x-worker: &worker
  <<: *pdgate
  image: pdgate-worker:0.2.0
  build: {context: ../.., dockerfile: deploy/docker/worker.Dockerfile}
  shm_size: 2gb
  volumes: ["models:/models"]
  environment:
    PDGATE_CLUSTER_TOKEN: ${PDGATE_CLUSTER_TOKEN:?set it to a secret of your own}
    PDGATE_MODEL_PATH: ${PDGATE_MODEL_PATH:-HuggingFaceTB/SmolLM2-135M-Instruct}
    HF_TOKEN: ${HF_TOKEN:-}

services:
  router:
    <<: *pdgate
    image: pdgate-router:0.2.0
    build: {context: ../.., dockerfile: deploy/docker/router.Dockerfile}
    command: router --host 0.0.0.0
    environment:
      PDGATE_CLUSTER_TOKEN: ${PDGATE_CLUSTER_TOKEN:?set it to a secret of your own}
      PDGATE_API_KEY: ${PDGATE_API_KEY:-}
    ports: ["127.0.0.1:30000:30000"]

  prefill:
    <<: *worker
    command: worker --host 0.0.0.0 --disaggregation-mode prefill --registry http://router:30000

  decode:
    <<: *worker
    command: worker --host 0.0.0.0 --disaggregation-mode decode --registry http://router:30000

  prometheus:
    image: prom/prometheus:v2.53.0
    restart: unless-stopped
    secrets: [cluster_token]
    volumes:
      - ./prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ../chart/monitoring/alerts.yml:/etc/prometheus/alerts.yml:ro
      - prometheus:/prometheus
    ports: ["127.0.0.1:9090:9090"]

  grafana:
    image: grafana/grafana:11.1.0
    restart: unless-stopped
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/pdgate/grafana.json
    volumes:
      - ./grafana-datasource.yml:/etc/grafana/provisioning/datasources/pdgate.yml:ro
      - ./grafana-dashboards.yml:/etc/grafana/provisioning/dashboards/pdgate.yml:ro
      - ../chart/monitoring/grafana.json:/etc/pdgate/grafana.json:ro
    ports: ["127.0.0.1:3000:3000"]

secrets:
  cluster_token: {environment: PDGATE_CLUSTER_TOKEN}

volumes:
  models:
  prometheus:
