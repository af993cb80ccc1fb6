"""gpt-oss's experts. Each pair of tensors holds a projection for all of a layer's experts.

NAME_blocks  uint8 [experts, outputs, inputs / 32, 16], with the even input in a byte's low half
NAME_scales  uint8 [experts, outputs, inputs / 32]: an exponent, plus 127
"""

from collections.abc import Container

import torch

from endstop.worker.weights.formats.declared import ScaleTile, Scheme
from endstop.worker.weights.formats.unpacking import StoredLayer
from endstop.worker.weights.matrix import Quantised

_GROUP = 32
_SCHEME = Scheme(4, ScaleTile(1, _GROUP))


class Mxfp4:
    name = "MXFP4"

    def bits(self, names: Container[str], layer: str) -> float | None:
        return _SCHEME.bits_in_memory if f"{layer}_blocks" in names else None

    def needs(self, names: Container[str], layer: str) -> list[str]:
        return [f"{layer}_scales"]

    def read(self, layer: StoredLayer) -> Quantised:
        """Read all the experts' matrices as one tall matrix."""
        blocks, exponents = layer["_blocks"], layer["_scales"]
        if blocks.dtype != torch.uint8 or blocks.shape[3:] != (_GROUP // 2,):
            raise layer.misfit("_blocks", blocks)
        if exponents.dtype != torch.uint8 or exponents.shape != blocks.shape[:3]:
            raise layer.misfit("_scales", exponents)
        scales = exponents.flatten(0, 1).float().sub_(127).exp2_()
        zeros = torch.zeros_like(scales, dtype=torch.uint8)
        return Quantised("mxfp4", blocks.flatten(0, 1).flatten(1), _GROUP, scales, zeros)
