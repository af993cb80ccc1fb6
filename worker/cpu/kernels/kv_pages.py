"""How keys and values lie in a page, and the two products that read them there.

A layer's share of a page has each KV head's keys as [head size, PAGE], so that one load holds one
dimension of a page's tokens. Then it has each head's values as [padded head size / COLUMNS, PAGE,
COLUMNS]. A number takes 4 bytes as float32, 2 as float16 or 1 as FP8. Offsets count numbers.
"""

from functools import cache
from typing import Any

import numpy as np
from numba import types

from endstop.worker.cpu.kernels.jit import (
    Pointer,
    Record,
    as_pointer,
    at,
    compile_apart,
    routine,
    variable,
)
from endstop.worker.cpu.kernels.matmul.matrix import padded
from endstop.worker.cpu.kernels.tile import COLUMNS, STRIDE, multiply, multiply_pages
from endstop.worker.cpu.kernels.vectors import LANES, float16_bits, fp8_bits
from endstop.worker.schedule.layout import KvShape
from endstop.worker.schedule.pages import PAGE

PAGES_AHEAD = 2 * COLUMNS // PAGE
"""How far ahead keys are prefetched."""


def layer_page_size(shape: KvShape) -> int:
    return PAGE * shape.kv_heads * (shape.head_size + padded(shape.head_size))


@routine
def _store(
    new: Pointer, count: int, scale: float, page: Pointer, start: int, step: int, item_size: int
) -> None:
    if item_size == 4:
        floats = at(as_pointer(page, np.float32), start)
        for index in range(count):
            floats[index * step] = new[index]
    elif item_size == 2:
        halves = at(as_pointer(page, np.uint16), start)
        for index in range(count):
            halves[index * step] = float16_bits(new[index])
    else:
        for index in range(count):
            page[start + index * step] = fp8_bits(new[index] / scale)


@routine
def store_token(kv: Pointer, op: Record, page: Pointer, offset: int) -> None:
    """Write one token's keys, and the values that follow them, to its place in a page."""
    size, item_size = op.size, op.item_size
    for head in range(op.kv_heads):
        start = op.keys + head * size * PAGE + offset
        _store(at(kv, head * size), size, op.key_scale, page, start, variable(PAGE), item_size)
        for column in range(0, size, COLUMNS):
            new, count = at(kv, (op.kv_heads + head) * size + column), min(COLUMNS, size - column)
            start = op.values + (head * op.value_width + column) * PAGE + offset * COLUMNS
            _store(new, count, op.value_scale, page, start, variable(1), item_size)


@routine
def _score_keys(
    queries: Pointer,
    scores: Pointer,
    stored: tuple[Pointer, Pointer, Pointer],
    rows: int,
    count: int,
    size: int,
) -> None:
    keys, values, starts = stored
    for position in range(0, count, COLUMNS):
        first, second = position // PAGE, (position + LANES) // PAGE
        w = (at(keys, starts[first]), at(keys, starts[second] + LANES % PAGE), variable(PAGE))
        target = (at(scores, position), variable(STRIDE))
        ahead = (at(keys, starts[first + PAGES_AHEAD]), at(values, starts[first]))
        if COLUMNS > PAGE:
            more = (at(keys, starts[second + PAGES_AHEAD]), at(values, starts[second]))
            multiply(queries, w, target, rows, size, variable(False), ahead + more)
        else:
            multiply(queries, w, target, rows, size, variable(False), ahead)


@routine
def _multiply_stored(
    x: Pointer, out: Pointer, pool: Pointer, starts: Pointer, sizes: tuple[int, ...], by_keys: int
) -> None:
    keys, values, rows, count, size = sizes
    if by_keys:
        _score_keys(x, out, (at(pool, keys), at(pool, values), starts), rows, count, size)
    else:
        for column in range(0, size, COLUMNS):
            w = at(pool, values + column * PAGE)
            multiply_pages(x, w, starts, at(out, column), rows, count)


def _multiply_kv(
    x: Pointer,
    out: Pointer,
    pool: Pointer,
    starts: Pointer,
    keys: int,
    values: int,
    rows: int,
    count: int,
    size: int,
    item_size: int,
    by_keys: int,
) -> None:
    """Set `out` to the queries' scores for `count` keys, or add the weighted values to it.

    `starts` has the offset of each page in the pool, and `PAGES_AHEAD` more. `keys` and `values`
    are one head's offsets in a page.
    """
    sizes = (keys, values, rows, count, size)
    if item_size == 4:
        _multiply_stored(x, out, as_pointer(pool, np.float32), starts, sizes, by_keys)
    elif item_size == 2:
        _multiply_stored(x, out, as_pointer(pool, np.uint16), starts, sizes, by_keys)
    else:
        _multiply_stored(x, out, pool, starts, sizes, by_keys)


@cache
def multiply_kv() -> Any:
    floats, pointers = (
        types.CPointer(types.float32),
        map(types.CPointer, (types.uint8, types.int64)),
    )
    return compile_apart(_multiply_kv, floats, floats, *pointers, *[types.int64] * 7)
