"""The product of two matrices of 16-bit integers, which linear layers and attention both use.

The left matrix is a list of tiles of ROWS rows, and the right one a list of panels of COLUMNS
columns. Each starts with a header, and goes on in chunks of CHUNK inputs. In a chunk, the 32-bit
word `i` of a row or column holds inputs `i` and `i + LANES`. `rounding.py` writes both.

Without VNNI the loop uses Winograd's inner product. For words `a`, `b` of a row and `v`, `w` of a
column, `(a + w) . (b + v)` is `a . v + b . w`, plus `a . b + v . w`. The headers have the sums of
those two surplus terms. This turns half of the multiplications into additions, which more of a
core's ports can run. Sums wrap around, so the result is exact whenever it fits in 32 bits.
"""

from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils

from endstop.worker.cpu.kernels.jit import Pointer, at, primitive, routine
from endstop.worker.cpu.kernels.tile import COLUMNS, LINE_WORDS, emit_prefetch
from endstop.worker.cpu.kernels.vectors import (
    HAS_AVX2,
    HAS_VNNI,
    LANES,
    VECTOR,
    WORDS,
    emit_load,
    emit_multiply_add,
    emit_pair_products,
    emit_splat,
    emit_store,
)

WINOGRAD = not HAS_VNNI
ROWS = LANES // 2
CHUNK = COLUMNS
"""A product's outputs are padded as the next product's inputs must be."""
BLOCK = 64
"""The most rows that a thread multiplies at once. They stay in its L2 cache."""
TILE_HEADER = LINE_WORDS
"""Each row's scale, and then each row's surplus."""
PANEL_HEADER = 3 * COLUMNS
"""Each column's scale, then each one's bias, and then each one's surplus."""
SHORTS = ir.VectorType(ir.IntType(16), 2 * LANES)

_FETCHERS = 32 // ROWS  # This many tiles share out the prefetches of the next panel.
_FETCHED_WORDS = LANES * COLUMNS // _FETCHERS
_I64 = ir.IntType(64)


def chunks_of(inputs: int) -> int:
    return -(-inputs // CHUNK)


def tile_words(chunks: int) -> int:
    return TILE_HEADER + chunks * ROWS * LANES


def panel_words(chunks: int) -> int:
    return PANEL_HEADER + chunks * LANES * COLUMNS


def _in_step(builder: Any, values: list[Any]) -> list[Any]:
    """Make LLVM emit all these values before any that follow, since its own order is slower."""
    if not HAS_AVX2:
        return values
    kinds, count = [value.type for value in values], len(values)
    registers = ",".join(["=v"] * count + list(map(str, range(count))))
    held = builder.asm(
        ir.FunctionType(ir.LiteralStructType(kinds), kinds), "", registers, values, True
    )
    return [builder.extract_value(held, index) for index in range(count)]


def _emit_vnni(builder: Any, a: Any, b: Any, sums: Any) -> Any:
    """For Intel's CPUs, LLVM would split the intrinsic into a multiplication and an addition."""
    binding.initialize_native_asmparser()
    kind = ir.FunctionType(WORDS, [SHORTS, SHORTS, WORDS])
    return builder.asm(kind, "vpdpwssd $1, $2, $0", "=v,v,v,0", [a, b, sums], False)


def _emit_step(builder: Any, a: Any, b: Any, vs: list[Any], ws: list[Any], sums: Any) -> list[Any]:
    """Multiply two words of a row by those of each half of the columns."""
    if not WINOGRAD:
        halves = zip(vs, ws, sums, strict=True)
        return [_emit_vnni(builder, b, w, _emit_vnni(builder, a, v, each)) for v, w, each in halves]
    terms = _in_step(
        builder,
        [builder.add(*pair) for v, w in zip(vs, ws, strict=True) for pair in ((a, w), (b, v))],
    )
    zero = WORDS([0] * LANES)
    products = [emit_pair_products(builder, terms[i], terms[i + 1], zero) for i in (0, 2)]
    return _in_step(builder, list(map(builder.add, sums, _in_step(builder, products))))


def _emit_tile(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    tile, panel, chunks, out, stride, ahead = args

    def past(pointer: Any, words: int, times: Any = None) -> Any:
        return builder.gep(pointer, [builder.mul(times, _I64(words)) if times else _I64(words)])

    def of_row(pointer: Any, word: int, kind: Any) -> Any:
        return builder.bitcast(emit_splat(builder, builder.load(past(pointer, word))), kind)

    def of_columns(pointer: Any, row: int, kind: Any) -> list[Any]:
        places = (past(pointer, row * COLUMNS + lane) for lane in (0, LANES))
        return [builder.bitcast(emit_load(builder, place), kind) for place in places]

    sums = []
    for row in range(ROWS):
        own = of_row(tile, ROWS + row, WORDS)
        starts = [builder.add(own, half) for half in of_columns(panel, 2, WORDS)]
        sums.append([cgutils.alloca_once_value(builder, start) for start in starts])

    with cgutils.for_range(builder, chunks) as loop:
        for line in range(0, _FETCHED_WORDS, LINE_WORDS):
            emit_prefetch(builder, past(past(ahead, _FETCHED_WORDS, loop.index), line))
        left = past(past(tile, TILE_HEADER), ROWS * LANES, loop.index)
        right = past(past(panel, PANEL_HEADER), LANES * COLUMNS, loop.index)
        for word in range(0, LANES, 2):
            firsts, seconds = (of_columns(right, word + each, SHORTS) for each in (0, 1))
            for row, totals in enumerate(sums):
                a, b = (of_row(left, row * LANES + word + each, SHORTS) for each in (0, 1))
                sums_now = _emit_step(builder, a, b, firsts, seconds, map(builder.load, totals))
                for value, total in zip(sums_now, totals, strict=True):
                    builder.store(value, total)

    scales, biases = of_columns(panel, 0, VECTOR), of_columns(panel, 1, VECTOR)
    for row, totals in enumerate(sums):
        own, target = of_row(tile, row, VECTOR), past(out, row, stride)
        for half, total in enumerate(totals):
            scaled = builder.fmul(builder.sitofp(builder.load(total), VECTOR), scales[half])
            result = emit_multiply_add(builder, scaled, own, biases[half])
            emit_store(builder, past(target, half * LANES), result)
    return context.get_dummy_value()


@primitive
def _tile(_: Any, tile: Any, panel: Any, chunks: Any, out: Any, stride: Any, ahead: Any) -> Any:
    return types.none(tile, panel, types.int64, out, types.int64, ahead), _emit_tile


@routine
def multiply(
    tiles: Pointer, rows: int, panels: Pointer, count: int, chunks: int, out: Pointer, stride: int
) -> None:
    """Write the product with `count` panels to `out`, which must hold whole tiles and panels."""
    each_tile = TILE_HEADER + chunks * ROWS * LANES
    each_panel = PANEL_HEADER + chunks * LANES * COLUMNS
    for index in range(count):
        panel = at(panels, index * each_panel)
        for tile in range((rows + ROWS - 1) // ROWS):
            target = at(out, tile * ROWS * stride + index * COLUMNS)
            ahead = at(panel, each_panel + tile % _FETCHERS * chunks * _FETCHED_WORDS)
            _tile(at(tiles, tile * each_tile), panel, chunks, target, stride, ahead)
