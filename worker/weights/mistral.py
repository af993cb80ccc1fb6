"""The tensors of Mistral's consolidated files, as transformers names and orders them."""

import re
from collections import UserDict
from typing import Any

import torch

from endstop.contract.errors import Unservable
from endstop.worker.weights.files import Tensors
from endstop.worker.weights.formats import StoredFormat
from endstop.worker.weights.layouts import MISTRAL

# `plain_name` has already renamed w1, w2 and w3.
_RENAMES = {
    r"^tok_embeddings\.": "embed_tokens.",
    r"^output\.": "lm_head.",
    r"\.attention_norm\.": ".input_layernorm.",
    r"\.ffn_norm\.": ".post_attention_layernorm.",
    r"\.attention\.w([qkvo])\.": r".self_attn.\1_proj.",
    r"\.feed_forward\.": ".mlp.",
}
_ROTATED = (".q_proj.weight", ".k_proj.weight")


class MistralTensors(UserDict[str, Any]):
    def __init__(self, stored: Tensors, head_size: int, stored_format: StoredFormat | None) -> None:
        if stored_format:
            raise Unservable(
                f"the worker can't read {stored_format.name} weights from {MISTRAL.single_file}"
            )
        self._stored = stored
        self._head_size = head_size
        self.data = {_renamed(name): name for name in stored}

    def __getitem__(self, name: str) -> torch.Tensor:
        tensor = self._stored[self.data[name]]
        return rope_in_halves(tensor, self._head_size) if name.endswith(_ROTATED) else tensor


def rope_in_halves(tensor: torch.Tensor, head_size: int) -> torch.Tensor:
    """Move each head's rows 2i and 2i + 1 to i and i + size / 2, which transformers' RoPE pairs."""
    if len(tensor) % head_size:  # The reader reports a shape that doesn't fit the config.
        return tensor
    return tensor.reshape(-1, head_size // 2, 2, *tensor.shape[1:]).transpose(1, 2).flatten(0, 2)


def _renamed(name: str) -> str:
    for pattern, replacement in _RENAMES.items():
        name = re.sub(pattern, replacement, name)
    return name
