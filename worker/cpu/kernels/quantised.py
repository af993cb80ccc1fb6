"""The inner loop for quantised weights, which are unpacked in registers.

Integer weights are multiplied by integer inputs, which is two to four times as quick as float32.
Each row of inputs is rounded with a scale for each group. Inputs normally get 16 bits, which
lose no visible accuracy even with outliers. They get 8 bits only with weights that were rounded to
4 bits at load, whose own error is many times larger.

A group adds `scale * (input_scale * sum(value * input) - zero * sum(inputs))` to an output.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils

from endstop.worker.cpu.kernels.jit import Pointer, at, primitive, routine
from endstop.worker.cpu.kernels.tile import (
    COLUMNS,
    LINE_WORDS,
    SLAB,
    STRIDE,
    emit_prefetch,
    emit_switch,
)
from endstop.worker.cpu.kernels.vectors import (
    HAS_VNNI,
    LANES,
    VECTOR,
    WORDS,
    emit_byte_products,
    emit_load,
    emit_look_up,
    emit_multiply_add,
    emit_pair_products,
    emit_splat,
    emit_store,
    lane_max,
    lane_sum,
    load,
    maximum,
    rounded,
    splat,
    store_bytes,
    store_shorts,
)
from endstop.worker.weights.matrix import GROUP_STEP, MXFP4_VALUES
from endstop.worker.weights.rounding import SHORT_SCALE_BIAS

INT4, INT4_COARSE, INT8, MXFP4, FP8 = range(5)
MXFP4_ZERO = 12
"""Twice an MXFP4 value is a whole number from -12 to 12. The kernel reads it with 12 added."""
COARSE_GROUP = 32
"""Without VNNI a group is summed in 16 bits, as two halves that stay within 16 * 15 * 127."""

_ROWS = 10 if LANES == 16 else 4
_STATISTICS = SLAB // 2  # In a staged row, each group's scale and sum follow the integers.
_I32, _I64 = ir.IntType(32), ir.IntType(64)
_SHORTS = ir.VectorType(ir.IntType(16), 2 * LANES)


class Layout(NamedTuple):
    """How one kind of weight lies in a row of a panel, and how the loop reads it back."""

    inputs: int
    """The number of inputs whose weights one row holds."""
    steps: int
    """The steps that a row takes. One step consumes 32 bits of staged inputs."""
    arrange: Callable[[torch.Tensor], torch.Tensor]
    """Reorders bytes [panels, COLUMNS, rows, inputs] into memory order, [panels, rows, ...]."""
    unpack: Callable[[Any, Any, int], list[Any]]
    """(builder, row, step) gives a vector for each half of the columns."""
    accumulate: Callable[[Any, Any, Any, Any], Any]
    """(builder, weights, inputs, sums) gives the new sums."""
    sums: ir.VectorType
    scale: float = 1.0
    scale_words: int = COLUMNS
    """The words of scales after each group: one for each output, or one for two."""


def _constant(kind: ir.VectorType, value: float) -> Any:
    return kind([value] * kind.count)


def _halves(builder: Any, row: Any) -> list[Any]:
    pointers = (row, builder.gep(row, [_I64(LANES)]))
    return [builder.bitcast(emit_load(builder, each, _I32), _SHORTS) for each in pointers]


def _arrange_words(*order: int) -> Callable[[torch.Tensor], torch.Tensor]:
    """Each output has a word, with its inputs in this order from the low bits up."""

    def arrange(values: torch.Tensor) -> torch.Tensor:
        fields = [values[..., index] for index in order]
        if len(order) == 8:
            fields = [low | high << 4 for low, high in zip(fields[::2], fields[1::2], strict=True)]
        return torch.stack(fields, -1).transpose(1, 2)

    return arrange


def _unpack_nibbles(mask: int) -> Callable[[Any, Any, int], list[Any]]:
    def unpack(builder: Any, row: Any, step: int) -> list[Any]:
        shifted = (builder.lshr(h, _constant(_SHORTS, 4 * step)) for h in _halves(builder, row))
        return [builder.and_(each, _constant(_SHORTS, mask)) for each in shifted]

    return unpack


def _unpack_mxfp4(builder: Any, row: Any, step: int) -> list[Any]:
    table = [round(2 * value) + MXFP4_ZERO for value in MXFP4_VALUES]
    codes = _unpack_nibbles(0x0F0F)(builder, row, step % 2)
    levels = (emit_look_up(builder, table, each) for each in codes)
    shifted = (builder.lshr(each, _constant(_SHORTS, 8 * (step // 2))) for each in levels)
    return [builder.and_(each, _constant(_SHORTS, 0x00FF)) for each in shifted]


def _unpack_int8(builder: Any, row: Any, step: int) -> list[Any]:
    on_top = (builder.shl(h, _constant(_SHORTS, 8 - 8 * step)) for h in _halves(builder, row))
    return [builder.ashr(each, _constant(_SHORTS, 8)) for each in on_top]


def _unpack_fp8(builder: Any, row: Any, step: int) -> list[Any]:
    """Moving an FP8's sign, exponent and mantissa into a float16 gives exactly its value / 256."""
    shorts, halves = ir.VectorType(_SHORTS.element, LANES), []
    for half in range(2):
        start = builder.gep(row, [_I64((2 * step + half) * LANES // 4)])
        bits = builder.sext(emit_load(builder, start, ir.IntType(8)), shorts)
        bits = builder.and_(builder.shl(bits, _constant(shorts, 7)), _constant(shorts, ~0x4000))
        halves.append(builder.bitcast(bits, ir.VectorType(ir.HalfType(), LANES)))
    return [builder.fpext(each, VECTOR) for each in halves]


def _arrange_fp8(values: torch.Tensor) -> torch.Tensor:
    return values.permute(0, 2, 3, 1)


# fmt: off
LAYOUTS = {
    INT4: Layout(8, 4, _arrange_words(0, 2, 4, 6, 1, 3, 5, 7), _unpack_nibbles(0x000F),
                 emit_pair_products, WORDS),
    INT4_COARSE: Layout(8, 2, _arrange_words(0, 4, 1, 5, 2, 6, 3, 7), _unpack_nibbles(0x0F0F),
                        emit_byte_products, WORDS if HAS_VNNI else _SHORTS, scale_words=LANES),
    INT8: Layout(4, 2, _arrange_words(0, 2, 1, 3), _unpack_int8, emit_pair_products, WORDS),
    MXFP4: Layout(8, 4, _arrange_words(0, 2, 4, 6, 1, 3, 5, 7), _unpack_mxfp4,
                  emit_pair_products, WORDS, scale=0.5),
    FP8: Layout(4, 4, _arrange_fp8, _unpack_fp8, emit_multiply_add, VECTOR, scale=256.0),
}
# fmt: on


@routine
def round_inputs(x: Pointer, count: int, group: int, coarse: bool, slab: Pointer) -> None:
    """Stage `count` floats, a multiple of `GROUP_STEP`, as one row of a slab of integers."""
    top = np.float32(127 if coarse else 32767)
    statistics = at(slab, _STATISTICS)
    for start in range(0, count, group):
        stop, largest = min(start + group, count), splat(1e-30)
        for index in range(start, stop, LANES):
            some = load(at(x, index))
            largest = maximum(maximum(some, splat(0.0) - some), largest)
        most = lane_max(largest)
        scale, factor, total = most * (np.float32(1) / top), splat(top / most), splat(0.0)
        for index in range(start, stop, LANES):
            levels = rounded(load(at(x, index)) * factor)
            total = total + levels
            if coarse:
                store_bytes(at(slab, index // 4), levels)
            else:
                store_shorts(at(slab, index // 2), levels)
        # A NaN among the inputs is in their sum, so it still reaches the logits.
        statistics[0], statistics[1] = scale, scale * lane_sum(total)
        statistics = at(statistics, 2)


def _emit_scales(builder: Any, layout: Layout, row: Any, half: int) -> tuple[Any, Any]:
    """Load the scales and zero points of half of the columns, as `packing.py` lays them out."""
    if layout.scale_words == COLUMNS:
        words = emit_load(builder, builder.gep(row, [_I64(half * LANES)]), _I32)
        scale = builder.and_(words, _constant(WORDS, ~255))
        zero = builder.ashr(builder.shl(words, _constant(WORDS, 24)), _constant(WORDS, 24))
    else:
        words = builder.lshr(emit_load(builder, row, _I32), _constant(WORDS, 16 * half))
        scale = builder.shl(builder.and_(words, _constant(WORDS, 0xFFF0)), _constant(WORDS, 13))
        scale = builder.add(scale, _constant(WORDS, SHORT_SCALE_BIAS << 23))
        zero = builder.and_(words, _constant(WORDS, 15))
    return builder.bitcast(scale, VECTOR), builder.sitofp(zero, VECTOR)


def _emit_group_end(builder: Any, sums: Any, scales: Any, statistics: Any, out: Any) -> None:
    """Scale one group's sums for one half of the columns, and add them to each row's output."""
    scale, zero = scales[0], builder.fneg(scales[1])
    for row, (total, target) in enumerate(zip(sums, out, strict=True)):
        total = builder.load(total)
        if total.type == _SHORTS:
            total = emit_pair_products(builder, total, _constant(_SHORTS, 1), _constant(WORDS, 0))
        if total.type == WORDS:
            input_scale, input_sum = (
                emit_splat(builder, builder.load(builder.gep(statistics, [_I64(row * STRIDE + i)])))
                for i in range(2)
            )
            total = builder.fmul(builder.sitofp(total, VECTOR), input_scale)
            total = emit_multiply_add(builder, zero, input_sum, total)
        total = emit_multiply_add(builder, total, scale, emit_load(builder, target))
        emit_store(builder, target, total)


def _emit_tile(builder: Any, storage: int, rows: int, args: Any) -> None:
    x, w, out, depth, group, fetch = args
    layout = LAYOUTS[storage]
    target, out_stride = cgutils.unpack_tuple(builder, out)
    ahead, pace = cgutils.unpack_tuple(builder, fetch)
    # The loop is unrolled over the fewest inputs that a group can have.
    span = COARSE_GROUP if storage == INT4_COARSE else GROUP_STEP
    span_rows = span // layout.inputs
    w_at, x_at, ahead_at, statistics_at = [
        cgutils.alloca_once_value(builder, start)
        for start in (w, x, ahead, builder.gep(x, [_I64(_STATISTICS)]))
    ]

    def take(cursor: Any, step: Any) -> Any:
        here = builder.load(cursor)
        builder.store(builder.gep(here, [step]), cursor)
        return here

    def next_row(words: int = COLUMNS) -> Any:
        start = take(ahead_at, builder.udiv(builder.mul(pace, _I64(words)), _I64(COLUMNS)))
        for line in range(0, words, LINE_WORDS):
            emit_prefetch(builder, builder.gep(start, [_I64(line)]))
        return take(w_at, _I64(words))

    def emit_span(sums: list[list[Any]]) -> None:
        for _ in range(span_rows):
            weights = next_row()
            for step in range(layout.steps):
                halves, column = layout.unpack(builder, weights, step), take(x_at, _I64(1))
                for row in range(rows):
                    word = builder.load(builder.gep(column, [_I64(row * STRIDE)]))
                    inputs = builder.bitcast(emit_splat(builder, word), halves[0].type)
                    for half, half_sums in zip(halves, sums, strict=True):
                        total = half_sums[row]
                        more = layout.accumulate(builder, half, inputs, builder.load(total))
                        builder.store(more, total)

    with cgutils.for_range_slice(builder, _I64(0), depth, group) as (start, _):
        zero = _constant(layout.sums, 0)
        sums = [[cgutils.alloca_once_value(builder, zero) for _ in range(rows)] for _ in range(2)]
        if storage == INT4_COARSE:
            emit_span(sums)
        else:
            left = builder.sub(depth, start)
            count = builder.select(builder.icmp_signed("<", left, group), left, group)
            with cgutils.for_range_slice(builder, _I64(0), count, _I64(span)):
                emit_span(sums)
        scales, statistics = next_row(layout.scale_words), take(statistics_at, _I64(2))
        for lane, half_sums in zip((0, LANES), sums, strict=True):
            offsets = (
                builder.add(builder.mul(out_stride, _I64(r)), _I64(lane)) for r in range(rows)
            )
            targets = [builder.gep(target, [offset]) for offset in offsets]
            own = _emit_scales(builder, layout, scales, lane // LANES)
            _emit_group_end(builder, half_sums, own, statistics, targets)


@primitive
def _tile(
    _: Any, storage: Any, rows: Any, x: Any, w: Any, out: Any, depth: Any, group: Any, fetch: Any
) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        case = builder.add(builder.mul(args[0], _I64(_ROWS)), args[1])

        def emit_case(number: int) -> None:
            storage, rows = divmod(number - 1, _ROWS)
            _emit_tile(builder, storage, rows + 1, args[2:])

        emit_switch(builder, case, len(LAYOUTS) * _ROWS, emit_case)
        return context.get_dummy_value()

    whole = types.int64
    return types.none(whole, whole, x, w, out, whole, whole, fetch), emit


@routine
def multiply_groups(
    storage: int,
    x: Pointer,
    w: Pointer,
    out: tuple[Pointer, int],
    rows: int,
    depth: int,
    group: int,
    ahead: tuple[Pointer, int],
) -> None:
    """Add `x[rows, depth] @ w[depth, COLUMNS]` to `out`, as `tile.multiply` does for floats.

    `ahead` is the next `w`, and its length in words.
    """
    tiles = (rows + _ROWS - 1) // _ROWS
    pace, row = (COLUMNS + tiles - 1) // tiles, 0
    for tile in range(tiles):
        count = (rows - row) // (tiles - tile)
        target = (at(out[0], row * out[1]), out[1])
        fetch = (at(ahead[0], tile * (ahead[1] // COLUMNS) * pace), pace)
        _tile(storage, count, at(x, row * STRIDE), w, target, depth, group, fetch)
        row += count
