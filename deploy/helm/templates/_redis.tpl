{{- define "endstop.storesResponses" -}}
{{- range include "endstop.given" (list . "store_responses") | fromJsonArray }}
{{- if not (has (lower .) (list "false" "f" "no" "n" "off" "0")) }}yes{{ end }}
{{- end }}
{{- end }}

{{/* Takes a name and a size, and reads it as a flag would: 8k and 8kB are 8,000; 8K and 8KiB are 8,192. */}}
{{- define "endstop.bytes" -}}
{{- $size := last . }}
{{- if not (regexMatch `(?i)^\d+(\.\d+)? ?([kmgt]i?b|[kmgt]?b?)$` $size) }}
{{- fail (printf "The bundled Redis is sized by %s, so that must be a size such as 1GiB, not %s" (first .) $size) }}
{{- end }}
{{- $unit := regexFind `[a-zA-Z]*$` $size }}
{{- $base := ternary 1024 1000 (regexMatch `^([KMGT]|.[iI].)$` $unit) }}
{{- $bytes := regexFind `^[\d.]+` $size | float64 }}
{{- range get (dict "k" 1 "m" 2 "g" 3 "t" 4) (lower $unit | trunc 1) | int | until }}{{ $bytes = mulf $bytes $base }}{{ end }}
{{- round $bytes 0 | int64 }}
{{- end }}

{{/* Takes the root and the name of a budget in Redis. The default is the setting's own. */}}
{{- define "endstop.budget" -}}
{{- $name := last . }}
{{- $bytes := 0 }}
{{- range include "endstop.given" . | fromJsonArray | default (list "256MiB") }}
{{- $bytes = max $bytes (include "endstop.bytes" (list $name .)) }}
{{- end }}
{{- $bytes }}
{{- end }}

{{/* Redis's allocator and tables add up to half to the entries, and its clients need buffers. */}}
{{- define "endstop.redisMebibytes" -}}
{{- $bytes := include "endstop.budget" (list . "redis_max_bytes") }}
{{- if include "endstop.storesResponses" . }}
{{- $bytes = add $bytes (include "endstop.budget" (list . "stored_response_bytes")) }}
{{- end }}
{{- divf (mulf $bytes 1.5) 1048576 | ceil | add 64 }}
{{- end }}
