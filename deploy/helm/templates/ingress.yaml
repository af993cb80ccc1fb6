{{- if .Values.ingress.enabled }}
{{- $host := required "ingress.host is needed" .Values.ingress.host }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: {{ include "endstop.name" . }}
  {{- /* Streams must not be buffered, and a whole reply may take minutes. */}}
  {{- $nginx := dict }}
  {{- range $name, $value := dict "buffering" "off" "read-timeout" "3600" "body-size" "8m" }}
  {{- $_ := set $nginx (print "nginx.ingress.kubernetes.io/proxy-" $name) $value }}
  {{- end }}
  annotations: {{ merge (deepCopy .Values.ingress.annotations) $nginx | toJson }}
spec:
  {{- with .Values.ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- with .Values.ingress.tlsSecret }}
  tls: [{hosts: [{{ quote $host }}], secretName: {{ quote . }}}]
  {{- end }}
  rules:
    - host: {{ quote $host }}
      http:
        paths:
          {{- /* /metrics is left out, since it needs no key. */}}
          {{- $root := or .Values.settings.root_path (get .Values.settings "root-path") | trimAll "/" }}
          {{- range list "/v1" "/tokenize" "/detokenize" }}
          - path: {{ with $root }}/{{ . }}{{ end }}{{ . }}
            pathType: Prefix
            backend:
              service: {name: {{ include "endstop.service" $ }}, port: {number: 8000}}
          {{- end }}
{{- end }}
