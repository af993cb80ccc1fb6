"""Matmuls with a `Stack`: the choice of torch or Triton, and the tiling. None of them syncs.

Torch does what it can do exactly: 16-bit matrices, and packed ones once they are widened. Its own
packed products aren't exact. `_weight_int4pack_mm` rounds scales and zero points to bfloat16, and
`_scaled_mm` rounds the inputs to FP8, so `fp8.py` uses it only where a checkpoint asks for that.
"""

from functools import cache
from math import gcd
from typing import Any, NamedTuple

import torch
from triton import cdiv

from endstop.worker.cuda.kernels import products as kernels
from endstop.worker.cuda.kernels import routing
from endstop.worker.cuda.matmul.stack import Stack, StackLayout

MOST_PACKED_ROWS = 256
"""Above this, arithmetic is the limit and not memory, so widening for cuBLAS should pay."""
_WIDENED_WEIGHTS = 2**25
_WIDENED_OUTPUTS = 64
_MOST_SPLITS = 16
_LEAST_STEPS = 4  # in a split, so that its loads overlap its arithmetic
_PACKED_BAND = 32
"""The most rows in one product with decoded weights. Below 64, Triton uses `mma` on every card.

The newer instructions run asynchronously, and Triton is wrong with both. On Hopper it overwrites
registers that a `wgmma` still reads (triton#9433), and on Blackwell it mishandles two products
that share their sums (triton#10821).
"""
_SUM_BLOCK = 512
_BLOCK = 1024


class Tile(NamedTuple):
    """What one program computes."""

    rows: int
    outputs: int
    warps: int
    stages: int
    wanted_programs: int
    """About as many as a large GPU runs at once. With fewer, the inputs are split."""


_TILES = (
    Tile(16, 64, 4, 4, 512),
    Tile(32, 128, 4, 4, 256),
    Tile(64, 128, 4, 3, 256),
    Tile(128, 128, 8, 3, 128),
)


def tiles(dtype: torch.dtype, *layouts: StackLayout) -> tuple[Tile, ...]:
    """Return the tiles that suit all of these matrices."""
    if dtype == torch.float32:  # Tensor cores would round float32, so a large tile is no use.
        return _TILES[:1]
    # With packed weights, the largest tile takes longer to compile than the others together.
    return _TILES if all(layout.kind == "dense" for layout in layouts) else _TILES[:-1]


def tile_for(rows: int, dtype: torch.dtype, *layouts: StackLayout) -> Tile:
    choices = tiles(dtype, *layouts)
    return next((tile for tile in choices if tile.rows >= rows), choices[-1])


class ExpertBlocks(NamedTuple):
    """Token-expert pairs in blocks that have one expert each."""

    chosen: torch.Tensor  # int32 [pairs]: each one's expert
    tile: Tile
    members: torch.Tensor | None
    """int32 [blocks, tile.rows]: pair indices, padded with `len(chosen)`. None if unsorted."""
    experts: torch.Tensor  # int32 [blocks]

    @classmethod
    def sorted(cls, chosen: torch.Tensor, count: int, tile: Tile) -> "ExpertBlocks":
        """The shapes depend only on the number of pairs, and hold any routing among `count`."""
        blocks = len(chosen) // tile.rows + count
        members, experts = chosen.new_empty(blocks, tile.rows), chosen.new_empty(blocks)
        routing.route[(count,)](chosen, members, experts, len(chosen), tile.rows, _BLOCK)
        return cls(chosen, tile, members, experts)

    @classmethod
    def unsorted(cls, chosen: torch.Tensor) -> "ExpertBlocks":
        return cls(chosen, _TILES[0], None, chosen)


def product(
    x: torch.Tensor, stack: Stack, out: torch.Tensor, add: bool, splits: int | None = None
) -> None:
    """`x @ matrix.T + bias` for a stack of one matrix. `out` has `x`'s type, or is float32."""
    x, layout = _ordered(x, stack, None), stack.layout
    by_torch = out.dtype == x.dtype or torch_gives_float32(x.dtype, x.device)
    if by_torch and layout.kind == "dense":
        bias = None if stack.biases is None else stack.biases[0]
        _addmm(x, stack.values[0], out, add, bias)
    elif by_torch and len(x) > MOST_PACKED_ROWS:
        _multiply_widened(x, stack, out, add)
    else:
        tile = tile_for(len(x), x.dtype, layout)
        splits = splits or _splits(layout, tile, cdiv(len(x), tile.rows))
        if splits == 1:
            _multiply(x, stack, out[None], tile, add)
        else:
            parts = out.new_empty(splits, *out.shape, dtype=torch.float32)
            _multiply(x, stack, parts, tile)
            _sum_splits(parts, out, add)


def routed_product(
    x: torch.Tensor, stack: Stack, blocks: ExpertBlocks, splits: int | None = None
) -> torch.Tensor:
    """Multiply each pair by its own expert. `x` has a row for each token or for each pair."""
    splits = splits or _routed_splits(stack, blocks)
    out = x.new_empty(len(blocks.chosen), stack.layout.outputs)
    if splits == 1:
        _multiply(_ordered(x, stack, blocks.chosen), stack, out[None], blocks.tile, False, blocks)
    else:
        _sum_splits(routed_parts(x, stack, blocks, splits), out, False)
    return out


def routed_parts(
    x: torch.Tensor, stack: Stack, blocks: ExpertBlocks, splits: int | None = None
) -> torch.Tensor:
    """Return `routed_product` as float32 [splits, pairs, outputs], which the caller sums."""
    shape = (splits or _routed_splits(stack, blocks), len(blocks.chosen), stack.layout.outputs)
    parts = x.new_empty(shape, dtype=torch.float32)
    _multiply(_ordered(x, stack, blocks.chosen), stack, parts, blocks.tile, False, blocks)
    return parts


@cache
def torch_gives_float32(dtype: torch.dtype, device: torch.device) -> bool:
    """Whether torch can add a 16-bit product to float32 sums. If not, our kernel does it."""
    matrix = torch.arange(64 * 32, device=device).view(64, 32).remainder(7).mul(32).to(dtype)
    expected = matrix.double() @ matrix.double().T  # whole numbers, beyond float16's range
    for rows in (1, 64):
        out = torch.full((rows, 64), torch.nan, device=device)
        try:
            _addmm(matrix[:rows], matrix, out, False)
            _addmm(matrix[:rows], matrix, out, True)
        except RuntimeError:
            return False
        if not torch.equal(out.double(), 2 * expected[:rows]):
            return False
    return True


def _addmm(
    x: torch.Tensor,
    matrix: torch.Tensor,
    out: torch.Tensor,
    add: bool,
    bias: torch.Tensor | None = None,
) -> None:
    if out.dtype != x.dtype:
        torch.addmm(out, x, matrix.T, out_dtype=out.dtype, beta=int(add), out=out)
    elif add or bias is None:
        out.addmm_(x, matrix.T, beta=int(add))
    else:
        torch.addmm(bias, x, matrix.T, out=out)
        return
    if bias is not None:
        out += bias


def _ordered(x: torch.Tensor, stack: Stack, chosen: torch.Tensor | None) -> torch.Tensor:
    if stack.orders is None:
        return x
    rows, inputs = len(x if chosen is None else chosen), x.shape[1]
    out = x.new_empty(rows, inputs)
    kernels.reorder[rows, cdiv(inputs, _BLOCK)](
        x, stack.orders, chosen, out, x.stride(0), inputs, rows // len(x), _BLOCK
    )
    return out


def _routed_splits(stack: Stack, blocks: ExpertBlocks) -> int:
    return _splits(stack.layout, blocks.tile, min(len(blocks.chosen), len(blocks.experts)))


def _splits(layout: StackLayout, tile: Tile, blocks: int) -> int:
    wanted: int = tile.wanted_programs // (blocks * cdiv(layout.outputs, tile.outputs))
    return max(min(wanted, layout.steps // _LEAST_STEPS, _MOST_SPLITS), 1)


def _multiply(
    x: torch.Tensor,
    stack: Stack,
    parts: torch.Tensor,
    tile: Tile,
    add: bool = False,
    blocks: ExpertBlocks | None = None,
) -> None:
    layout, (splits, rows, _) = stack.layout, parts.shape
    count = len(blocks.experts) if blocks else cdiv(rows, tile.rows)
    kernels.multiply[count, cdiv(layout.outputs, tile.outputs), splits](
        *(x, *stack.packed, stack.biases),
        *((blocks.members, blocks.experts) if blocks else (None, None)),
        *(parts, x.stride(0), parts.stride(1), rows, rows // len(x), int(add)),
        steps=layout.steps,
        groups=layout.groups,
        ROWS=tile.rows,
        BAND=tile.rows if layout.kind == "dense" else min(tile.rows, _PACKED_BAND),
        OUTPUTS=tile.outputs,
        num_warps=tile.warps,
        num_stages=tile.stages,
        **_arguments(layout),
    )


def _sum_splits(parts: torch.Tensor, out: torch.Tensor, add: bool) -> None:
    splits, rows, outputs = parts.shape
    kernels.sum_splits[rows, cdiv(outputs, _SUM_BLOCK)](
        parts, out, out.stride(0), outputs, splits, int(add), _MOST_SPLITS, _SUM_BLOCK
    )


def _multiply_widened(x: torch.Tensor, stack: Stack, out: torch.Tensor, add: bool) -> None:
    """Only a bounded part of the matrix is ever widened."""
    layout = stack.layout
    most = cdiv(_WIDENED_WEIGHTS, layout.inputs * _WIDENED_OUTPUTS) * _WIDENED_OUTPUTS
    wide = x.new_empty(min(most, layout.outputs), layout.inputs)
    for first in range(0, layout.outputs, most):
        last = min(first + most, layout.outputs)
        kernels.dequantise[layout.steps, cdiv(last - first, _WIDENED_OUTPUTS)](
            *(*stack.packed, wide, first, last),
            OUTPUTS=_WIDENED_OUTPUTS,
            **_arguments(layout),
        )
        _addmm(x, wide[: last - first], out[:, first:last], add)
    if stack.biases is not None:
        out += stack.biases


def _arguments(layout: StackLayout) -> dict[str, Any]:
    return {
        "outputs": layout.outputs,
        "inputs": layout.inputs,
        "KIND": layout.kind,
        "GROUP": layout.group,
        "SPAN": gcd(layout.group, layout.step),
        "STEP": layout.step,
    }


def grouped_by_torch(x: torch.Tensor, stack: Stack, experts: torch.Tensor) -> torch.Tensor:
    """Multiply each row by its own 16-bit expert. `experts` is in ascending order."""
    numbers = torch.arange(len(stack.values), dtype=experts.dtype, device=x.device)
    ends = torch.searchsorted(experts, numbers, right=True, out_int32=True)
    out: torch.Tensor = torch.nn.functional.grouped_mm(x, stack.values.mT, offs=ends)
    return out if stack.biases is None else out.add_(stack.biases.index_select(0, experts))
