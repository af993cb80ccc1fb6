"""Random weights for `--load-format dummy`, generated as they are read."""

import zlib
from collections import UserDict
from typing import Any

import torch

from endstop.worker.weights.files import plain_name


class RandomTensors(UserDict[str, Any]):
    def __init__(self, meta_model: Any, dtype: torch.dtype, device: torch.device) -> None:
        self.data = {plain_name(name): w.shape for name, w in meta_model.state_dict().items()}
        if getattr(meta_model.config, "tie_word_embeddings", False):
            self.data.pop("lm_head.weight", None)
        self._dtype = dtype
        self._device = device

    def __getitem__(self, name: str) -> torch.Tensor:
        tensor = torch.empty(self.data[name], dtype=self._dtype, device=self._device)
        if tensor.ndim == 1 and name.endswith((".weight", "scale", "scalar")):  # gains
            return tensor.fill_(1)
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))
        return tensor.uniform_(-0.03, 0.03, generator=generator)
