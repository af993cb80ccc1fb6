"""The inner loop for quantised weights, in any of the layouts of `layouts.py`.

For a few rows, weights are unpacked in registers as they are multiplied. For more, a slab of them
is unpacked once, into a buffer that stays in the L1 cache. Both ways give the same bits.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from endstop.worker.cpu.kernels.jit import Pointer, at, primitive, routine, stack_words
from endstop.worker.cpu.kernels.matmul.layouts import (
    FLOATS,
    LAYOUTS,
    SHORTS,
    Halves,
    Layout,
    constant,
    unpacked,
)
from endstop.worker.cpu.kernels.matmul.staging import STATISTICS
from endstop.worker.cpu.kernels.tile import (
    COLUMNS,
    LINE_WORDS,
    SLAB,
    STRIDE,
    emit_prefetch,
    emit_switch,
)
from endstop.worker.cpu.kernels.vectors import (
    LANES,
    VECTOR,
    WORDS,
    emit_load,
    emit_multiply_add,
    emit_pair_products,
    emit_splat,
    emit_store,
)
from endstop.worker.weights.matrix import GROUP_STEP

_FEW_ROWS = 4
_ROWS = 10 if LANES == 16 else 4  # in a tile of unpacked weights
_BUFFER_WORDS = (SLAB + 2 * SLAB // GROUP_STEP) * COLUMNS
# Unpacking and the tiles share out the prefetches, so each has at most half of a 12-bit span.
_SHARED_FETCH = 3 * COLUMNS
_I64 = ir.IntType(64)

_PACKED = list(LAYOUTS.values())
_UNPACKED = list(dict.fromkeys(map(unpacked, _PACKED)))
_TILES = [(layout, rows + 1) for layout in _PACKED for rows in range(_FEW_ROWS)]
_TILES += [(layout, rows + 1) for layout in _UNPACKED for rows in range(_ROWS)]
"""Every loop that is compiled, as its layout and its number of rows."""
_FIRST_UNPACKED_TILE = np.array([_TILES.index((unpacked(layout), 1)) for layout in _PACKED])


class _Cursor:
    """A pointer that moves on as the emitted loop runs."""

    def __init__(self, builder: Any, start: Any) -> None:
        self._builder, self._place = builder, cgutils.alloca_once_value(builder, start)

    def take(self, words: Any) -> Any:
        here = self._builder.load(self._place)
        step = _I64(words) if isinstance(words, int) else words
        self._builder.store(self._builder.gep(here, [step]), self._place)
        return here


@contextmanager
def _each_group(
    builder: Any, layout: Layout, weights: _Cursor, depth: Any, group: Any
) -> Iterator[tuple[Any, Any]]:
    """Emit a loop over groups. Its body gets the group's header, and its number of inputs."""
    group = _I64(layout.group) if layout.group else group
    with cgutils.for_range_slice(builder, _I64(0), depth, group) as (start, _):
        left = builder.sub(depth, start)
        count = builder.select(builder.icmp_signed("<", left, group), left, group)
        yield weights.take(layout.header.words), count


@contextmanager
def _each_span(
    builder: Any, layout: Layout, weights: _Cursor, header: Any, count: Any
) -> Iterator[Iterator[Halves]]:
    """Emit a loop over a group's spans. Its body gets each step's weights."""
    if layout.group == layout.span:
        yield layout.unpack(builder, weights.take(layout.span_words), header, _I64(0))
        return
    with cgutils.for_range_slice(builder, _I64(0), count, _I64(layout.span)) as (_, number):
        yield layout.unpack(builder, weights.take(layout.span_words), header, number)


def _emit_fetch(builder: Any, layout: Layout, ahead: _Cursor, pace: Any, words: int) -> None:
    """Prefetch a span's share of the next weights. `pace` is the words for `GROUP_STEP` inputs."""
    start = ahead.take(builder.mul(pace, _I64(layout.span // GROUP_STEP)))
    for line in range(0, words, LINE_WORDS):
        emit_prefetch(builder, builder.gep(start, [_I64(line)]))


def _emit_group_end(
    builder: Any, layout: Layout, header: Any, sums: list[Halves], statistics: Any, out: Any
) -> None:
    """Scale one group's sums, and add them to each row's outputs."""

    def statistic(row: int, index: int) -> Any:
        place = builder.gep(statistics, [_I64(row * STRIDE + index)])
        return emit_splat(builder, builder.load(place))

    factors, totals = layout.header.read(builder, header), []
    scales = next(factors)
    for row, (halves, places) in enumerate(zip(sums, out, strict=True)):
        results = []
        for half, scale, place in zip(halves, scales, places, strict=True):
            total = builder.load(half)
            if total.type == SHORTS:
                total = emit_pair_products(builder, total, constant(SHORTS, 1), constant(WORDS, 0))
            if total.type == WORDS:
                total = builder.fmul(builder.sitofp(total, VECTOR), statistic(row, 0))
            results.append(emit_multiply_add(builder, total, scale, emit_load(builder, place)))
        totals.append(results)
    for index, offsets in enumerate(factors, 1):
        for row, results in enumerate(totals):
            for half, offset in enumerate(offsets):
                results[half] = emit_multiply_add(
                    builder, offset, statistic(row, index), results[half]
                )
    for results, places in zip(totals, out, strict=True):
        for total, place in zip(results, places, strict=True):
            emit_store(builder, place, total)


def _emit_tile(builder: Any, layout: Layout, rows: int, args: Any) -> None:
    x, w, out, depth, group, fetch = args
    product, (target, out_stride) = layout.product, cgutils.unpack_tuple(builder, out)
    first_ahead, pace = cgutils.unpack_tuple(builder, fetch)
    weights, inputs, ahead, statistics = (
        _Cursor(builder, start) for start in (w, x, first_ahead, builder.gep(x, [_I64(STATISTICS)]))
    )
    starts = (builder.gep(target, [builder.mul(out_stride, _I64(row))]) for row in range(rows))
    places = [[start, builder.gep(start, [_I64(LANES)])] for start in starts]
    fetched = layout.span_words + LINE_WORDS if layout in _PACKED else _SHARED_FETCH

    with _each_group(builder, layout, weights, depth, group) as (header, count):
        zero = constant(product.sums, 0)
        sums = [[cgutils.alloca_once_value(builder, zero) for _ in range(2)] for _ in range(rows)]
        with _each_span(builder, layout, weights, header, count) as steps:
            _emit_fetch(builder, layout, ahead, pace, fetched)
            for halves in steps:
                column = inputs.take(1)
                for row, row_sums in enumerate(sums):
                    word = builder.load(builder.gep(column, [_I64(row * STRIDE)]))
                    factor = builder.bitcast(emit_splat(builder, word), product.operand)
                    for half, total in zip(halves, row_sums, strict=True):
                        more = product.accumulate(builder, half, factor, builder.load(total))
                        builder.store(more, total)
        own = None if product is FLOATS else statistics.take(1 + layout.header.offsets)
        _emit_group_end(builder, layout, header, sums, own, places)


def _emit_unpack(builder: Any, layout: Layout, args: Any) -> None:
    w, buffer, depth, group, fetch = args
    first_ahead, pace = cgutils.unpack_tuple(builder, fetch)
    weights, rows, ahead = (_Cursor(builder, start) for start in (w, buffer, first_ahead))

    def store_rows(vectors: Iterator[Halves]) -> None:
        for halves in vectors:
            for half in halves:
                emit_store(builder, rows.take(LANES), builder.bitcast(half, VECTOR))

    with _each_group(builder, layout, weights, depth, group) as (header, count):
        store_rows(layout.header.read(builder, header))
        with _each_span(builder, layout, weights, header, count) as steps:
            _emit_fetch(builder, layout, ahead, pace, _SHARED_FETCH)
            store_rows(steps)


@primitive
def _tile(_: Any, number: Any, x: Any, w: Any, out: Any, depth: Any, group: Any, fetch: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        cases = range(len(_TILES))
        emit_switch(builder, args[0], cases, lambda n: _emit_tile(builder, *_TILES[n], args[1:]))
        return context.get_dummy_value()

    whole = types.int64
    return types.none(whole, x, w, out, whole, whole, fetch), emit


@primitive
def _unpack(_: Any, storage: Any, w: Any, buffer: Any, depth: Any, group: Any, fetch: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        cases = range(len(_PACKED))
        emit_switch(builder, args[0], cases, lambda n: _emit_unpack(builder, _PACKED[n], args[1:]))
        return context.get_dummy_value()

    return types.none(types.int64, w, buffer, types.int64, types.int64, fetch), emit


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
    first, tiles, unpacks = storage * _FEW_ROWS, (rows + _ROWS - 1) // _ROWS, rows > _FEW_ROWS
    steps, buffer, row = (depth + GROUP_STEP - 1) // GROUP_STEP, stack_words(_BUFFER_WORDS), 0
    pace = ahead[1] // ((tiles + unpacks) * steps) + 1
    if unpacks:
        _unpack(storage, w, buffer, depth, group, (ahead[0], pace))
        first, w = _FIRST_UNPACKED_TILE[storage], buffer
    for tile in range(tiles):
        count, fetch = (rows - row) // (tiles - tile), at(ahead[0], (tile + unpacks) * steps * pace)
        target = (at(out[0], row * out[1]), out[1])
        _tile(first + count - 1, at(x, row * STRIDE), w, target, depth, group, (fetch, pace))
        row += count
