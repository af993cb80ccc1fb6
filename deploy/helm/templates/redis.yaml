{{- if include "endstop.bundlesRedis" . }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "endstop.name" . }}-redis
  labels: {{ include "endstop.selector" (list . "redis") }}
spec:
  selector:
    matchLabels: {{ include "endstop.selector" (list . "redis") }}
  template:
    metadata:
      labels: {{ include "endstop.selector" (list . "redis") }}
    spec:
      automountServiceAccountToken: false
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      containers:
        - name: redis
          image: {{ quote .Values.redis.image }}
          # It holds only a cache, so nothing is saved.
          args: [redis-server, --save, "", --maxmemory, 384mb, --maxmemory-policy, allkeys-lru]
          ports:
            - {name: redis, containerPort: 6379}
          readinessProbe: {exec: {command: [redis-cli, ping]}}
          resources: {{ toJson .Values.redis.resources }}
          securityContext:
            runAsNonRoot: true
            runAsUser: 999
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ include "endstop.name" . }}-redis
  labels: {{ include "endstop.selector" (list . "redis") }}
spec:
  selector: {{ include "endstop.selector" (list . "redis") }}
  ports:
    - {name: redis, port: 6379}
{{- end }}
