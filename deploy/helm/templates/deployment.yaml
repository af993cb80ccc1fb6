{{- /*
vLLM writes the model cache as root, so the sidecar can only read what vLLM has fetched.
The sidecar gets a cache of its own if vLLM's would lack its files: for another tokenizer, or
if vLLM pins a revision or keeps its cache elsewhere.
*/}}
{{- define "endstop.sidecarCacheEnv" -}}
{{- $names := list }}
{{- range .Values.env }}{{ $names = append $names .name }}{{ end }}
{{- $named := without (include "endstop.given" (list . "tokenizer") | fromJsonArray) "auto" }}
{{- $moved := false }}
{{- range .Values.vllm.env }}{{ $moved = or $moved (has .name (list "HF_HOME" "HF_HUB_CACHE")) }}{{ end }}
{{- if or (has "HF_HOME" $names) (has "HF_HUB_OFFLINE" $names) }}
{{- else if or $named $moved (contains "--revision" (join " " .Values.vllm.args)) -}}
- {name: HF_HOME, value: /home/endstop/huggingface}
{{- else -}}
- {name: HF_HUB_OFFLINE, value: "1"}
{{- end }}
{{- end }}

{{- if ne .Values.mode "ray" }}
{{- $sidecar := eq .Values.mode "sidecar" }}
{{- $settings := dict "host" "0.0.0.0" "port" 8000 "shutdown_timeout" .Values.shutdownTimeout }}
{{- if $sidecar }}
{{- $_ := set $settings "upstream" "http://127.0.0.1:8001" }}
{{- else }}
{{- $settings = merge $settings (dict "model" .Values.model "device" .Values.device) }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "endstop.name" . }}
  labels: {{ include "endstop.selector" (list . "server") }}
spec:
  replicas: {{ .Values.replicas }}
  progressDeadlineSeconds: 3600
  selector:
    matchLabels: {{ include "endstop.selector" (list . "server") }}
  template:
    metadata: {{ include "endstop.podMetadata" (list . .Values.pod) }}
    spec:
      automountServiceAccountToken: false
      {{- include "endstop.pod" (list . .Values.pod) | nindent 6 }}
      containers:
        - name: endstop
          {{- include "endstop.image" . | nindent 10 }}
          command: [endstop, {{ ternary "sidecar" "serve" $sidecar }}]
          ports:
            - {name: serve, containerPort: 8000}
          env:
            {{- /* Kubernetes would read $(NAME) in a value as a variable, so $ is doubled. */}}
            {{- range $name, $value := merge $settings (include "endstop.loraSettings" . | fromJson) (include "endstop.taskSettings" . | fromJson) .Values.settings }}
            {{- $text := ternary $value (toJson $value) (kindIs "string" $value) }}
            {{- if kindIs "slice" $value }}{{ $text = join "," $value }}{{ end }}
            - {name: ENDSTOP_{{ $name | replace "-" "_" | upper }}, value: {{ replace "$" "$$" $text | quote }}}
            {{- end }}
            {{- include "endstop.accessEnv" . | nindent 12 }}
            {{- include "endstop.secret" (list "HF_TOKEN" .Values.secrets.hubToken) | nindent 12 }}
            {{- if $sidecar }}{{ include "endstop.sidecarCacheEnv" . | nindent 12 }}{{ end }}
          # The first start downloads the model.
          startupProbe: {httpGet: {path: /health, port: serve}, periodSeconds: 5, failureThreshold: 720}
          livenessProbe: {httpGet: {path: /health, port: serve}, timeoutSeconds: 5}
          readinessProbe: {httpGet: {path: /ready, port: serve}, periodSeconds: 5, timeoutSeconds: 5}
          lifecycle:
            # The pod waits until the Service has stopped sending requests to it.
            preStop: {exec: {command: [sleep, "5"]}}
          {{- if $sidecar }}
          resources: {{ toJson .Values.vllm.sidecarResources }}
          # The sidecar reads the tokenizer that vLLM has fetched.
          volumeMounts: [{name: models, mountPath: /models}]
        - name: vllm
          image: {{ quote .Values.vllm.image }}
          # vLLM listens on loopback, so the sidecar is the only way in. Its /ready covers both,
          # and vLLM's own probes run inside the container.
          command: [vllm, serve, {{ quote .Values.model }}, --host=127.0.0.1, --port=8001]
          args: {{ toJson .Values.vllm.args }}
          env:
            - {name: HF_HOME, value: /models/huggingface}
            # The sidecar checks a media address's host, and can't see where that redirects.
            - {name: VLLM_MEDIA_URL_ALLOW_REDIRECTS, value: "0"}
            {{- include "endstop.secret" (list "HF_TOKEN" .Values.secrets.hubToken) | nindent 12 }}
            {{- range .Values.vllm.env }}
            - {{ toJson . }}
            {{- end }}
          securityContext: {{ .Values.vllm.securityContext | default dict | toJson }}
          {{- $health := list "python3" "-c" "import urllib.request as r; r.build_opener(r.ProxyHandler({})).open('http://127.0.0.1:8001/health')" }}
          startupProbe: {exec: {command: {{ toJson $health }}}, periodSeconds: 5, timeoutSeconds: 5, failureThreshold: 720}
          livenessProbe: {exec: {command: {{ toJson $health }}}, timeoutSeconds: 10}
          readinessProbe: {exec: {command: {{ toJson $health }}}, timeoutSeconds: 10}
          lifecycle:
            # vLLM must outlast the sidecar's last streams.
            preStop: {exec: {command: [sleep, {{ add .Values.shutdownTimeout 7 | quote }}]}}
          {{- end }}
          resources: {{ include "endstop.resources" (list . .Values.pod.resources (ternary .Values.vllm.gpus 1 $sidecar)) }}
          volumeMounts: {{ include "endstop.mounts" .Values }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ include "endstop.service" . }}
  labels: {{ include "endstop.selector" (list . "server") }}
spec:
  selector: {{ include "endstop.selector" (list . "server") }}
  ports:
    - {name: serve, port: 8000, targetPort: serve}
{{- end }}
