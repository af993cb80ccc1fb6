"""`--quantization int4` and `int8`: round-to-nearest quantisation at load, with no calibration."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from endstop.worker.weights.matrix import Matrix, Quantised, join_matrices, pack_nibbles

INT4_GROUP = 32
SHORT_SCALE_BIAS = 79
"""A float32's biased exponent minus this is the exponent field of a short scale."""
_INT8_GROUP = 512
_CHUNK_WEIGHTS = 2**19  # so that the float32 copies of a chunk stay in the CPU's cache


def round_int8(weight: torch.Tensor) -> Matrix:
    return _in_chunks(_int8, weight)


def round_int4(weight: torch.Tensor) -> Matrix:
    return _in_chunks(_int4, weight) if weight.shape[1] % 2 == 0 else round_int8(weight)


class Rounding(NamedTuple):
    name: str
    layers: Callable[[torch.Tensor], Matrix]
    bits: float
    """The bits for each weight, including its share of the scales."""


ROUNDINGS = {
    "int4": Rounding("int4", round_int4, 5.25),
    "int8": Rounding("int8", round_int8, 8.1),
}


def _in_chunks(round_rows: Callable[[torch.Tensor], Quantised], weight: torch.Tensor) -> Matrix:
    rows = -(-_CHUNK_WEIGHTS * (1 if weight.is_cpu else 64) // weight.shape[1])
    return join_matrices([round_rows(chunk) for chunk in weight.split(rows)])


def _grouped(weight: torch.Tensor, group: int) -> torch.Tensor:
    """Return float32 [outputs, groups, group], padded with zeros."""
    padded: torch.Tensor = torch.nn.functional.pad(weight.float(), (0, -weight.shape[1] % group))
    return padded.reshape(len(weight), -1, group)


def _int8(weight: torch.Tensor) -> Quantised:
    groups = _grouped(weight, _INT8_GROUP)
    scales = groups.abs().amax(2) / 127
    levels = (groups / scales.clamp(min=1e-30)[..., None]).round_().add_(128)
    values = levels.flatten(1)[:, : weight.shape[1]].to(torch.uint8)
    zeros = torch.full_like(scales, 128, dtype=torch.uint8)
    return Quantised("int8", values, _INT8_GROUP, scales, zeros, exact=False)


def short_scales(scales: torch.Tensor) -> torch.Tensor:
    """Round to 6 bits of exponent and 6 of fraction, so that 16 bits hold a zero point too."""
    bits = scales.clamp(2.0 ** (SHORT_SCALE_BIAS - 127), 2.0**15).contiguous().view(torch.int32)
    return (bits + 2**16 & -(2**17)).view(torch.float32)


def _int4(weight: torch.Tensor) -> Quantised:
    groups = _grouped(weight, INT4_GROUP)
    low, high = groups.amin(2, True).clamp_(max=0), groups.amax(2, True).clamp_(min=0)
    scales = ((high - low) / 15).clamp_(min=1e-30)
    zeros = (-low / scales).round_()
    levels = (groups / scales).round_().clamp_(-zeros, 15 - zeros)
    # Given the levels, least squares finds a better scale than the range did.
    scales = short_scales((levels * groups).sum(2) / (levels * levels).sum(2).clamp_(min=1))
    values = pack_nibbles(levels.add_(zeros).flatten(1)[:, : weight.shape[1]].to(torch.uint8))
    return Quantised("int4", values, INT4_GROUP, scales, zeros[..., 0].to(torch.uint8), exact=False)
