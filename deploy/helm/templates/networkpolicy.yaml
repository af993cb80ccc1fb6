{{- if .Values.networkPolicy.enabled }}
{{- $servers := include "endstop.selector" (list . "server") }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "endstop.name" . }}
spec:
  podSelector:
    matchLabels: {{ $servers }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8000}]
      {{- with .Values.networkPolicy.clients }}
      from:
        - podSelector:
            matchLabels: {{ include "endstop.selector" (list $ "test") }}
        {{- toYaml . | nindent 8 }}
      {{- end }}
    {{- if eq .Values.mode "ray" }}
    - from:
        - podSelector:
            matchLabels: {{ $servers }}
    - from: {{ toJson .Values.networkPolicy.operator }}
      ports: [{port: 8265}, {port: 8000}]
    {{- end }}
{{- if include "endstop.bundlesRedis" . }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "endstop.name" . }}-redis
spec:
  podSelector:
    matchLabels: {{ include "endstop.selector" (list . "redis") }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {{ $servers }}
      ports: [{port: 6379}]
{{- end }}
{{- end }}
