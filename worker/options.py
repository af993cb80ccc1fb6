"""How a worker is sized and tuned. Each field with a `Section` is also a setting."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from endstop.contract.setting_types import (
    Count,
    InRange,
    LimitedTo,
    ParsedBy,
    Seconds,
    Section,
    synonyms,
)

ConfigFormat = Literal["auto", "hf", "mistral"]
LoadFormat = Literal["auto", "hf", "safetensors", "mistral", "gguf", "dummy"]

DEFAULT_MAX_NUM_SEQS = {"cpu": 64, "cuda": 256}
# A CPU is compute-bound from 32 tokens on, so a larger batch gains nothing and only stalls streams.
# A GPU's is the size of the largest CUDA graph, so that every pass is one replay.
DEFAULT_MAX_NUM_BATCHED_TOKENS = {"cpu": 256, "cuda": 2048}
DEFAULT_IMAGE_CACHE_BYTES = {"cpu": 2**29, "cuda": 2**32}

_QUANTIZATIONS = LimitedTo(
    "int4", "int8", "awq", "awq_marlin", "auto_awq", "gptq", "gptq_marlin", "auto_gptq",
    "moe_wna16", "compressed-tensors", "fp8", "mxfp4", "gpt_oss_mxfp4", "gguf",
)  # fmt: skip
_DTYPE_SYNONYMS = synonyms({"half": "float16", "float": "float32"})


def _from_json(value: Any) -> Any:
    return json.loads(value) if isinstance(value, str) else value


def _method_name(value: Any) -> Any:
    """As in vLLM, the name of a quantisation method may be in capitals."""
    name = str(value).lower()
    return {"none": None, "compressed_tensors": "compressed-tensors"}.get(name, name)


@dataclass(frozen=True)
class WorkerOptions:
    """None leaves a value to the worker, which chooses it for the model and the device."""

    device: Annotated[Literal["auto", "cpu", "cuda"], Section.ENGINE] = "auto"
    """The device to run on. `auto` is CUDA if there is a GPU."""
    dtype: Annotated[
        Literal["auto", "float32", "bfloat16", "float16"], _DTYPE_SYNONYMS, Section.ENGINE
    ] = "auto"
    """The type of weights and activations. On the CPU kernels, `float32` turns rounding off."""
    max_model_len: Annotated[Count | None, synonyms({"auto": None, "-1": None}), Section.ENGINE] = (
        None
    )
    """The context length, in tokens. By default it is the model's, or what fits in memory."""
    max_num_seqs: Annotated[Count | None, Section.ENGINE] = None
    """The most sequences in one step."""
    max_num_batched_tokens: Annotated[Count | None, Section.ENGINE] = None
    """The most tokens in one step. A longer prompt is prefilled in chunks."""
    max_queue: Annotated[Count, Section.ENGINE] = 1024
    """The most requests that may wait. Any more get a 429."""
    gpu_memory_utilization: Annotated[float, InRange(gt=0, le=1), Section.ENGINE] = 0.9
    """The share of a GPU's memory to use."""
    kv_cache_memory_bytes: Annotated[Count | None, Section.ENGINE] = None
    """The size of the KV cache. By default it depends on how much memory is free."""
    kv_cache_dtype: Annotated[
        Literal["auto", "fp8"], synonyms({"fp8_e4m3": "fp8"}), Section.ENGINE
    ] = "auto"
    """`fp8` keeps each number of the KV cache in one byte, which changes replies."""
    enable_prefix_caching: Annotated[bool, Section.ENGINE] = True
    """Reuse the KV cache of prompts that share a prefix."""
    drafts: Annotated[bool, Section.ENGINE] = True
    """Use speculative decoding, which needs no draft model. Replies are the same without it."""
    enforce_eager: Annotated[bool, Section.ENGINE] = False
    """Run without CUDA graphs."""
    quantization: Annotated[str | None, _QUANTIZATIONS, ParsedBy(_method_name), Section.ENGINE] = (
        None
    )
    """`int4` or `int8` quantises a 16-bit checkpoint. Any other must be the checkpoint's own."""
    language_model_only: Annotated[bool, Section.ENGINE] = False
    """Leave out the vision tower, which saves its memory. A request with an image gets a 400."""
    mm_processor_kwargs: Annotated[dict[str, Any] | None, ParsedBy(_from_json), Section.ENGINE] = (
        None
    )
    """JSON with settings for the model's image processor, such as Qwen's `max_pixels`."""
    image_cache_bytes: Annotated[Count | None, Section.ENGINE] = None
    """The host's memory for encoded images. The default is 512 MiB on a CPU, and 4 GiB on a GPU."""
    config_format: Annotated[ConfigFormat, Section.MODEL] = "auto"
    """`hf` reads config.json, and `mistral` reads params.json. `auto` tries them in that order."""
    load_format: Annotated[LoadFormat, Section.ENGINE] = "auto"
    """`mistral` reads consolidated.safetensors. `dummy` makes random weights from the config."""
    adapters: tuple[tuple[str, Path], ...] = ()
    """Each LoRA adapter's name and folder."""
    cpu_kernels: Annotated[Literal["auto", "on", "off"], Section.ENGINE] = "auto"
    """Whether to use the tuned CPU kernels in place of torch. `auto` does on x86 with AVX2."""
    cpu_bfloat16_dot: Annotated[bool, Section.ENGINE] = False
    """Multiply in bfloat16 on a CPU with AVX-512 BF16. The default integers are more precise."""
    cpu_threads: Annotated[Count | None, Section.ENGINE] = None
    """The number of threads that run the model on a CPU."""
    step_timeout: Annotated[Seconds, Section.ENGINE] = 120.0
    """Seconds after which a step counts as stuck, and /health fails."""
