{{- if include "endstop.bundlesRedis" . }}
{{- $saves := include "endstop.storesResponses" . }}
{{- $storage := .Values.redis.storage | default dict }}
{{- $mebibytes := include "endstop.redisMebibytes" . }}
{{- /* Redis forks to compact its file, and each page that then changes is held twice. */}}
{{- $resources := dict "requests" (dict "memory" (print $mebibytes "Mi")) "limits" (dict "memory" (print (mul 2 $mebibytes) "Mi")) }}
{{- $resources = mergeOverwrite $resources (deepCopy (.Values.redis.resources | default dict)) }}
{{- $limit := list "redis.resources.limits.memory" (print (toJson $resources.limits.memory | trimAll "\"") "B") }}
{{- if lt (include "endstop.bytes" $limit | int64) (mul $mebibytes 1048576) }}
{{- fail (printf "redis.resources.limits.memory is less than the %sMi that Redis's budgets need. Make it %dMi, or leave it out" $mebibytes (mul 2 $mebibytes)) }}
{{- end }}
{{- if and $saves (not $storage.existingClaim) }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ include "endstop.name" . }}-redis
spec:
  accessModes: [ReadWriteOnce]
  {{- with $storage.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    {{- /* The file doubles before Redis compacts it into another. A claim can't shrink, hence the floor. */}}
    requests: {storage: {{ $storage.size | default (print (max 8192 (mul 4 $mebibytes)) "Mi") }}}
---
{{- end }}
# This is a StatefulSet, since a Deployment could have two pods write one file.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ include "endstop.name" . }}-redis
  labels: {{ include "endstop.selector" (list . "redis") }}
spec:
  serviceName: {{ include "endstop.name" . }}-redis
  # Otherwise a pod that can't start would hold up the upgrade that fixes it.
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{ include "endstop.selector" (list . "redis") }}
  template:
    metadata:
      labels: {{ include "endstop.selector" (list . "redis") }}
    spec:
      automountServiceAccountToken: false
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      securityContext: {fsGroup: 999, fsGroupChangePolicy: OnRootMismatch}
      {{- if $saves }}
      volumes:
        - name: data
          persistentVolumeClaim:
            claimName: {{ $storage.existingClaim | default (print (include "endstop.name" .) "-redis") | quote }}
      {{- end }}
      containers:
        - name: redis
          image: {{ quote .Values.redis.image }}
          # Endstop keeps grammars and responses each within its own budget, so Redis evicts nothing.
          args: [redis-server, --save, "", --maxmemory, {{ $mebibytes }}mb, --maxmemory-policy, noeviction
            {{- if $saves }}, --dir, /data, --appendonly, "yes", --appendfsync, always{{ end }}]
          {{- if $saves }}
          volumeMounts: [{name: data, mountPath: /data}]
          {{- end }}
          ports:
            - {name: redis, containerPort: 6379}
          # With -e, the probe fails while Redis is still loading its data.
          readinessProbe: {exec: {command: [redis-cli, -e, ping]}, periodSeconds: 2}
          resources: {{ toJson $resources }}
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
