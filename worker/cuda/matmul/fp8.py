"""Products in FP8 with torch's `_scaled_mm`, for checkpoints that were made for FP8 inputs.

Inputs are scaled for each token, or for each 128 of its values if the weights are in blocks. So
no token's rounding depends on another's. The results are bfloat16, which is the only type that
torch gives on every card.
"""

from typing import NamedTuple

import torch

from endstop.worker.cuda.kernels.elementwise import mix, round_to_fp8
from endstop.worker.weights.matrix import Matrix, Projection, Quantised

BLOCK = 128
_OLDEST = (8, 9)
_SIDE_STEP = 16
# cuBLAS reads the scales of blocks four at a time, and is silently wrong if fewer are left.
_SCALE_STEP = 4


def torch_multiplies(matrix: Matrix, dtype: torch.dtype, device: torch.device) -> bool:
    """Whether the matrix takes FP8 inputs, and torch has a kernel for its shape on this card."""
    if not (isinstance(matrix, Quantised) and matrix.fp8_inputs and matrix.order is None):
        return False
    (outputs, inputs), card = matrix.shape, capability(device)
    if dtype == torch.float32 or card < _OLDEST:
        return False
    if matrix.group >= inputs:
        return outputs % _SIDE_STEP == inputs % _SIDE_STEP == 0
    if card[0] != 9 or matrix.group != BLOCK or outputs % BLOCK or inputs % (_SCALE_STEP * BLOCK):
        return False
    return torch.equal(matrix.scales, matrix.scales[::BLOCK].repeat_interleave(BLOCK, 0))


def capability(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device) if device.type == "cuda" else (0, 0)


class Fp8Matrix(NamedTuple):
    values: torch.Tensor  # float8_e4m3fn [outputs, inputs]
    scales: torch.Tensor
    """float32 [outputs, 1], or [outputs / BLOCK, inputs / BLOCK]."""
    bias: torch.Tensor | None

    @classmethod
    def of(cls, projection: Projection) -> "Fp8Matrix":
        """The values are the checkpoint's own tensor, and not a copy."""
        matrix = projection.matrix
        assert isinstance(matrix, Quantised)
        scales = matrix.scales[:: 1 if matrix.scales.shape[1] == 1 else BLOCK]
        values = matrix.values.contiguous().view(torch.float8_e4m3fn)
        return cls(values, scales.clone(memory_format=torch.contiguous_format), projection.bias)


def product(x: torch.Tensor, matrix: Fp8Matrix, out: torch.Tensor, add: bool) -> None:
    """Do as `products.product` does, with `x` rounded to FP8."""
    rows, groups = len(x) + -len(x) % _SCALE_STEP, matrix.scales.shape[1]
    values = x.new_empty(rows, x.shape[1], dtype=torch.uint8)
    strides = (1, rows if groups > 1 else 1)
    scales = x.new_empty_strided((rows, groups), strides, dtype=torch.float32)
    round_to_fp8(x, values, scales)
    direct = not add and rows == len(x) and out.dtype == torch.bfloat16 and out.is_contiguous()
    result = out if direct else x.new_empty(rows, out.shape[1], dtype=torch.bfloat16)
    factors = (values.view(torch.float8_e4m3fn), matrix.values.T)
    # `functional.scaled_mm` has no `out`, so it would cost a copy of every result.
    torch._scaled_mm(*factors, scales, matrix.scales.T, out_dtype=result.dtype, out=result)
    if not direct:
        mix(result[: len(x)], out, keep=add)
    if matrix.bias is not None:
        out += matrix.bias
