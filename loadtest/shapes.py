"""Published models' shapes with random weights, for measuring speed with no download."""

import json
import string
from collections.abc import Iterator
from pathlib import Path
from random import Random
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

from endstop.contract.vocabulary import Vocabulary

# fmt: off
SHAPES: dict[str, dict[str, Any]] = {
    "llama-8b": {
        "model_type": "llama", "vocab_size": 128_256, "hidden_size": 4096,
        "intermediate_size": 14_336, "num_hidden_layers": 32, "num_attention_heads": 32,
        "num_key_value_heads": 8, "tie_word_embeddings": False,
    },
    "qwen3-8b": {
        "model_type": "qwen3", "vocab_size": 151_936, "hidden_size": 4096,
        "intermediate_size": 12_288, "num_hidden_layers": 36, "num_attention_heads": 32,
        "num_key_value_heads": 8, "head_dim": 128, "tie_word_embeddings": False,
    },
    "qwen3-0.6b": {
        "model_type": "qwen3", "vocab_size": 151_936, "hidden_size": 1024,
        "intermediate_size": 3072, "num_hidden_layers": 28, "num_attention_heads": 16,
        "num_key_value_heads": 8, "head_dim": 128,
    },
    "gemma-3-1b": {
        "model_type": "gemma3_text", "vocab_size": 262_144, "hidden_size": 1152,
        "intermediate_size": 6912, "num_hidden_layers": 26, "num_attention_heads": 4,
        "num_key_value_heads": 1, "head_dim": 256, "sliding_window": 512,
    },
    "gemma-3-27b": {
        "model_type": "gemma3_text", "vocab_size": 262_208, "hidden_size": 5376,
        "intermediate_size": 21_504, "num_hidden_layers": 62, "num_attention_heads": 32,
        "num_key_value_heads": 16, "head_dim": 128, "sliding_window": 1024,
    },
    "mixture-1b-a400m": {  # Granite 3.1's sizes, in Qwen3's layers
        "model_type": "qwen3_moe", "vocab_size": 49_155, "hidden_size": 1024,
        "moe_intermediate_size": 512, "num_experts": 32, "num_experts_per_tok": 8,
        "num_hidden_layers": 24, "num_attention_heads": 16, "num_key_value_heads": 8,
    },
    "qwen3-30b-a3b": {
        "model_type": "qwen3_moe", "vocab_size": 151_936, "hidden_size": 2048,
        "moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8,
        "num_hidden_layers": 48, "num_attention_heads": 32, "num_key_value_heads": 4,
        "head_dim": 128, "tie_word_embeddings": False,
    },
    "qwen3.5-0.8b": {
        "model_type": "qwen3_5_text", "vocab_size": 248_320, "hidden_size": 1024,
        "intermediate_size": 3584, "num_hidden_layers": 24, "num_attention_heads": 8,
        "num_key_value_heads": 2, "head_dim": 256, "linear_num_value_heads": 16,
    },
    "qwen3.6-27b": {
        "model_type": "qwen3_5_text", "vocab_size": 248_320, "hidden_size": 5120,
        "intermediate_size": 17_408, "num_hidden_layers": 64, "num_attention_heads": 24,
        "num_key_value_heads": 4, "head_dim": 256, "linear_num_value_heads": 48,
        "tie_word_embeddings": False,
    },
}
# fmt: on
QWEN_SAMPLING: dict[str, Any] = {"temperature": 0.6, "top_p": 0.95, "top_k": 20}
"""From Qwen3's generation_config.json."""

_GROUP = 128
_DECLARED = {
    "awq": {"quant_method": "awq", "bits": 4, "group_size": _GROUP, "version": "gemm"},
    "fp8": {"quant_method": "fp8", "weight_block_size": [_GROUP, _GROUP]},
}
STORED = tuple(_DECLARED)
# The bits of one weight in a layer and in the head, each with its share of the scales.
_BITS = {"bfloat16": (16, 16), "awq": (4.25, 16), "fp8": (8, 16), "int4": (5, 8), "int8": (8, 8)}


def config_of(model_type: str, **fields: Any) -> Any:
    usual = {"dtype": "bfloat16", "tie_word_embeddings": True, "max_position_embeddings": 8192}
    return AutoConfig.for_model(model_type, **usual | fields)


def made_up_vocabulary(size: int) -> Vocabulary:
    random, letters = Random(0), string.ascii_lowercase * 3 + string.digits + ' ",:{}[]'
    pieces = dict.fromkeys(bytes([byte]) for byte in range(256))
    while len(pieces) < size - 1:
        pieces["".join(random.choices(letters, k=random.randint(2, 7))).encode()] = None
    return Vocabulary((*pieces, b"</s>"), frozenset({size - 1}), frozenset({size - 1}))


def random_module(config: Any, dtype: torch.dtype, device: str) -> Any:
    with torch.device(device):
        module = AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation="sdpa")
    return module.eval().requires_grad_(False)


def active_bytes(config: Any, weights: str = "bfloat16", sequences: int = 1) -> int:
    """How much of the weights one step reads, if every expert is as likely as the next."""
    chosen = getattr(config, "num_experts_per_tok", 1) / getattr(config, "num_experts", 1)
    share, (bits, head_bits) = 1 - (1 - chosen) ** sequences, _BITS[weights]
    outline = random_module(config, torch.bfloat16, "meta")
    layers = outline.model.layers.named_parameters()
    count = sum(w.numel() * (share if ".experts." in name else 1) for name, w in layers)
    return int(count * bits + outline.lm_head.weight.numel() * head_bits) // 8


def weight_bytes(config: Any, weights: str) -> int:
    """The size of all the weights, including every expert and the embedding."""
    embedding: int = 2 * config.vocab_size * config.hidden_size
    return active_bytes(config, weights, sequences=10**6) + embedding


def save_random_checkpoint(config: Any, folder: Path, method: str) -> None:
    """A dense model in one of `STORED`, with a shard for each tensor so that none is kept."""
    shards: dict[str, str] = {}
    for name, blank in random_module(config, torch.bfloat16, "meta").named_parameters():
        tensors, shard = dict(_stored(name, blank.shape, method)), f"{name}.safetensors"
        save_file(tensors, folder / shard)
        shards |= dict.fromkeys(tensors, shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    fields = config.to_dict() | {"quantization_config": _DECLARED[method]}
    (folder / "config.json").write_text(json.dumps(fields))


def _stored(name: str, shape: torch.Size, method: str) -> Iterator[tuple[str, torch.Tensor]]:
    layer = name.removesuffix(".weight")
    if not layer.endswith("_proj"):
        tensor = torch.ones(shape, dtype=torch.bfloat16)
        yield name, tensor.uniform_(-0.03, 0.03) if len(shape) > 1 else tensor
    elif method == "fp8":
        yield name, torch.empty(shape).uniform_(-1, 1).to(torch.float8_e4m3fn)
        yield f"{name}_scale_inv", torch.full([-(-side // _GROUP) for side in shape], 0.03)
    else:
        outputs, inputs = shape
        for part, rows in (("qweight", inputs), ("qzeros", inputs // _GROUP)):
            words = torch.randint(-(2**31), 2**31 - 1, (rows, outputs // 8), dtype=torch.int32)
            yield f"{layer}.{part}", words
        yield f"{layer}.scales", torch.full((inputs // _GROUP, outputs), 0.002).half()
