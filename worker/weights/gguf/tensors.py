"""The tensors of a GGUF file, as transformers names and orders them."""

import re
from collections import UserDict
from typing import Any
from weakref import WeakValueDictionary

import torch
from gguf import MODEL_ARCH_NAMES, TensorNameMap

from endstop.contract.errors import StartupError, Unservable
from endstop.worker.weights.files import ROPE_DIVISORS, plain_name
from endstop.worker.weights.gguf.config import ARCHITECTURES, FLOAT_TYPES
from endstop.worker.weights.gguf.header import GgufHeader, StoredTensor
from endstop.worker.weights.mistral import rope_in_halves

_ROTATED = re.compile(r"\.[qk]_proj\.\w+$")
_EXPERTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}


class GgufTensors(UserDict[str, Any]):
    """A matrix in blocks is uint8, and has its type in place of `weight`, as in `lm_head.Q6_K`."""

    def __init__(self, header: GgufHeader, meta_model: Any, device: torch.device) -> None:
        """Only the header is used until a tensor is asked for."""
        architecture, config = header.metadata["general.architecture"], meta_model.config
        self._architecture, self._head_size = ARCHITECTURES[architecture], config.head_dim
        self._device = device
        self._in_use: WeakValueDictionary[StoredTensor, torch.Tensor] = WeakValueDictionary()
        self.data = {}

        code = next(code for code, name in MODEL_ARCH_NAMES.items() if name == architecture)
        names, left = TensorNameMap(code, config.num_hidden_layers), dict(header.tensors)
        for name in meta_model.state_dict():
            layer, _, part = name.rpartition(".")
            if part in _EXPERTS:
                for each in _EXPERTS[part]:
                    if stack := left.pop(f"{names.get_name(f'{layer}.{each}')}.weight", None):
                        self._add_experts(layer, each, stack)
            elif tensor := left.pop(f"{names.get_name(layer)}.{part}", None):
                self._add(layer, part, tensor)
        if config.tie_word_embeddings:
            self._add("lm_head", "weight", header.tensors["token_embd.weight"])
        # The long factors apply only past the original context, which is never served.
        left.pop("rope_factors_long.weight", None)
        for name in left.keys() & {"rope_freqs.weight", "rope_factors_short.weight"}:
            self.data[ROPE_DIVISORS] = left.pop(name)
        if left:
            raise Unservable(
                f"{header.name} holds {min(left)}, which the worker's {architecture} doesn't have"
            )

    def _add(self, layer: str, part: str, tensor: StoredTensor) -> None:
        packed = part == "weight" and tensor.kind not in FLOAT_TYPES
        self.data[plain_name(f"{layer}.{tensor.kind if packed else part}")] = tensor

    def _add_experts(self, layer: str, projection: str, stack: StoredTensor) -> None:
        for index in range(stack.shape[0]):
            size = stack.size // stack.shape[0]
            own = stack._replace(shape=stack.shape[1:], start=stack.start + index * size, size=size)
            self._add(f"{layer}.{index}.{projection}", "weight", own)

    def __getitem__(self, name: str) -> torch.Tensor:
        # While the embedding is in use, a tied LM head gets the same tensor and not a copy.
        if (tensor := self._in_use.get(stored := self.data[name])) is None:
            tensor = self._in_use[stored] = _read(stored).to(self._device)
        if self._architecture.interleaved_rope and _ROTATED.search(name):
            return rope_in_halves(tensor, self._head_size)
        if self._architecture.gain_offset and name.endswith("norm.weight"):
            return tensor.float() - self._architecture.gain_offset
        return tensor


def _read(stored: StoredTensor) -> torch.Tensor:
    """The file isn't mapped, since its pages would stay resident beside the packed weights."""
    data = torch.empty(stored.size, dtype=torch.uint8)
    try:
        with stored.path.open("rb") as file:
            file.seek(stored.start)
            if file.readinto(data.numpy().data) < stored.size:
                raise OSError("the file is cut short")
    except OSError as error:
        raise StartupError(f"can't read the weights in {stored.path.name}: {error}") from None
    dtype = getattr(torch, FLOAT_TYPES.get(stored.kind, "uint8"))
    return data.view(dtype).view(*stored.shape[:-1], -1)
