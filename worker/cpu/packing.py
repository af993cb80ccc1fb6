"""How a matrix lies in memory for the CPU kernels.

A matrix is cut into panels of COLUMNS outputs, each of which is read once from start to end. A
panel is a list of rows, and a row is COLUMNS words of 32 bits.

A small batch is bound by reading the weights, so they stay as small as they were stored, and are
widened losslessly in registers.

In a quantised matrix, each group of inputs is followed by a row of scales. A scale is a
float32 whose low byte is replaced by the zero point, which costs a 16-bit scale nothing. Weights
that were rounded to four bits at load have short scales, and half a row of them: each word has
an output from each half of the panel, as 12 bits of scale above 4 of zero point.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from endstop.worker.cpu.kernels.jit import aligned_zeros, record
from endstop.worker.cpu.kernels.matrix import (
    BFLOAT16,
    BFLOAT16_DOT,
    FLOAT16,
    FLOAT32,
    MATRIX,
    padded,
)
from endstop.worker.cpu.kernels.quantised import (
    COARSE_GROUP,
    FP8,
    INT4,
    INT4_COARSE,
    INT8,
    LAYOUTS,
    MXFP4,
    MXFP4_ZERO,
)
from endstop.worker.cpu.kernels.slabs import multiply_slab
from endstop.worker.cpu.kernels.tile import COLUMNS, SLAB
from endstop.worker.cpu.kernels.vectors import LANES
from endstop.worker.model.program import Glu
from endstop.worker.weights.matrix import GROUP_STEP, LowRank, Matrix, Projection, Quantised
from endstop.worker.weights.rounding import SHORT_SCALE_BIAS, short_scales

_PLAIN = {torch.float32: FLOAT32, torch.float16: FLOAT16, torch.bfloat16: BFLOAT16}
_CHUNK_WEIGHTS = 2**21


def _interleaved_rows(outputs: int) -> torch.Tensor:
    """Interleave the gate and up outputs, so that each panel holds matching halves of both."""
    half = outputs // 2
    # Padding repeats the last output. Nothing reads those results.
    gate = torch.arange(-(-half // LANES) * LANES).clamp(max=half - 1).view(-1, LANES)
    return torch.stack((gate, gate + half), 1).flatten()


class PackedProjection:
    """A packed linear layer, which owns the memory that its records point to."""

    def __init__(self, projection: Projection, glu: Glu | None, bfloat16_dot: bool) -> None:
        self._plain = _PLAIN | ({torch.bfloat16: BFLOAT16_DOT} if bfloat16_dot else {})
        self._memory: dict[int, list[NDArray[Any]]] = {0: []}
        """The arrays of each adapter, by its number, and of the matrix itself under 0."""
        self._gated = bool(glu)
        matrix, bias = projection.matrix, projection.bias
        if glu:
            rows = _interleaved_rows(matrix.shape[0])
            matrix, bias, *_ = Projection(matrix, bias).select(rows)
        fields: dict[str, float] = {"gated": True, **glu._asdict()} if glu else {}
        if bias is not None:
            fields["bias"] = self._keep(_by_panel(bias.float()[:, None]).numpy(), 0)
        self.records = record(MATRIX, **self._pack(matrix, 0), **fields)
        """The matrix, then each adapter's `down` and `up`. An absent term has 0 inputs."""
        for number, term in enumerate(projection.adapters, 1):
            self.set_term(number, term)

    @property
    def rank(self) -> int:
        """The highest rank of any adapter's term, or 0 if there is none."""
        return int(self.records["inputs"][2::2].max(initial=0))

    def set_term(self, number: int, term: LowRank | None) -> None:
        records = np.zeros(max(len(self.records), 1 + 2 * number), MATRIX)
        records[: len(self.records)] = self.records
        records[2 * number - 1 : 2 * number + 1] = np.zeros(2, MATRIX)
        self.records, self._memory[number] = records, []
        if term:
            up = term.up[_interleaved_rows(len(term.up))] if self._gated else term.up
            for index, matrix in enumerate((term.down, up), 2 * number - 1):
                records[index] = record(MATRIX, **self._pack(matrix, number))[0]

    def _keep(self, array: NDArray[Any], owner: int) -> int:
        self._memory[owner].append(array)
        return array.ctypes.data

    def _pack(self, matrix: Matrix, owner: int) -> dict[str, int]:
        outputs, inputs = matrix.shape
        order = group = 0
        if isinstance(matrix, Quantised):
            storage, group = _storage(matrix), _kernel_group(matrix)
            layout = LAYOUTS[storage]
            slab_words = SLAB // layout.inputs * COLUMNS + SLAB // group * layout.scale_words
            if matrix.order is not None:
                order = self._keep(matrix.order.int().contiguous().numpy(), owner)
        else:
            storage, slab_words = self._plain[matrix.dtype], SLAB * COLUMNS * matrix.itemsize // 4

        # Pack a few panels at a time, so that no large matrix is held twice or unpacked whole.
        panels, step = padded(outputs) // COLUMNS, -(-_CHUNK_WEIGHTS // (inputs * COLUMNS))
        for first in range(0, panels, step):
            rows = slice(first * COLUMNS, (first + step) * COLUMNS)
            chunk = matrix[rows]
            words = (
                _quantised_panels(chunk)
                if isinstance(chunk, Quantised)
                else _panels(chunk, storage)
            )
            if not first:
                packed = aligned_zeros((panels, words.shape[1]), np.int32)
            packed[first : first + step] = words.numpy()
        return {
            "address": self._keep(packed, owner),
            "multiply": multiply_slab().address,
            "storage": storage,
            "inputs": inputs,
            "panels": panels,
            "panel_words": packed.shape[1],
            "slab_words": slab_words,
            "group": group,
            "order": order,
        }


def _by_panel(matrix: torch.Tensor, inputs: int = 0) -> torch.Tensor:
    """Return [panels, COLUMNS, inputs], padded with zeros."""
    padding = (0, max(inputs - matrix.shape[1], 0), 0, -len(matrix) % COLUMNS)
    return torch.nn.functional.pad(matrix, padding).reshape(
        padded(len(matrix)) // COLUMNS, COLUMNS, -1
    )


def _panels(weight: torch.Tensor, storage: int) -> torch.Tensor:
    if storage == BFLOAT16_DOT:  # A word has two inputs of one output.
        pairs = _by_panel(weight.detach(), weight.shape[1] + weight.shape[1] % 2)
        return pairs.contiguous().view(torch.int32).transpose(1, 2).flatten(1)
    halves = _by_panel(weight.detach()).view(-1, 2, LANES, weight.shape[1])
    # In bfloat16 a word has one output from each half, as a shift and a mask then widen both.
    order = (0, 3, 2, 1) if weight.dtype == torch.bfloat16 else (0, 3, 1, 2)
    return halves.permute(order).contiguous().flatten(1).view(torch.int32)


def _storage(matrix: Quantised) -> int:
    if matrix.kind == "int4":
        return INT4 if matrix.exact or matrix.group % COARSE_GROUP else INT4_COARSE
    return {"int8": INT8, "fp8": FP8, "mxfp4": MXFP4}[matrix.kind]


def _kernel_group(matrix: Quantised) -> int:
    """Return a group size that divides a slab. Larger groups are split, repeating their scale."""
    if _storage(matrix) == INT4_COARSE:
        return COARSE_GROUP
    return SLAB if matrix.group >= matrix.shape[1] else int(np.gcd(matrix.group, SLAB))


def _quantised_panels(matrix: Quantised) -> torch.Tensor:
    storage, group = _storage(matrix), _kernel_group(matrix)
    layout, step = LAYOUTS[storage], COARSE_GROUP if storage == INT4_COARSE else GROUP_STEP
    inputs = -(-matrix.shape[1] // step) * step
    values, zeros = matrix.unpacked(), matrix.zeros
    if storage == INT8:  # The kernel reads both as signed.
        values, zeros = values ^ 128, zeros ^ 128
    elif storage == MXFP4:
        zeros = zeros + MXFP4_ZERO
    rows = layout.arrange(_by_panel(values, inputs).unflatten(2, (-1, layout.inputs)))
    rows = rows.contiguous().flatten(2).view(torch.int32)

    if storage == INT4_COARSE:
        shorts = (short_scales(matrix.scales).view(torch.int32) >> 13) - (SHORT_SCALE_BIAS << 10)
        low, high = _by_panel(shorts | zeros).split(LANES, 1)
        scales = low | high << 16
    else:
        scales = (matrix.scales * layout.scale).contiguous().view(torch.int32)
        scales = _by_panel(scales & ~255 | zeros)
    pieces = []
    for index, piece in enumerate(rows.split(group // layout.inputs, 1)):
        pieces += [piece.flatten(1), scales[..., index * group // matrix.group]]
    return torch.cat(pieces, 1)
