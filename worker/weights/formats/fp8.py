"""The `fp8` method of AutoFP8, DeepSeek and Qwen. Its scales for activations aren't used.

weight                          float8_e4m3fn [outputs, inputs]
weight_scale, weight_scale_inv  float, for the tensor, each output or each block

Weights are multiplied by the scale under either name.
"""

from collections.abc import Container

import torch

from endstop.worker.weights.files import Tensors
from endstop.worker.weights.formats.declared import (
    PER_CHANNEL,
    PER_TENSOR,
    Fields,
    Scheme,
    checked_tile,
    unreadable,
)
from endstop.worker.weights.formats.unpacking import assemble, stored_matrix, stored_scales
from endstop.worker.weights.matrix import Quantised

_E4M3 = ("e4m3", "fp8", "float8_e4m3fn")


class Fp8:
    name = "FP8"

    def __init__(self, fields: Fields) -> None:
        for key in ("fmt", "format", "expert_dtype", "store_dtype"):
            if fields.get(key) not in (None, *_E4M3):
                raise unreadable(f"is FP8 with the {key} {fields[key]}")
        if fields.get("weight_scale_semantics"):  # GPTQModel's FP8 divides by the scale.
            raise unreadable("is FP8 with inverse scales")
        # With no block size, transformers takes 128 by 128 and vLLM takes the whole tensor.
        block = checked_tile("FP8", *fields.get("weight_block_size") or (128, 128))
        self._scheme = Scheme(8, block)

    def bits(self, names: Container[str], layer: str) -> float | None:
        return self._scheme.bits_in_memory if _scale_name(names, layer) in names else None

    def needs(self, names: Container[str], layer: str) -> list[str]:
        return [f"{layer}.weight"]

    def read(self, tensors: Tensors, layer: str) -> Quantised:
        values = stored_matrix(tensors, f"{layer}.weight", torch.float8_e4m3fn).view(torch.uint8)
        scales = stored_scales(tensors, _scale_name(tensors, layer))
        tiles = (self._scheme.tile, PER_TENSOR, PER_CHANNEL)
        return assemble(layer, "fp8", values, scales, 0, tiles)


def _scale_name(names: Container[str], layer: str) -> str:
    name = f"{layer}.weight_scale"
    return name if name in names else f"{name}_inv"
