"""Packs a linear layer for the CPU kernels: it chooses how each matrix is stored, and holds it.

A small batch is bound by reading the weights, so none takes more bytes than it was stored in.
"""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from endstop.worker.cpu.kernels.jit import aligned_zeros, record
from endstop.worker.cpu.kernels.matmul.layouts import COARSE_GROUP, FLOATS, LAYOUTS
from endstop.worker.cpu.kernels.matmul.matrix import (
    BFLOAT16,
    BFLOAT16_DOT,
    FLOAT16,
    FLOAT32,
    MATRIX,
    padded,
)
from endstop.worker.cpu.kernels.matmul.slabs import multiply_slab
from endstop.worker.cpu.kernels.tile import COLUMNS, SLAB
from endstop.worker.cpu.kernels.vectors import LANES
from endstop.worker.cpu.panels import (
    block_panels,
    by_panel,
    float_panels,
    int12_panels,
    quantised_panels,
)
from endstop.worker.model.program import Glu
from endstop.worker.weights.blocks import Blocks
from endstop.worker.weights.matrix import LowRank, Matrix, Projection, Quantised

Arithmetic = Mapping[torch.dtype, int]
"""The storage types that keep a matrix of floats as it is. Any other is rounded to 12 bits."""
IN_FLOAT32 = {torch.float32: FLOAT32, torch.float16: FLOAT16, torch.bfloat16: BFLOAT16}
IN_BFLOAT16 = IN_FLOAT32 | {torch.bfloat16: BFLOAT16_DOT}
IN_INTEGERS = {torch.float32: FLOAT32}

_CHUNK_WEIGHTS = 2**20


def _interleaved_rows(outputs: int) -> torch.Tensor:
    """Interleave the gate and up outputs, so that each panel holds matching halves of both."""
    half = outputs // 2
    # Padding repeats the last output. Nothing reads those results.
    gate = torch.arange(-(-half // LANES) * LANES).clamp(max=half - 1).view(-1, LANES)
    return torch.stack((gate, gate + half), 1).flatten()


class PackedProjection:
    """A packed linear layer, which owns the memory that its records point to."""

    def __init__(self, projection: Projection, glu: Glu | None, arithmetic: Arithmetic) -> None:
        self._memory: dict[int, list[NDArray[Any]]] = {0: []}
        """The arrays of each adapter, by its number, and of the matrix itself under 0."""
        self._gated = bool(glu)
        matrix, bias = projection.matrix, projection.bias
        if glu:
            rows = _interleaved_rows(matrix.shape[0])
            matrix, bias, *_ = Projection(matrix, bias).select(rows)
        fields: dict[str, float] = {"gated": True, **glu._asdict()} if glu else {}
        if bias is not None:
            fields["bias"] = self._keep(by_panel(bias.float()[:, None]).contiguous().numpy(), 0)
        self.records = record(MATRIX, **self._pack(matrix, arithmetic, 0), **fields)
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
                records[index] = record(MATRIX, **self._pack(matrix, IN_FLOAT32, number))[0]

    def _keep(self, array: NDArray[Any], owner: int) -> int:
        self._memory[owner].append(array)
        return array.ctypes.data

    def _pack(self, matrix: Matrix, arithmetic: Arithmetic, owner: int) -> dict[str, float]:
        (outputs, inputs), (fields, arrange) = matrix.shape, _storage(matrix, arithmetic)
        if isinstance(matrix, Quantised) and matrix.order is not None:
            fields["order"] = self._keep(matrix.order.int().contiguous().numpy(), owner)

        # Pack a few panels at a time, so that no large matrix is held twice or unpacked whole.
        panels, step = padded(outputs) // COLUMNS, -(-_CHUNK_WEIGHTS // (inputs * COLUMNS))
        for first in range(0, panels, step):
            words = arrange(matrix[first * COLUMNS : (first + step) * COLUMNS])
            if not first:
                packed = aligned_zeros((panels, words.shape[1]), np.int32)
            packed[first : first + step] = words.numpy()
        return fields | {
            "address": self._keep(packed, owner),
            "multiply": multiply_slab().address,
            "inputs": inputs,
            "panels": panels,
            "panel_words": packed.shape[1],
        }


class _Storage(NamedTuple):
    fields: dict[str, float]
    """The fields of the matrix's record that follow from its storage."""
    arrange: Callable[[Any], torch.Tensor]
    """Turns some of the matrix's rows into words, [panels, words]."""


def _storage(matrix: Matrix, arithmetic: Arithmetic) -> _Storage:
    if isinstance(matrix, Blocks):
        return _in_layout(matrix.kind, block_panels)
    if isinstance(matrix, Quantised):
        if matrix.kind == "int4" and not matrix.exact and matrix.group % COARSE_GROUP == 0:
            return _in_layout("coarse int4", partial(quantised_panels, group=COARSE_GROUP))
        # A group must divide a slab, so a larger one is split.
        group = SLAB if matrix.group >= matrix.shape[1] else math.gcd(matrix.group, SLAB)
        return _in_layout(matrix.kind, partial(quantised_panels, group=group), group)
    if (storage := arithmetic.get(matrix.dtype)) is None:
        return _in_layout("int12", int12_panels)
    slab_words = SLAB * COLUMNS * matrix.itemsize // 4
    return _Storage(
        {"storage": storage, "slab_words": slab_words}, partial(float_panels, storage=storage)
    )


def _in_layout(name: str, arrange: Callable[..., torch.Tensor], group: int = 0) -> _Storage:
    layout = LAYOUTS[name]
    group, header = group or layout.group, layout.header
    fields: dict[str, float] = {
        "storage": list(LAYOUTS).index(name),
        "slab_words": SLAB // layout.span * layout.span_words + SLAB // group * header.words,
        "group": group,
        "span": layout.span,
    }
    if layout.product is not FLOATS:
        fields |= {
            "input_bits": 32 // layout.product.inputs,
            "summed": group // header.offsets,
            # A group's sum must fit in 32 bits, even if every input is rounded away from zero.
            "input_limit": 0.999 * 2**31 / layout.largest - group,
        }
    return _Storage(fields, partial(arrange, layout=layout))
