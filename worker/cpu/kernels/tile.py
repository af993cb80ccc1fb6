"""The inner loop for floats: a few rows times two vectors of columns, summed in registers.

Linear layers and both of attention's matmuls use this loop. Each output is summed in the same
order whatever the other rows are, so results are batch-invariant.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from endstop.worker.cpu.kernels.jit import Pointer, at, primitive, routine
from endstop.worker.cpu.kernels.vectors import (
    LANES,
    VECTOR,
    emit_bfloat16_dot,
    emit_load,
    emit_multiply_add,
    emit_splat,
    emit_store,
)

COLUMNS = 2 * LANES
LINE_WORDS = 16  # in a cache line
# The sums of a tile must fit in the vector registers: 32 with AVX-512, and 16 with AVX2.
_ROWS = 12 if LANES == 16 else 5

# The left operand is copied to a thread's workspace in slabs of BLOCK rows by SLAB floats. A
# constant stride spares the loop an instruction a row, and an odd number of cache lines spreads
# the rows over the cache's sets.
BLOCK = 48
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
    # With int32, each word is a pair of bfloat16 for two inputs, and is only moved as a float.
    return [emit_load(builder, p) for p in (left, right)]


def emit_prefetch(builder: Any, pointer: Any) -> None:
    kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _I32, _I32, _I32])
    prefetch = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    address = builder.bitcast(pointer, cgutils.voidptr_t)
    builder.call(prefetch, [address, _I32(0), _I32(2), _I32(1)])  # read, into L2, data


def emit_switch(builder: Any, number: Any, most: int, emit_case: Callable[[int], None]) -> None:
    """Emit a specialised case for each value of `number` from 1 to `most`, and switch on it."""
    done = builder.append_basic_block()
    switch = builder.switch(number, done)
    for case in range(1, most + 1):
        builder.position_at_end(builder.append_basic_block())
        switch.add_case(case, builder.block)
        emit_case(case)
        builder.branch(done)
    builder.position_at_end(done)


def _emit_tile(builder: Any, dtype: Any, rows: int, args: Any) -> None:
    x, w, out, depth, add, fetch = args
    left, right, stride = cgutils.unpack_tuple(builder, w)
    target, out_stride = cgutils.unpack_tuple(builder, out)
    *ahead, pace = cgutils.unpack_tuple(builder, fetch)
    zero = VECTOR([0.0] * LANES)
    accumulate = emit_bfloat16_dot if dtype == types.int32 else emit_multiply_add
    sums = [[cgutils.alloca_once_value(builder, zero) for _ in range(2)] for _ in range(rows)]

    with cgutils.for_range(builder, depth) as loop:
        offset = [builder.mul(loop.index, stride)]
        halves = _load_columns(
            builder, dtype, builder.gep(left, offset), builder.gep(right, offset)
        )
        # Both halves of a 16-bit row share a cache line.
        for pointer in ahead if dtype in (types.float32, types.int32) else ahead[:1]:
            emit_prefetch(builder, builder.gep(pointer, [builder.mul(loop.index, pace)]))
        column = builder.gep(x, [loop.index])
        for row, row_sums in enumerate(sums):
            factor = emit_splat(builder, builder.load(builder.gep(column, [_I64(row * STRIDE)])))
            for half, total in zip(halves, row_sums, strict=True):
                builder.store(accumulate(builder, factor, half, builder.load(total)), total)

    places = [
        (total, builder.gep(target, [builder.add(builder.mul(out_stride, _I64(row)), _I64(lane))]))
        for row, row_sums in enumerate(sums)
        for lane, total in zip((0, LANES), row_sums, strict=True)
    ]
    with builder.if_then(add):
        for total, place in places:
            builder.store(builder.fadd(builder.load(total), emit_load(builder, place)), total)
    for total, place in places:
        emit_store(builder, place, builder.load(total))


@primitive
def _tile(_: Any, rows: Any, x: Any, w: Any, out: Any, depth: Any, add: Any, fetch: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        emit_switch(
            builder, args[0], _ROWS, lambda count: _emit_tile(builder, w[0].dtype, count, args[1:])
        )
        return context.get_dummy_value()

    return types.none(types.int64, x, w, out, types.int64, types.boolean, fetch), emit


@routine
def multiply(
    x: Pointer,
    w: tuple[Pointer, Pointer, int],
    out: tuple[Pointer, int],
    rows: int,
    depth: int,
    add: bool,
    ahead: tuple[Pointer, Pointer],
) -> None:
    """Set `out[rows, COLUMNS]` to `x[rows, depth] @ w[depth, COLUMNS]`, or add that to it.

    `x` is a slab. `w` and `out` come with their row strides, and `w` has a pointer for each half
    of its columns. `ahead` is the next `w`, which is prefetched at an even pace so that memory
    reads overlap with arithmetic.
    """
    tiles = (rows + _ROWS - 1) // _ROWS
    pace = w[2] if tiles == 1 else (w[2] + tiles - 1) // tiles
    row = 0
    for tile in range(tiles):
        count = rows - row if tile == tiles - 1 else (rows - row) // (tiles - tile)
        target = (at(out[0], row * out[1]), out[1])
        fetch = (at(ahead[0], tile * depth * pace), at(ahead[1], tile * depth * pace), pace)
        _tile(count, at(x, row * STRIDE), w, target, depth, add, fetch)
        row += count
