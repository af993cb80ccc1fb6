"""The `fp8` method of AutoFP8, DeepSeek and Qwen. Its static scales for inputs aren't used.

weight                          float8_e4m3fn [outputs, inputs]
weight_scale, weight_scale_inv  float, for the tensor, each output or each block

Weights are multiplied by the scale under either name.
"""

from collections.abc import Container
from dataclasses import replace

import torch

from endstop.worker.weights.formats.declared import (
    PER_CHANNEL,
    PER_TENSOR,
    Fields,
    Scheme,
    checked_tile,
    unreadable,
)
from endstop.worker.weights.formats.unpacking import StoredLayer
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
        self._schemes = [Scheme(8, tile) for tile in (block, PER_TENSOR, PER_CHANNEL)]
        self._fp8_inputs = fields.get("activation_scheme", "dynamic") in ("dynamic", "static")

    def bits(self, names: Container[str], layer: str) -> float | None:
        has_scale = f"{layer}.weight_scale" in names or f"{layer}.weight_scale_inv" in names
        return self._schemes[0].bits_in_memory if has_scale else None

    def needs(self, names: Container[str], layer: str) -> list[str]:
        return [f"{layer}.weight"]

    def read(self, layer: StoredLayer) -> Quantised:
        values = layer.matrix(".weight", torch.float8_e4m3fn).view(torch.uint8)
        scales = layer.scales(".weight_scale" if ".weight_scale" in layer else ".weight_scale_inv")
        matrix = layer.assemble("fp8", values, scales, 0, self._schemes)
        return replace(matrix, fp8_inputs=self._fp8_inputs)
