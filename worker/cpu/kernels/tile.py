"""The inner loop for floats: a few rows times two vectors of columns, summed in registers.

Linear layers and both of attention's matmuls use this loop. Each output is summed in the same
order whatever the other rows are, so results are batch-invariant.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from endstop.worker.cpu.kernels.jit import Pointer, at, primitive, routine, variable
from endstop.worker.cpu.kernels.vectors import (
    LANES,
    VECTOR,
    emit_bfloat16_dot,
    emit_load,
    emit_load_fp8,
    emit_multiply_add,
    emit_splat,
    emit_store,
)
from endstop.worker.schedule.pages import PAGE

COLUMNS = 2 * LANES
LINE_WORDS = 16  # in a cache line
# The sums of a tile must fit in the vector registers: 32 with AVX-512, and 16 with AVX2.
_ROWS = 12 if LANES == 16 else 5

# The left operand is copied to a thread's workspace in slabs of BLOCK rows by SLAB floats. A
# constant stride spares the loop an instruction a row, and an odd number of cache lines spreads
# the rows over the cache's sets.
BLOCK = 64
SLAB = 512
STRIDE = SLAB + 16
SLAB_FLOATS = BLOCK * STRIDE

_I32, _I64 = ir.IntType(32), ir.IntType(64)


def workspace_floats(inputs: int) -> int:
    """The scratch memory that each thread needs, for attention and for a layer of `inputs`."""
    return (inputs // SLAB + 4) * SLAB_FLOATS


def _load_columns(builder: Any, dtype: Any, left: Any, right: Any) -> list[Any]:
    if dtype == types.uint32:
        # A word holds two bfloat16. Each is the top half of a float32, so widening is exact.
        words = emit_load(builder, left, _I32)
        low = builder.shl(words, words.type([16] * LANES))
        high = builder.and_(words, words.type([-0x10000] * LANES))
        return [builder.bitcast(low, VECTOR), builder.bitcast(high, VECTOR)]
    if dtype == types.uint16:  # float16
        return [builder.fpext(emit_load(builder, p, ir.HalfType()), VECTOR) for p in (left, right)]
    if dtype == types.uint8:
        return [emit_load_fp8(builder, p) for p in (left, right)]
    # With int32, each word is a pair of bfloat16 for two inputs, and is only moved as a float.
    return [emit_load(builder, p) for p in (left, right)]


def emit_prefetch(builder: Any, pointer: Any) -> None:
    kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _I32, _I32, _I32])
    prefetch = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    address = builder.bitcast(pointer, cgutils.voidptr_t)
    builder.call(prefetch, [address, _I32(0), _I32(2), _I32(1)])  # read, into L2, data


def emit_switch(builder: Any, number: Any, cases: range, emit_case: Callable[[int], None]) -> None:
    """Emit a specialised case for each value that `number` can have, and switch on it."""
    done = builder.append_basic_block()
    switch = builder.switch(number, done)
    for case in cases:
        builder.position_at_end(builder.append_basic_block())
        switch.add_case(case, builder.block)
        emit_case(case)
        builder.branch(done)
    builder.position_at_end(done)


class _Sums:
    """The registers of a tile, each with its place in the output."""

    def __init__(self, builder: Any, dtype: Any, rows: int, out: Any) -> None:
        self._builder, self._dtype, zero = builder, dtype, VECTOR([0.0] * LANES)
        target, stride = cgutils.unpack_tuple(builder, out)
        starts = [builder.gep(target, [builder.mul(stride, _I64(row))]) for row in range(rows)]
        self._places = [builder.gep(start, [_I64(lane)]) for start in starts for lane in (0, LANES)]
        self._sums = [cgutils.alloca_once_value(builder, zero) for _ in self._places]

    def step(self, column: Any, left: Any, right: Any) -> None:
        """Add the products of a column of a slab and a row of weights."""
        builder, halves = self._builder, _load_columns(self._builder, self._dtype, left, right)
        accumulate = emit_bfloat16_dot if self._dtype == types.int32 else emit_multiply_add
        for row in range(len(self._sums) // 2):
            factor = emit_splat(builder, builder.load(builder.gep(column, [_I64(row * STRIDE)])))
            for half, total in zip(halves, self._sums[2 * row :], strict=False):
                builder.store(accumulate(builder, factor, half, builder.load(total)), total)

    def add_output(self) -> None:
        builder = self._builder
        for total, place in zip(self._sums, self._places, strict=True):
            builder.store(builder.fadd(builder.load(total), emit_load(builder, place)), total)

    def store(self) -> None:
        for total, place in zip(self._sums, self._places, strict=True):
            emit_store(self._builder, place, self._builder.load(total))


def _emit_tile(builder: Any, dtype: Any, rows: int, args: Any) -> None:
    x, w, out, depth, add, ahead, start, pace = args
    left, right, stride = cgutils.unpack_tuple(builder, w)
    sums = _Sums(builder, dtype, rows, out)
    with cgutils.for_range(builder, depth) as loop:
        fetched = [builder.add(start, builder.mul(loop.index, pace))]
        for pointer in cgutils.unpack_tuple(builder, ahead):
            emit_prefetch(builder, builder.gep(pointer, fetched))
        offset = [builder.mul(loop.index, stride)]
        column = builder.gep(x, [loop.index])
        sums.step(column, builder.gep(left, offset), builder.gep(right, offset))
    with builder.if_then(add):
        sums.add_output()
    sums.store()


def _emit_paged_tile(builder: Any, dtype: Any, rows: int, args: Any) -> None:
    x, w, starts, out, depth = args
    sums = _Sums(builder, dtype, rows, out)
    sums.add_output()
    with cgutils.for_range_slice(builder, _I64(0), depth, _I64(PAGE)) as (start, page):
        rest = builder.sub(depth, start)
        count = builder.select(builder.icmp_signed("<", rest, _I64(PAGE)), rest, _I64(PAGE))
        first = builder.gep(w, [builder.load(builder.gep(starts, [page]))])
        columns = builder.gep(x, [start])
        with cgutils.for_range(builder, count) as loop:
            left = builder.gep(first, [builder.mul(loop.index, _I64(COLUMNS))])
            sums.step(builder.gep(columns, [loop.index]), left, builder.gep(left, [_I64(LANES)]))
    sums.store()


def _for_any_rows(emit_tile: Callable[..., None], dtype: Any) -> Callable[..., Any]:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        cases = range(1, _ROWS + 1)
        emit_switch(builder, args[0], cases, lambda rows: emit_tile(builder, dtype, rows, args[1:]))
        return context.get_dummy_value()

    return emit


@primitive
def _tile(
    _: Any,
    rows: Any,
    x: Any,
    w: Any,
    out: Any,
    depth: Any,
    add: Any,
    ahead: Any,
    start: Any,
    pace: Any,
) -> Any:
    whole = types.int64
    signature = types.none(whole, x, w, out, whole, types.boolean, ahead, whole, whole)
    return signature, _for_any_rows(_emit_tile, w[0].dtype)


@primitive
def _paged_tile(_: Any, rows: Any, x: Any, w: Any, starts: Any, out: Any, depth: Any) -> Any:
    signature = types.none(types.int64, x, w, starts, out, types.int64)
    return signature, _for_any_rows(_emit_paged_tile, w.dtype)


@routine
def multiply(
    x: Pointer,
    w: tuple[Pointer, Pointer, int],
    out: tuple[Pointer, int],
    rows: int,
    depth: int,
    add: bool,
    ahead: tuple[Pointer, ...],
) -> None:
    """Set `out[rows, COLUMNS]` to `x[rows, depth] @ w[depth, COLUMNS]`, or add that to it.

    `x` is a slab. `w` and `out` come with their row strides, and `w` has a pointer for each half
    of its columns. Each pointer of `ahead` starts as many rows of later weights, which are
    prefetched at an even pace so that memory reads overlap with arithmetic.
    """
    tiles = (rows + _ROWS - 1) // _ROWS
    pace = w[2] if tiles == 1 else (w[2] + tiles - 1) // tiles
    row = 0
    for tile in range(tiles):
        count = rows - row if tile == tiles - 1 else (rows - row) // (tiles - tile)
        target = (at(out[0], row * out[1]), out[1])
        _tile(count, at(x, row * STRIDE), w, target, depth, add, ahead, tile * depth * pace, pace)
        row += count


@routine
def multiply_pages(
    x: Pointer, w: Pointer, starts: Pointer, out: Pointer, rows: int, depth: int
) -> None:
    """Add `x[rows, depth] @ w[depth, COLUMNS]` to `out`, where both `x` and `out` are slabs.

    Each `PAGE` rows of `w` lie at one of `starts`. The sums go on from what `out` holds, so cutting
    `depth` into several calls changes no bit.
    """
    tiles, row = (rows + _ROWS - 1) // _ROWS, 0
    for tile in range(tiles):
        count = (rows - row) // (tiles - tile)
        target = (at(out, row * STRIDE), variable(STRIDE))
        _paged_tile(count, at(x, row * STRIDE), w, starts, target, depth)
        row += count
