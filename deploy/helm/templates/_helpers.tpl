{{/* The name is short enough for the suffixes that KubeRay adds. The alerts look for "endstop" in it. */}}
{{- define "endstop.name" -}}
{{- if and (contains "endstop" .Release.Name) (le (len .Release.Name) 40) -}}
{{ .Release.Name }}
{{- else -}}
{{ .Release.Name | trunc 32 | trimSuffix "-" }}-endstop
{{- end -}}
{{- end }}

{{/* KubeRay names a RayService's Service itself. */}}
{{- define "endstop.service" -}}
{{ include "endstop.name" . }}{{ if eq .Values.mode "ray" }}-serve-svc{{ end }}
{{- end }}

{{/* Takes the root and a component. */}}
{{- define "endstop.selector" -}}
{app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}, app.kubernetes.io/component: {{ last . }}}
{{- end }}

{{/* Takes the root and a setting's name. Gives its values in `settings` and `env`, as a JSON list. */}}
{{- define "endstop.given" -}}
{{- $values := (first .).Values }}
{{- $name := last . }}
{{- $found := list }}
{{- range $key, $value := $values.settings }}
{{- if eq (replace "-" "_" $key | lower) $name }}{{ $found = append $found (toJson $value | trimAll "\"") }}{{ end }}
{{- end }}
{{- range $values.env }}
{{- if eq (upper .name) (print "ENDSTOP_" (upper $name)) }}
{{- $found = append $found (ternary "a valueFrom" (.value | default "" | toString) (hasKey . "valueFrom")) }}
{{- end }}
{{- end }}
{{- compact $found | toJson }}
{{- end }}

{{- define "endstop.bundlesRedis" -}}
{{ if and .Values.redis.bundled (not (or .Values.redis.url .Values.secrets.redisUrl.name)) }}yes{{ end }}
{{- end }}

{{- define "endstop.image" -}}
image: {{ printf "%s:%s" .Values.image.repository .Values.image.tag | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
securityContext: {{ include "endstop.restricted" . }}
{{- end }}

{{- define "endstop.restricted" -}}
{runAsNonRoot: true, runAsUser: 1000, allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}, seccompProfile: {type: RuntimeDefault}}
{{- end }}

{{/* Takes a variable's name and an entry of `secrets`. */}}
{{- define "endstop.secret" -}}
{{- if (last .).name -}}
- {name: {{ first . }}, valueFrom: {secretKeyRef: {{ last . | toJson }}}}
{{- end -}}
{{- end }}

{{/* The entry of `secrets` for the metrics key, or else for the chart's own, as JSON. */}}
{{- define "endstop.metricsKey" -}}
{{- if (.Values.secrets.metricsKey).name -}}
{{ merge (dict) .Values.secrets.metricsKey (dict "key" "metrics-key") | toJson }}
{{- else if .Values.monitoring.podMonitor -}}
{"name": "{{ include "endstop.name" . }}-metrics", "key": "metrics-key"}
{{- else -}}
{}
{{- end -}}
{{- end }}

{{- define "endstop.accessEnv" -}}
{{ include "endstop.secret" (list "ENDSTOP_METRICS_API_KEY" (include "endstop.metricsKey" . | fromJson)) }}
{{ include "endstop.secret" (list "ENDSTOP_API_KEY" .Values.secrets.apiKey) }}
{{ include "endstop.secret" (list "ENDSTOP_NAMED_API_KEY" (.Values.secrets.namedApiKeys | default dict)) }}
{{- range .Values.env }}
- {{ toJson . }}
{{- end }}
{{ include "endstop.secret" (list "ENDSTOP_REDIS" .Values.secrets.redisUrl) }}
{{- if include "endstop.bundlesRedis" . }}
- {name: ENDSTOP_REDIS, value: "redis://{{ include "endstop.name" . }}-redis:6379"}
{{- else if and .Values.redis.url (not .Values.secrets.redisUrl.name) }}
- {name: ENDSTOP_REDIS, value: {{ quote .Values.redis.url }}}
{{- end }}
{{- end }}

{{/* Takes the root, resources, and a number of GPUs to add to their limits. */}}
{{- define "endstop.resources" -}}
{{- $gpus := ternary (dict "limits" (dict "nvidia.com/gpu" (last .))) dict (eq (first .).Values.device "cuda") -}}
{{ merge (deepCopy (index . 1)) $gpus | toJson }}
{{- end }}

{{/* Takes the values in a pod that holds the model, and "" in any other. */}}
{{- define "endstop.mounts" -}}
[{name: models, mountPath: /models}, {name: shm, mountPath: /dev/shm}
{{- with . }}
{{- if .lora.existingClaim }}, {name: adapters, mountPath: /adapters, readOnly: true}{{ end }}
{{- with (.tasks).existingClaim }}, {name: {{ ternary "adapters" "tasks" (eq . $.lora.existingClaim) }}, mountPath: /tasks, readOnly: true}{{ end }}
{{- end }}]
{{- end }}

{{/* The setting for `tasks`, as JSON. */}}
{{- define "endstop.taskSettings" -}}
{{- if and (eq .Values.mode "sidecar") (or (.Values.tasks).folders (.Values.tasks).existingClaim) }}
{{- fail "tasks need Endstop's own worker. Set mode to ray or server" }}
{{- end }}
{{- with (.Values.tasks).folders }}{{ dict "task" (toJson .) | toJson }}{{ else }}{}{{ end }}
{{- end }}

{{/* The settings for `lora`, as JSON. The list is JSON too, so a path may hold any character. */}}
{{- define "endstop.loraSettings" -}}
{{- if and (eq .Values.mode "sidecar") (or .Values.lora.modules .Values.lora.existingClaim) }}
{{- fail "lora is for Endstop's own worker. In sidecar mode, give vLLM its adapters in vllm.args" }}
{{- end }}
{{- with .Values.lora.modules }}{{ dict "enable_lora" true "lora_modules" (toJson .) | toJson }}{{ else }}{}{{ end }}
{{- end }}

{{/* Takes the root and values like those of `pod`. */}}
{{- define "endstop.podMetadata" -}}
{labels: {{ include "endstop.selector" (list (first .) "server") }}, annotations: {{ (last .).annotations | default dict | toJson }}}
{{- end }}

{{/* All of a pod's spec but its containers. Takes the root and values like those of `pod`. */}}
{{- define "endstop.pod" -}}
{{- $values := (first .).Values -}}
{{- $pod := last . -}}
enableServiceLinks: false
terminationGracePeriodSeconds: {{ add $values.shutdownTimeout 20 }}
imagePullSecrets: {{ toJson $values.imagePullSecrets }}
securityContext: {fsGroup: 1000, fsGroupChangePolicy: OnRootMismatch}
{{- with $pod.runtimeClassName }}
runtimeClassName: {{ quote . }}
{{- end }}
nodeSelector: {{ toJson $pod.nodeSelector }}
tolerations: {{ toJson $pod.tolerations }}
affinity: {{ toJson ($pod.affinity | default dict) }}
volumes:
  - name: shm
    emptyDir: {medium: Memory, sizeLimit: {{ $pod.sharedMemory | default "1Gi" }}}
  - name: models
    {{- if and (not $pod.noModel) (or $values.modelCache.existingClaim $values.modelCache.create) }}
    persistentVolumeClaim:
      claimName: {{ $values.modelCache.existingClaim | default (printf "%s-models" (include "endstop.name" (first .))) | quote }}
    {{- else }}
    emptyDir: {}
    {{- end }}
  {{- if not (or $pod.noModel $pod.noAdapters) }}
  {{- if $values.lora.existingClaim }}
  - name: adapters
    persistentVolumeClaim: {claimName: {{ quote $values.lora.existingClaim }}, readOnly: true}
  {{- end }}
  {{- /* A claim that holds both the adapters and the tasks is one volume, mounted twice. */}}
  {{- if and ($values.tasks).existingClaim (ne ($values.tasks).existingClaim $values.lora.existingClaim) }}
  - name: tasks
    persistentVolumeClaim: {claimName: {{ quote $values.tasks.existingClaim }}, readOnly: true}
  {{- end }}
  {{- end }}
{{- end }}
