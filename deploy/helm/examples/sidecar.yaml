# vLLM on two GPUs, with the sidecar as the only way in.
mode: sidecar
image: {tag: cpu}
model: Qwen/Qwen3-32B
vllm:
  gpus: 2
  args: [--tensor-parallel-size=2, --reasoning-parser=qwen3]
pod:
  resources:
    requests: {cpu: "8", memory: 64Gi}
    limits: {memory: 96Gi}
  sharedMemory: 8Gi
