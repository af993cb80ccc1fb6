# A small model on KubeRay, with no GPU. `--set mode=server` runs it with no operator.
image: {tag: cpu}
model: ibm-granite/granite-4.0-350m
device: cpu
settings:
  cpu_threads: 2
pod:
  resources:
    requests: {cpu: "2", memory: 4Gi}
    limits: {memory: 6Gi}
ray:
  maxWorkers: 2
  workerGroups:
    - {name: cpu, minReplicas: 1, maxReplicas: 2}
