global:
  scrape_interval: 5s
  evaluation_interval: 5s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: pdgate-router
    static_configs:
      - targets: ["router:30000"]

  # The registry knows every node of every worker.
  - job_name: pdgate-workers
    http_sd_configs:
      - url: http://router:30000/targets
        refresh_interval: 10s
        authorization:
          type: Bearer
          credentials_file: /run/secrets/cluster_token
