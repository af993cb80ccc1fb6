"""A GGUF file's metadata as a config of transformers, for each architecture that the worker runs.

Where a file may leave a key out, its default is llama.cpp's.
"""

from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from gguf import LlamaFileType

from endstop.contract.errors import StartupError, Unservable
from endstop.worker.weights.blocks import BLOCK_TYPES
from endstop.worker.weights.gguf.header import GgufHeader

Fields = dict[str, Any]

FLOAT_TYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_FILE_TYPES = {kind.value: kind.name.removeprefix("MOSTLY_") for kind in LlamaFileType}
_YARN_KEYS = {
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_attn_factor": "attention_factor",
    "yarn_truncate": "truncate",
    "yarn_log_multiplier": "mscale_all_dim",
}
_REQUIRED: Any = object()


class _Keys:
    """The metadata under the architecture's name. A key leaves `unread` when it is asked for."""

    def __init__(self, header: GgufHeader, architecture: str) -> None:
        self.header, self._prefix = header, f"{architecture}."
        own = (key for key in header.metadata if key.startswith(self._prefix))
        self.unread = {key.removeprefix(self._prefix) for key in own}

    def __call__(self, key: str, default: Any = _REQUIRED) -> Any:
        """Return a number or a string. A converter may have repeated it for each layer."""
        value = self.by_layer(key, default)
        if isinstance(value, list):
            if len(set(value)) != 1:
                raise self.refuse(key, "that differs by layer")
            return value[0]
        return value

    def by_layer(self, key: str, default: Any) -> Any:
        self.unread.discard(key)
        if (value := self.header.metadata.get(self._prefix + key, default)) is _REQUIRED:
            raise StartupError(f"{self.header.name} lacks the key {self._prefix}{key}.")
        return value.tolist() if isinstance(value, np.ndarray) else value

    def expect(self, key: str, value: Any) -> None:
        if (found := self(key, value)) != value:
            raise self.refuse(key, f"of {found}")

    def refuse(self, key: str, detail: str) -> Unservable:
        name = self.header.name
        return Unservable(f"{name} has a {self._prefix}{key} {detail}, which the worker can't run")

    @property
    def head_size(self) -> int:
        shared = self("embedding_length") // self("attention.head_count")
        return int(self("attention.key_length", shared))


def _rope(keys: _Keys) -> Fields:
    rope = {"rope_type": "default", "rope_theta": keys("rope.freq_base", 10_000.0)}
    kind = keys("rope.scaling.type", "linear")
    factor = keys("rope.scaling.factor", keys("rope.scale_linear", 0)) or 1.0
    original = keys("rope.scaling.original_context_length", keys("context_length"))
    if kind == "yarn":
        for key, name in _YARN_KEYS.items():
            if (value := keys(f"rope.scaling.{key}", None)) is not None:
                rope[name] = value
        keys.expect("rope.scaling.yarn_ext_factor", 1)
        rope |= {"rope_type": kind, "factor": factor, "original_max_position_embeddings": original}
        return rope | ({"mscale": 1.0} if rope.get("mscale_all_dim") else {})
    if kind not in ("linear", "none"):
        raise keys.refuse("rope.scaling.type", f"of {kind}")
    return rope | ({"rope_type": kind, "factor": factor} if kind != "none" and factor != 1 else {})


def _windows(keys: _Keys, window: int, period: int) -> Fields:
    """Unless the file lists the layers that slide, the last of each period is the full one."""
    slides = keys.by_layer("attention.sliding_window_pattern", period)
    if isinstance(slides, int):
        slides = [not slides or (layer + 1) % slides for layer in range(keys("block_count"))]
    kinds = ["sliding_attention" if window and each else "full_attention" for each in slides]
    return {"sliding_window": window or keys("context_length"), "layer_types": kinds}


def _rope_by_layer_type(keys: _Keys, local_base: float) -> Fields:
    local = {"rope_type": "default", "rope_theta": keys("rope.freq_base_swa", local_base)}
    return {"rope_parameters": {"full_attention": _rope(keys), "sliding_attention": local}}


def _biases(keys: _Keys) -> Fields:
    tensors = keys.header.tensors
    return {
        "attention_bias": "blk.0.attn_q.bias" in tensors,
        "mlp_bias": "blk.0.ffn_up.bias" in tensors,
    }


def _llama(keys: _Keys) -> Fields:
    if not (experts := keys("expert_count", 0)):
        return {"model_type": "llama", **_biases(keys)}
    chosen = keys("expert_used_count")
    return {"model_type": "mixtral", "num_local_experts": experts, "num_experts_per_tok": chosen}


def _mistral3(keys: _Keys) -> Fields:
    if not (beta := keys("attention.temperature_scale", 0)):
        return _llama(keys)
    rope = _rope(keys) | {"llama_4_scaling_beta": beta}
    return {"model_type": "ministral3", "rope_parameters": rope, "sliding_window": None}


def _granite(keys: _Keys) -> Fields:
    keys.expect("rope.scaling.finetuned", True)  # For Granite, False means that it has no RoPE.
    return _biases(keys) | {
        "model_type": "granite",
        "attention_multiplier": keys("attention.scale", 0) or keys.head_size**-0.5,
        "embedding_multiplier": keys("embedding_scale", 0) or 1.0,
        "residual_multiplier": keys("residual_scale", 0) or 1.0,
        "logits_scaling": keys("logit_scale"),
    }


def _smollm3(keys: _Keys) -> Fields:
    rotates = keys.by_layer("attention.rope_pattern", None)
    return {"model_type": "smollm3", "no_rope_layers": rotates and list(map(int, rotates))}


def _qwen3_moe(keys: _Keys) -> Fields:
    return {
        "model_type": "qwen3_moe",
        "num_experts": keys("expert_count"),
        "num_experts_per_tok": keys("expert_used_count"),
        "moe_intermediate_size": keys("expert_feed_forward_length"),
        "norm_topk_prob": True,
    }


def _gemma_scales(keys: _Keys, layers_of_27b: int) -> Fields:
    """No key holds the queries' scale, and only the 27B model's isn't from the head size."""
    shared = keys("embedding_length") // keys("attention.head_count")
    return {
        "query_pre_attn_scalar": shared if keys("block_count") == layers_of_27b else keys.head_size,
        "final_logit_softcapping": keys("final_logit_softcapping", 0) or None,
    }


def _gemma2(keys: _Keys) -> Fields:
    fields = {"model_type": "gemma2", "attn_logit_softcapping": keys("attn_logit_softcapping")}
    windows = _windows(keys, keys("attention.sliding_window", 4096), 2)
    return fields | windows | _gemma_scales(keys, 46)


def _gemma3(keys: _Keys) -> Fields:
    fields = {"model_type": "gemma3_text"} | _rope_by_layer_type(keys, 10_000.0)
    return fields | _windows(keys, keys("attention.sliding_window", 0), 6) | _gemma_scales(keys, 62)


def _olmo(keys: _Keys) -> Fields:
    if not (window := keys("attention.sliding_window", 0)):
        return {"model_type": "olmo2"}
    ropes = _rope_by_layer_type(keys, keys("rope.freq_base", 10_000.0))
    return {"model_type": "olmo3"} | ropes | _windows(keys, window, 4)


def _phi3(keys: _Keys) -> Fields:
    rotated, context = keys("rope.dimension_count"), keys("context_length")
    original = keys("rope.scaling.original_context_length", context)
    rope = _rope(keys) | {"partial_rotary_factor": rotated / keys.head_size}
    if "rope_factors_short.weight" in keys.header.tensors:
        # The real factors are tensors, and `GgufTensors` gives them to the reader.
        rope |= {name: [1.0] * (rotated // 2) for name in ("short_factor", "long_factor")}
        rope |= {"rope_type": "longrope", "original_max_position_embeddings": original}
        rope |= {"factor": context / original, "attention_factor": keys("rope.scaling.attn_factor")}
    return {
        "model_type": "phi3",
        "rope_parameters": rope,
        "original_max_position_embeddings": original,
        "sliding_window": keys("attention.sliding_window", 0) or None,
    }


class Architecture(NamedTuple):
    fields: Callable[[_Keys], Fields]
    """Gives the config's fields beyond those that every architecture has."""
    interleaved_rope: bool = False
    """The converter reordered the rows of Q and K, so that RoPE pairs neighbours."""
    gain_offset: float = 0.0
    """The converter added this to the weights of each norm."""


ARCHITECTURES = {
    "gemma": Architecture(lambda _: {"model_type": "gemma"}, gain_offset=1),
    "gemma2": Architecture(_gemma2, gain_offset=1),
    "gemma3": Architecture(_gemma3, gain_offset=1),
    "granite": Architecture(_granite, interleaved_rope=True),
    "llama": Architecture(_llama, interleaved_rope=True),
    "mistral3": Architecture(_mistral3, interleaved_rope=True),
    "olmo2": Architecture(_olmo),
    "phi3": Architecture(_phi3),
    "qwen2": Architecture(lambda _: {"model_type": "qwen2"}),
    "qwen3": Architecture(lambda _: {"model_type": "qwen3"}),
    "qwen3moe": Architecture(_qwen3_moe),
    "smollm3": Architecture(_smollm3, interleaved_rope=True),
}
"""The keys are values of `general.architecture`."""


def gguf_config_fields(header: GgufHeader) -> Fields:
    """Return the arguments of `AutoConfig.for_model`, or refuse a file that can't be run."""
    architecture = _checked_architecture(header)
    types = _type_fields(header)
    keys = _Keys(header, architecture)
    if keys("pooling_type", 0) or not keys("attention.causal", True):
        raise Unservable(f"{header.name} is an embedding model, so it can't generate text")
    if not (embedding := header.tensors.get("token_embd.weight")):
        raise StartupError(f"{header.name} lacks token_embd.weight.")
    heads, size = keys("attention.head_count"), keys.head_size
    fields = {
        "vocab_size": embedding.shape[0],
        "tie_word_embeddings": "output.weight" not in header.tensors,
        "hidden_size": keys("embedding_length"),
        "intermediate_size": keys("feed_forward_length"),
        "num_hidden_layers": keys("block_count"),
        "num_attention_heads": heads,
        "num_key_value_heads": keys("attention.head_count_kv", heads),
        "head_dim": size,
        "max_position_embeddings": keys("context_length"),
        "rms_norm_eps": keys("attention.layer_norm_rms_epsilon"),
        "rope_parameters": _rope(keys),
        "bos_token_id": None,
        "eos_token_id": header.metadata.get("tokenizer.ggml.eos_token_id"),
        "pad_token_id": None,
    } | ARCHITECTURES[architecture].fields(keys)

    keys.expect("attention.value_length", size)
    if "partial_rotary_factor" not in fields["rope_parameters"]:
        keys.expect("rope.dimension_count", size)
    # The tensors' names and shapes show any other difference, but not one in attention or RoPE.
    for key in sorted(keys.unread - {"rope.scaling.finetuned", "attention.layer_norm_epsilon"}):
        if key.startswith(("attention.", "rope.")):
            keys.expect(key, 0)
    return fields | types


def _checked_architecture(header: GgufHeader) -> str:
    name, architecture = header.name, str(header.metadata.get("general.architecture"))
    if architecture == "clip":
        raise Unservable(f"{name} is a vision projector. Serve the language model's own GGUF file")
    if (kind := header.metadata.get("general.type", "model")) != "model":
        raise Unservable(f"{name} is a GGUF {kind}, and not a model")
    if architecture not in ARCHITECTURES:
        raise Unservable(
            f"the worker can't run the {architecture} architecture from a GGUF file "
            f"(it runs {', '.join(ARCHITECTURES)})"
        )
    return architecture


def _type_fields(header: GgufHeader) -> Fields:
    kinds = Counter(tensor.kind for tensor in header.tensors.values())
    if unknown := sorted(kinds.keys() - FLOAT_TYPES.keys() - BLOCK_TYPES.keys()):
        raise Unservable(
            f"{header.name} has tensors in {', '.join(unknown)}, and the worker reads only "
            f"{', '.join([*FLOAT_TYPES, *BLOCK_TYPES])}"
        )
    narrow = kinds.keys() & {"F16", "BF16"}
    file_type = None
    if packed := [kind for kind, _ in kinds.most_common() if kind in BLOCK_TYPES]:
        file_type = _FILE_TYPES.get(header.metadata.get("general.file_type", -1), packed[0])
        narrow = narrow or {"BF16"}  # A quantised model gains nothing from a KV cache in float32.
    return {
        "dtype": FLOAT_TYPES[narrow.pop() if len(narrow) == 1 else "F32"],
        "quantization_config": {"quant_method": "gguf", "file_type": file_type},
    }
