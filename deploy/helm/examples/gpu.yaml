# Qwen3-8B on 2 to 8 GPUs of two kinds, behind an Ingress, with keys and monitoring.
ray:
  minWorkers: 2
  maxWorkers: 8
  workerGroups:
    - name: h100
      minReplicas: 2
      maxReplicas: 4
      nodeSelector: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3}
    - name: l40s
      minReplicas: 0
      maxReplicas: 4
      nodeSelector: {nvidia.com/gpu.product: NVIDIA-L40S}
settings:
  max_model_len: 16384
  served_model_name: [qwen3]
pod:
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
secrets:
  apiKey: {name: endstop-keys}
  hubToken: {name: hugging-face}
modelCache: {create: true}
ingress: {enabled: true, host: llm.example.com, tlsSecret: llm-tls}
monitoring: {podMonitor: true, alerts: true, dashboards: true}
