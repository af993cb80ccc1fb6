"""Rounds floats to the tiles and panels of `product.py`, with one scale for a row or a column.

A scale brings its vector's length to just under the square root of 2^31. By the Cauchy-Schwarz
inequality no dot product can then overflow, whatever outliers it has. A NaN or an infinity spoils
the scale, and so reaches every result that it should.
"""

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types

from endstop.worker.cpu.kernels.jit import Pointer, as_pointer, at, primitive, routine
from endstop.worker.cpu.kernels.tile import COLUMNS
from endstop.worker.cpu.kernels.vectors import (
    LANES,
    VECTOR,
    WORDS,
    Vector,
    emit_multiply_add,
    emit_pair_products,
    lane_max,
    lane_sum,
    load,
    maximum,
    splat,
    store,
)
from endstop.worker.cpu.tower.product import (
    CHUNK,
    PANEL_HEADER,
    ROWS,
    SHORTS,
    TILE_HEADER,
    WINOGRAD,
)

_LONGEST = math.isqrt(2**31)
_LARGEST = 2**14 - 1  # Winograd's product adds two integers in 16 bits.
_ROUNDER = 1.5 * 2**23  # Adding this to a float leaves the nearest integer in its low bits.
_TINY = 1e-30  # Squares start from this, which covers any that underflow.


@primitive
def _words(_: Any, low: Any, high: Any, factor: Any) -> Any:
    """Round two vectors times a factor, into the low and the high halves of words."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        rounder = VECTOR([_ROUNDER] * LANES)
        sums = (emit_multiply_add(builder, each, args[2], rounder) for each in args[:2])
        lows, highs = (builder.bitcast(each, WORDS) for each in sums)
        lows = builder.and_(lows, WORDS([0xFFFF] * LANES))
        return builder.bitcast(builder.or_(lows, builder.shl(highs, WORDS([16] * LANES))), VECTOR)

    return low(low, high, factor), emit


@primitive
def _add_products(_: Any, a: Any, b: Any, sums: Any) -> Any:
    """The vectors hold words and 32-bit sums. Only Winograd's product has a surplus to sum."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        if not WINOGRAD:
            return args[2]
        left, right, total = map(builder.bitcast, args, (SHORTS, SHORTS, WORDS))
        return builder.bitcast(emit_pair_products(builder, left, right, total), VECTOR)

    return sums(a, b, sums), emit


@primitive
def _odd_words(_: Any, words: Any) -> Any:
    """Move each odd word to the lane before it, and leave 0 in its place."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        pairs = ir.VectorType(ir.IntType(64), LANES // 2)
        moved = builder.lshr(builder.bitcast(args[0], pairs), pairs([32] * pairs.count))
        return builder.bitcast(moved, VECTOR)

    return words(words), emit


@primitive
def _word_sum(_: Any, words: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        total = builder.bitcast(args[0], WORDS)
        for step in (2**power for power in range(LANES.bit_length() - 1)):
            partners = WORDS([lane ^ step for lane in range(LANES)])
            total = builder.add(total, builder.shuffle_vector(total, total, partners))
        return builder.extract_element(total, WORDS.element(0))

    return types.int32(words), emit


@routine
def _size(x: Vector) -> Vector:
    return maximum(x, splat(0.0) - x)


@routine
def _scale(squares: float, largest: float, chunks: int) -> np.float32:
    # Rounding lengthens a vector by at most half the square root of its inputs.
    by_length = np.float32(math.sqrt(squares + _TINY) / (_LONGEST - math.sqrt(chunks * CHUNK)))
    by_largest = np.float32(largest / _LARGEST)
    return by_largest if by_largest > by_length else by_length


@routine
def measure(x: Pointer, chunks: int) -> tuple[float, float]:
    """Return a row's sum of squares, and its largest size."""
    squares = largest = splat(0.0)
    for chunk in range(chunks):
        low, high = load(at(x, chunk * CHUNK)), load(at(x, chunk * CHUNK + LANES))
        squares = squares + (low * low + high * high)
        largest = maximum(maximum(_size(low), _size(high)), largest)
    return lane_sum(squares), lane_max(largest)


@routine
def round_row(
    x: Pointer, chunks: int, measures: tuple[Any, Any], gain: Any, tiles: Pointer, row: int
) -> None:
    """Make `gain` times `x`, which is padded with zeros to whole chunks, a row of the tiles.

    `measures` is what `measure` returns for it.
    """
    tile = at(tiles, row // ROWS * (TILE_HEADER + chunks * ROWS * LANES))
    scale, place = _scale(measures[0], measures[1], chunks), row % ROWS
    factor, surplus = splat(np.float32(1) / scale), splat(0.0)
    target = at(tile, TILE_HEADER + place * LANES)
    for chunk in range(chunks):
        words = _words(load(at(x, chunk * CHUNK)), load(at(x, chunk * CHUNK + LANES)), factor)
        surplus = _add_products(words, _odd_words(words), surplus)
        store(at(target, chunk * ROWS * LANES), words)
    tile[place] = scale * gain
    as_pointer(tile, np.int32)[ROWS + place] = -_word_sum(surplus)


@routine
def round_panel(x: Pointer, chunks: int, panel: Pointer) -> None:
    """Make a panel of `x[chunks * CHUNK, COLUMNS]`, but for its biases."""
    for half in range(0, COLUMNS, LANES):
        scales, spare = at(panel, half), at(panel, 2 * COLUMNS + half)
        squares = largest = surplus = splat(0.0)
        for index in range(chunks * CHUNK):
            some = load(at(x, index * COLUMNS + half))
            squares, largest = squares + some * some, maximum(_size(some), largest)
        store(scales, squares)
        store(spare, largest)
        for lane in range(LANES):
            scales[lane] = _scale(scales[lane], spare[lane], chunks)
        factor = splat(1.0) / load(scales)
        for pair in range(chunks * LANES // 2):
            low = at(x, (2 * pair // LANES * CHUNK + 2 * pair % LANES) * COLUMNS + half)
            high = at(low, LANES * COLUMNS)
            first = _words(load(low), load(high), factor)
            second = _words(load(at(low, COLUMNS)), load(at(high, COLUMNS)), factor)
            surplus = _add_products(first, second, surplus)
            target = at(panel, PANEL_HEADER + 2 * pair * COLUMNS + half)
            store(target, first)
            store(at(target, COLUMNS), second)
        store(spare, surplus)
        for lane in range(LANES):
            as_pointer(spare, np.int32)[lane] = -as_pointer(spare, np.int32)[lane]
