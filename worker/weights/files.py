"""A checkpoint's safetensors files, as one mapping that reads a tensor when it is asked for."""

import re
from collections import UserDict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from endstop.contract.errors import StartupError

Tensors = Mapping[str, torch.Tensor]
"""The keys are `plain_name`s."""

ROPE_DIVISORS = "rotary_emb.divisors"
"""The name of a tensor that divides RoPE's frequencies, where no config gives their scaling."""

_16_BIT_DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16}
_WRAPPERS = re.compile(
    r"^(?:(?:base_model|model|language_model|text_model|transformer|gpt_neox)\.)+"
)
# Published checkpoints use these names where transformers' modules use others.
_RENAMES = {
    "embed_out.": "lm_head.",
    ".block_sparse_moe.": ".mlp.",
    ".w1.": ".gate_proj.",
    ".w2.": ".down_proj.",
    ".w3.": ".up_proj.",
    "vision_tower.vision_model.": "vision_tower.",
    "vision_embedder.": "embed_vision.",
    ".multimodal_embedder.": ".",
}


def plain_name(name: str) -> str:
    """Normalise a tensor's name, so that checkpoints, adapters and modules all agree on it."""
    name = _WRAPPERS.sub("", name)
    for published, ours in _RENAMES.items():
        name = name.replace(published, ours)
    return name


class TensorFiles(UserDict[str, Any]):
    def __init__(self, paths: Iterable[Path], device: torch.device) -> None:
        self._device = device
        self.data = {}  # Each entry is an open file, and the tensor's name in it.
        for path in paths:
            try:
                # Pages of a mapped file would stay resident beside the packed weights.
                file: Any = safe_open(path, "pt", backend="pread")
            except (OSError, SafetensorError) as error:
                raise StartupError(f"can't read the weights in {path.name}: {error}") from None
            self.data |= {plain_name(name): (file, name) for name in file.keys()}  # noqa: SIM118

    def dtype(self) -> torch.dtype:
        """Return the 16-bit dtype that all the tensors share, or else float32, from the headers."""
        kinds = {file.get_slice(name).get_dtype() for file, name in self.data.values()}
        kinds.discard("U8")  # packed weights
        return _16_BIT_DTYPES.get(kinds.pop(), torch.float32) if len(kinds) == 1 else torch.float32

    def __getitem__(self, name: str) -> torch.Tensor:
        file, stored_name = self.data[name]
        tensor: torch.Tensor = file.get_tensor(stored_name)
        return tensor.to(self._device)
