# ray: a KubeRay RayService. server: a Deployment of servers without Ray.
# sidecar: a Deployment of vLLM with the sidecar beside it. The last two need no operator.
mode: ray

# Build deploy/Dockerfile and push it to your own registry.
image:
  repository: endstop
  tag: cuda
  pullPolicy: IfNotPresent
imagePullSecrets: []

model: Qwen/Qwen3-8B
# cuda gives each worker one GPU.
device: cuda
# Any other flag in docs/settings.md, such as max_model_len: 8192.
settings: {}
# More variables for Endstop's containers, as Kubernetes takes them: {name: NAME, value: VALUE}.
env: []
# LoRA adapters, in the ray and server modes. A request picks one by its name.
lora:
  # Each is {name: NAME, path: PATH}. PATH is a name on the hub, or a folder under /adapters.
  modules: []
  # A claim of yours, mounted read-only at /adapters in each pod that holds the model.
  existingClaim: ""
# Tasks from `endstop fit`, in the ray and server modes. `model` must be their base model, or a copy.
tasks:
  # Each is {name: NAME, path: PATH}. A request gives NAME as its model. PATH is a folder under /tasks.
  folders: []
  # A claim of yours, mounted read-only at /tasks in each pod that holds the model.
  existingClaim: ""
# Seconds that running requests get when a pod stops.
shutdownTimeout: 60

# Each entry is a key of a Secret that you make. An entry with no name isn't used.
secrets:
  apiKey: {name: "", key: api-key} # Several keys are separated by commas.
  namedApiKeys: {name: "", key: named-api-keys} # NAME=KEY,NAME=KEY
  # This key lets Prometheus see keys' names and upstreams' addresses. With monitoring.podMonitor and
  # no name here, the chart makes one.
  metricsKey: {name: "", key: metrics-key}
  hubToken: {name: "", key: token}
  redisUrl: {name: "", key: url} # This replaces the bundled Redis.

# The pods that hold the model. In ray mode, these are the defaults of each worker group.
pod:
  resources:
    requests: {cpu: "4", memory: 24Gi}
    limits: {memory: 32Gi}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  annotations: {}
  runtimeClassName: ""
  sharedMemory: 2Gi

# Models and compiled kernels. Without a claim, each pod downloads its own.
modelCache:
  existingClaim: ""
  create: false
  size: 100Gi
  storageClass: ""
  accessMode: ReadWriteMany

ray:
  version: 2.61.0
  # NewCluster starts a second cluster and switches over, so it needs twice the GPUs for a while.
  # None needs no more, but a change to the pods then waits for you: see docs/deploy.md.
  upgradeStrategy: NewCluster
  # With only one gateway, its loss fails requests until Serve has replaced it.
  gateways: 2
  # Each gateway has a pod of its own, with the model cache and no GPU.
  gatewayPod:
    resources:
      requests: {cpu: "1", memory: 2Gi}
      limits: {memory: 6Gi}
    nodeSelector: {}
    tolerations: []
    affinity: {}
    annotations: {}
  # Serve scales the workers between these, and Ray adds pods to the groups to hold them.
  minWorkers: 1
  maxWorkers: 4
  head:
    resources:
      requests: {cpu: "2", memory: 6Gi}
      limits: {memory: 8Gi}
    nodeSelector: {}
    tolerations: []
    annotations: {}
  # With the HOST:PORT of a Redis that saves its data and evicts nothing, the cluster outlives its head.
  faultTolerance:
    redisAddress: ""
    redisPassword: {name: "", key: password}
  # A pod holds one worker. A group may also have any of the keys under `pod`.
  workerGroups:
    - {name: default, minReplicas: 1, maxReplicas: 4}

# For the server and sidecar modes.
replicas: 1

vllm:
  image: vllm/vllm-openai:v0.32.0
  args: []
  env: []
  gpus: 1
  # vLLM's own image runs as root. A restricted namespace needs another, and a context here.
  securityContext: {}
  sidecarResources:
    requests: {cpu: "1", memory: 512Mi}
    limits: {memory: 2Gi}

redis:
  bundled: true
  # The URL of an external Redis with no password. For one with a password, use secrets.redisUrl.
  url: ""
  image: redis:7.4-alpine
  # By default, the memory follows settings.redis_max_bytes and settings.stored_response_bytes.
  resources:
    requests: {cpu: 50m}
  # With settings.store_responses, Redis saves to a claim. With no size, that too follows the budgets.
  storage:
    existingClaim: ""
    storageClass: ""
    size: ""

networkPolicy:
  enabled: true
  # The peers that may reach the API. An empty list allows any peer.
  clients: []
  # The KubeRay operator, which deploys through Ray's dashboard, as Helm and as kustomize label it.
  operator:
    - namespaceSelector: {}
      podSelector:
        matchLabels: {app.kubernetes.io/name: kuberay-operator}
    - namespaceSelector: {}
      podSelector:
        matchLabels: {app.kubernetes.io/name: kuberay, app.kubernetes.io/component: kuberay-operator}

ingress:
  enabled: false
  className: nginx
  host: ""
  tlsSecret: ""
  annotations: {}

monitoring:
  podMonitor: false
  alerts: false
  dashboards: false
  # These labels go on the PodMonitor and the PrometheusRule, for a Prometheus that selects by label.
  labels: {}
