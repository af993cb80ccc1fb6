apiVersion: v1
kind: Pod
metadata:
  name: {{ include "endstop.name" . }}-test
  labels: {{ include "endstop.selector" (list . "test") }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  restartPolicy: Never
  automountServiceAccountToken: false
  imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
  containers:
    - name: test
      {{- include "endstop.image" . | nindent 6 }}
      env:
        - {name: URL, value: "http://{{ include "endstop.service" . }}:8000"}
        {{- include "endstop.secret" (list "KEYS" .Values.secrets.apiKey) | nindent 8 }}
        {{- include "endstop.secret" (list "NAMED_KEYS" (.Values.secrets.namedApiKeys | default dict)) | nindent 8 }}
      command:
        - python
        - -c
        - |
          import os, httpx
          named = os.environ.get("NAMED_KEYS", "").partition("=")[2]
          key = (os.environ.get("KEYS") or named or "none").replace(",", " ").split()[0]
          reply = httpx.post(
              os.environ["URL"] + "/v1/chat/completions",
              headers={"Authorization": "Bearer " + key},
              json={
                  "messages": [{"role": "user", "content": "Is the sea salty?"}],
                  "structured_outputs": {"choice": ["yes", "no"]},
                  "max_tokens": 200,
              },
              timeout=240,
          )
          print(reply.text)
          assert reply.json()["choices"][0]["message"]["content"] in ("yes", "no")
