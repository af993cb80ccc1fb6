# docker compose up: the API is on 127.0.0.1:8000, and Grafana on 127.0.0.1:3000.
# With a GPU: docker compose -f docker-compose.yml -f deploy/compose.gpu.yml up
name: endstop

x-service: &service
  restart: unless-stopped

x-check: &check
  interval: 10s
  timeout: 5s

services:
  endstop:
    <<: *service
    image: endstop:cpu
    build: {context: ., dockerfile: deploy/Dockerfile, target: cpu}
    # Each start makes a key for /metrics, which Prometheus reads from a volume.
    entrypoint:
      - sh
      - -ec
      - |
        python -c 'import secrets; print(secrets.token_hex(24))' > /run/endstop/metrics-key
        export ENDSTOP_METRICS_API_KEY=$$(cat /run/endstop/metrics-key)
        exec "$$@"
      - sh
    command: [endstop, serve, --ray]
    environment:
      ENDSTOP_REDIS: redis://redis:6379
      ENDSTOP_MODEL: ${ENDSTOP_MODEL:-}
      ENDSTOP_TASK: ${ENDSTOP_TASK:-}
      ENDSTOP_REPLICAS: ${ENDSTOP_REPLICAS:-}
      ENDSTOP_API_KEY: ${ENDSTOP_API_KEY:-}
      # The container listens on every interface, but its port is published on loopback.
      ENDSTOP_ALLOWED_HOSTS: endstop,${ENDSTOP_ALLOWED_HOSTS:-}
      ENDSTOP_ALLOWED_ORIGINS: ${ENDSTOP_ALLOWED_ORIGINS:-}
      ENDSTOP_STORE_RESPONSES: ${ENDSTOP_STORE_RESPONSES:-}
      HF_TOKEN: ${HF_TOKEN:-}
    ports: ["127.0.0.1:8000:8000"]
    # TASKS_FOLDER is a folder of the host's, such as ./tasks. Without it, /tasks is an empty volume.
    volumes: ["models:/models", "metrics-key:/run/endstop", "${TASKS_FOLDER:-tasks}:/tasks:ro"]
    init: true
    shm_size: 1gb
    stop_grace_period: 45s
    depends_on:
      redis: {condition: service_healthy}
    healthcheck:
      <<: *check
      test: [CMD, wget, -qO-, "http://127.0.0.1:8000/ready"]
      start_period: 30m # The first start downloads the model.

  redis:
    <<: *service
    image: redis:7.4-alpine
    # Endstop keeps grammars and responses each within its own budget, so Redis evicts nothing.
    # The memory is 1.5 times the two budgets, of 256 MiB each, and 64 MiB more.
    command: [redis-server, --save, "", --maxmemory, 832mb, --maxmemory-policy, noeviction,
      --dir, /data, --appendonly, "yes", --appendfsync, always]
    volumes: ["redis:/data"]
    healthcheck:
      <<: *check
      test: [CMD, redis-cli, -e, ping]
      start_period: 2m # Redis loads its saved data before it answers.

  prometheus:
    <<: *service
    image: prom/prometheus:v3.5.0
    volumes:
      - ./deploy/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./deploy/helm/files/alerts.yml:/etc/prometheus/alerts.yml:ro
      - metrics:/prometheus
      - metrics-key:/run/endstop:ro
    healthcheck:
      <<: *check
      test: [CMD, wget, -qO-, "http://127.0.0.1:9090/-/ready"]

  grafana:
    <<: *service
    image: grafana/grafana:12.1.0
    environment:
      # There is no account and so no password. Whoever reaches the port can look, and no more.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_AUTH_BASIC_ENABLED: "false"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/dashboards/endstop.json
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./deploy/grafana/datasources.yml:/etc/grafana/provisioning/datasources/endstop.yml:ro
      - ./deploy/grafana/dashboards.yml:/etc/grafana/provisioning/dashboards/endstop.yml:ro
      - ./deploy/helm/files/dashboards:/etc/dashboards:ro
    depends_on:
      prometheus: {condition: service_healthy}
    healthcheck:
      <<: *check
      test: [CMD, wget, -qO-, "http://127.0.0.1:3000/api/health"]

volumes:
  models:
  tasks:
  redis:
  metrics:
  metrics-key:
