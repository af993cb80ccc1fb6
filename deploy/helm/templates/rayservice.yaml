{{- define "endstop.rayEnv" -}}
# Serve's proxies read these variables from the pod, to avoid thread hops and the object store.
- {name: RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD, value: "0"}
- {name: RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP, value: "0"}
- {name: RAY_SERVE_USE_GRPC_BY_DEFAULT, value: "1"}
- {name: RAY_SERVE_REPLICA_GRPC_MAX_MESSAGE_LENGTH, value: "2147483647"}
{{ include "endstop.secret" (list "HF_TOKEN" .Values.secrets.hubToken) }}
{{ include "endstop.accessEnv" . }}
{{- end }}

{{- define "endstop.drain" -}}
# Serve sends a draining node no more requests, and starts its replica elsewhere.
preStop:
  exec:
    command:
      - sh
      - -c
      - >-
        ray drain-node --reason DRAIN_NODE_REASON_PREEMPTION --reason-message stopping
        --deadline-remaining-seconds {{ .Values.shutdownTimeout }}; sleep {{ add .Values.shutdownTimeout 5 }}
{{- end }}

{{- if eq .Values.mode "ray" }}
{{- $ray := .Values.ray }}
{{- /* Requests don't use the object store. At Ray's default size, the store would outgrow /dev/shm and go to disk. */}}
{{- $objectStore := "object-store-memory: \"268435456\"" }}
{{- range .Values.env }}
{{- /* KubeRay would leave a user's token in the pods, but use its own for itself and the autoscaler. */}}
{{- if hasPrefix "RAY_AUTH_" .name }}
{{- fail (printf "Take %s out of env: KubeRay makes Ray's token, and gives it to the pods" .name) }}
{{- end }}
{{- end }}
{{- $room := 0 }}
{{- range $ray.workerGroups }}{{ $room = add $room .maxReplicas }}{{ end }}
{{- if or (gt (int $ray.minWorkers) (int $ray.maxWorkers)) (gt (int $ray.maxWorkers) (int $room)) }}
{{- fail "ray.maxWorkers must be at least ray.minWorkers, and at most the worker groups' maxReplicas together" }}
{{- end }}
{{- $args := dict "model" .Values.model "device" .Values.device "shutdown_timeout" .Values.shutdownTimeout }}
{{- $settings := dict }}
{{- range $name, $value := .Values.settings }}{{ $_ := set $settings (replace "-" "_" $name) $value }}{{ end }}
{{- $args = merge $args (include "endstop.loraSettings" . | fromJson) (include "endstop.taskSettings" . | fromJson) (omit $settings "target_ongoing_requests") }}
{{- $sequences := $settings.max_num_seqs | default (ternary 256 64 (eq .Values.device "cuda")) }}
{{- if and (eq .Values.device "cpu") (not $args.cpu_threads) }}
{{- fail "With device cpu, set settings.cpu_threads to the cores of a worker pod" }}
{{- end }}
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: {{ include "endstop.name" . }}
  labels: {{ include "endstop.selector" (list . "server") }}
spec:
  upgradeStrategy:
    type: {{ $ray.upgradeStrategy }}
  # The old cluster finishes its streams before it goes.
  rayClusterDeletionDelaySeconds: {{ add .Values.shutdownTimeout 20 }}
  serveConfigV2: |
    http_options: {host: 0.0.0.0, port: 8000, keep_alive_timeout_s: 75}
    applications:
      - name: endstop
        import_path: endstop.cluster:build_app
        # Any change to args replaces every replica, so the replica counts are kept out of args.
        args: {{ toJson $args }}
        deployments:
          - name: Worker
            num_replicas: auto
            autoscaling_config:
              min_replicas: {{ $ray.minWorkers }}
              max_replicas: {{ $ray.maxWorkers }}
              target_ongoing_requests: {{ $settings.target_ongoing_requests | default (max 1 (div $sequences 2)) }}
            max_surge_percent: {{ ternary 25 0 (gt (int $room) (int $ray.minWorkers)) }}
          - name: Gateway
            num_replicas: {{ $ray.gateways }}
            ray_actor_options: {num_cpus: 0, resources: {gateway: 1}}
          - name: Ledger
            ray_actor_options: {num_cpus: 0, resources: {"node:__internal_head__": 0.001}}
  # KubeRay adds its own probes of Ray and of Serve's proxy to each pod.
  rayClusterConfig:
    rayVersion: {{ quote $ray.version }}
    # Ray doesn't start without a token. KubeRay makes one, in a Secret named after the RayCluster.
    authOptions: {mode: token}
    enableInTreeAutoscaling: true
    autoscalerOptions:
      # This autoscaler needs a failed pod replaced, not restarted.
      # KubeRay does that only if the version is named.
      version: v2
      securityContext: {{ include "endstop.restricted" . }}
    {{- with ($ray.faultTolerance).redisAddress }}
    gcsFaultToleranceOptions:
      redisAddress: {{ quote . }}
      {{- if ($ray.faultTolerance.redisPassword).name }}
      redisPassword: {valueFrom: {secretKeyRef: {{ toJson $ray.faultTolerance.redisPassword }}}}
      {{- end }}
    {{- end }}
    headGroupSpec:
      # A worker claims a core, and a gateway its own resource, so neither lands here.
      rayStartParams: {num-cpus: "0", num-gpus: "0", dashboard-host: 0.0.0.0, {{ $objectStore }}}
      template:
        metadata: {{ include "endstop.podMetadata" (list . $ray.head) }}
        spec:
          {{- include "endstop.pod" (list . (merge (dict "noModel" true) $ray.head)) | nindent 10 }}
          containers:
            - name: ray-head
              {{- include "endstop.image" . | nindent 14 }}
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
              env: {{ include "endstop.rayEnv" . | fromYamlArray | toJson }}
              resources: {{ toJson $ray.head.resources }}
              volumeMounts: {{ include "endstop.mounts" "" }}
    workerGroupSpecs:
      {{- range $ray.workerGroups }}
      {{- $pod := merge (deepCopy .) $.Values.pod }}
      - groupName: {{ quote .name }}
        minReplicas: {{ .minReplicas }}
        maxReplicas: {{ .maxReplicas }}
        rayStartParams: {num-cpus: {{ $args.cpu_threads | default 1 | quote }}, {{ $objectStore }}}
        template:
          metadata: {{ include "endstop.podMetadata" (list $ $pod) }}
          spec:
            {{- include "endstop.pod" (list $ $pod) | nindent 12 }}
            containers:
              - name: ray-worker
                {{- include "endstop.image" $ | nindent 16 }}
                ports:
                  - {name: serve, containerPort: 8000}
                env: {{ include "endstop.rayEnv" $ | fromYamlArray | toJson }}
                resources: {{ include "endstop.resources" (list $ $pod.resources 1) }}
                volumeMounts: {{ include "endstop.mounts" $.Values }}
                lifecycle:
                  {{- include "endstop.drain" $ | nindent 18 }}
      {{- end }}
      {{- /* A claim that only one node can mount stays with the workers, and gateways fetch their own tokenizer. */}}
      {{- $volumes := dict "noAdapters" true "noModel" (eq .Values.modelCache.accessMode "ReadWriteOnce") }}
      {{- $pod := merge $volumes ($ray.gatewayPod | default $ray.head) }}
      - groupName: endstop-gateways
        minReplicas: {{ $ray.gateways }}
        # In a rolling update, new gateways start before the old ones stop.
        maxReplicas: {{ mul 2 $ray.gateways }}
        rayStartParams: {num-cpus: "0", num-gpus: "0", resources: '"{\"gateway\": 1}"', {{ $objectStore }}}
        template:
          metadata: {{ include "endstop.podMetadata" (list . $pod) }}
          spec:
            {{- include "endstop.pod" (list . $pod) | nindent 12 }}
            containers:
              - name: ray-gateway
                {{- include "endstop.image" . | nindent 16 }}
                ports:
                  - {name: serve, containerPort: 8000}
                env: {{ include "endstop.rayEnv" . | fromYamlArray | toJson }}
                resources: {{ toJson $pod.resources }}
                volumeMounts: {{ include "endstop.mounts" "" }}
                lifecycle:
                  {{- include "endstop.drain" . | nindent 18 }}
{{- end }}
