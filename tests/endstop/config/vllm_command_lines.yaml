# `vllm serve` command lines for one device, from public recipes and model cards.
# A source is a URL, or a repository with a path and a commit. Lines that were continued are joined.
# `refused` is model-labelled: the flags that ask for something that Endstop lacks.
- source: vllm-project/recipes OpenAI/GPT-OSS.md 017cd78
  line: vllm serve openai/gpt-oss-20b --async-scheduling
- source: vllm-project/recipes OpenAI/GPT-OSS.md 017cd78
  line: >-
    vllm serve openai/gpt-oss-120b --compilation-config '{"compile_sizes": [1, 2, 4, 8, 16, 24, 32,
    64, 128, 256, 4096, 8192], "full_cuda_graph": true}' --block-size 64
- source: vllm-project/recipes OpenAI/GPT-OSS.md 017cd78
  line: vllm serve openai/gpt-oss-120b --gpu-memory-utilization 0.95 --max-num-batched-tokens 1024
- source: vllm-project/recipes Google/Gemma4.md 0190d50
  line: vllm serve google/gemma-4-26B-A4B-it --max-model-len 32768 --gpu-memory-utilization 0.90
- source: vllm-project/recipes Google/Gemma4.md 0190d50
  line: >-
    vllm serve google/gemma-4-31B-it --max-model-len 16384 --enable-auto-tool-choice
    --reasoning-parser gemma4 --tool-call-parser gemma4
- source: vllm-project/recipes Google/Gemma4.md 0190d50
  line: vllm serve google/gemma-4-31B-it --max-model-len 8192 --limit-mm-per-prompt image=4,audio=1
  refused: [--limit-mm-per-prompt]
- source: vllm-project/recipes Google/TranslateGemma.md 289b28b
  note: The arguments of the image vllm/vllm-openai.
  line: >-
    vllm serve Infomaniak-AI/vllm-translategemma-27b-it --served-model-name translategemma-27b-it
    --gpu-memory-utilization 0.8 --host 0.0.0.0 --port 8000
- source: vllm-project/recipes Mistral/Ministral-3-Instruct.md 12e5b64
  line: >-
    vllm serve mistralai/Ministral-3-14B-Instruct-2512 --tokenizer_mode mistral
    --config_format mistral --load_format mistral --enable-auto-tool-choice
    --tool-call-parser mistral
- source: vllm-project/recipes Mistral/Ministral-3-Reasoning.md 12e5b64
  line: >-
    vllm serve mistralai/Ministral-3-8B-Reasoning-2512 --tokenizer_mode mistral
    --config_format mistral --load_format mistral --enable-auto-tool-choice
    --tool-call-parser mistral --reasoning-parser mistral
- source: vllm-project/recipes Microsoft/Phi-4.md 2f784e2
  line: vllm serve microsoft/Phi-4-mini-instruct --host 0.0.0.0 --max-model-len 4000
- source: vllm-project/recipes GLM/Glyph.md 04011d4
  line: >-
    vllm serve zai-org/Glyph --no-enable-prefix-caching --mm-processor-cache-gb 0
    --reasoning-parser glm45
- source: vllm-project/recipes GLM/GLM-OCR.md 35ab1d1
  line: >-
    vllm serve zai-org/GLM-OCR --speculative-config.method mtp
    --speculative-config.num_speculative_tokens 1
- source: vllm-project/recipes Qwen/Qwen3Guard-Gen.md 0775b08
  line: >-
    vllm serve Qwen/Qwen3Guard-Gen-0.6B --max-model-len 32768 --no-enable-prefix-caching
    --trust-remote-code
- source: vllm-project/recipes NVIDIA/Nemotron-3-Nano-30B-A3B.md 0edd3ec
  note: With the script's variables as it sets them for BF16.
  line: >-
    vllm serve nvidia/NVIDIA-Nemotron-3-Nano-30B-A3B-BF16 --trust-remote-code --async-scheduling
    --kv-cache-dtype auto --tensor-parallel-size 1
- source: vllm-project/recipes Llama/Llama3.3-70B.md 07a4163
  note: With the script's variables as it sets them for Hopper.
  line: >-
    vllm serve nvidia/Llama-3.3-70B-Instruct-FP8 --config Llama3.3_Hopper.yaml
    --tensor-parallel-size 1 --max-num-seqs 512 --max-model-len 10240
  files:
    Llama3.3_Hopper.yaml: |
      kv-cache-dtype: fp8
      async-scheduling: true
      no-enable-prefix-caching: true
      max-num-batched-tokens: 8192
- source: vllm-project/vllm docs/features/lora.md 029329a
  line: >-
    vllm serve meta-llama/Llama-3.2-3B-Instruct --enable-lora
    --lora-modules sql-lora=jeeejeee/llama32-3b-text2sql-spider
- source: https://qwen.readthedocs.io/en/latest/deployment/vllm.html
  line: >-
    vllm serve Qwen/Qwen3-8B
    --rope-scaling '{"rope_type":"yarn","factor":4.0,"original_max_position_embeddings":32768}'
    --max-model-len 131072
  refused: [--rope-scaling]
- source: https://huggingface.co/RedHatAI/Mistral-Small-24B-Instruct-2501-quantized.w4a16
  line: >-
    vllm serve RedHatAI/Mistral-Small-24B-Instruct-2501-quantized.w4a16 --tensor_parallel_size 1
    --tokenizer_mode mistral
- source: https://huggingface.co/RedHatAI/NVIDIA-Nemotron-Nano-9B-v2-quantized.w4a16
  note: From a copy of the card.
  line: >-
    vllm serve RedHatAI/NVIDIA-Nemotron-Nano-9B-v2-quantized.w4a16 --trust-remote-code
    --mamba_ssm_cache_dtype float32 -tp 1 --port 8000 --gpu-memory-utilization 0.9
- source: https://bacnguyenne.id.vn/blog/serving-open-models-with-vllm/
  line: >-
    vllm serve Qwen/Qwen2.5-7B-Instruct --max-model-len 8192 --gpu-memory-utilization 0.90
    --port 8000
- source: https://gigagpu.com/rtx-5060-ti-16gb-awq-quantization-guide/
  note: The arguments of `python -m vllm.entrypoints.openai.api_server`.
  line: >-
    vllm serve --model Qwen/Qwen2.5-14B-Instruct-AWQ --quantization awq --max-model-len 16384
    --gpu-memory-utilization 0.92 --enable-prefix-caching --dtype half
