"""Paged attention for a ragged batch, which reads the KV pages in place.

A layer's share of a page is its keys as [KV heads, head size, PAGE], so that one load holds one
dimension of a page's tokens, and then its values as [KV heads, PAGE, padded head size].
"""

import math

import numba
import numpy as np

from endstop.worker.cpu.kernels.elementwise import inverse_rms
from endstop.worker.cpu.kernels.jit import (
    Floats,
    Pointer,
    Record,
    Records,
    at,
    kernel,
    record,
    record_type,
    routine,
    variable,
)
from endstop.worker.cpu.kernels.matrix import padded
from endstop.worker.cpu.kernels.tickets import next_ticket
from endstop.worker.cpu.kernels.tile import BLOCK, COLUMNS, SLAB, SLAB_FLOATS, STRIDE, multiply
from endstop.worker.cpu.kernels.vectors import (
    LANES,
    exp,
    lane_max,
    lane_sum,
    load,
    maximum,
    splat,
    store,
)
from endstop.worker.model.batch import Indices
from endstop.worker.schedule.layout import KvShape, StateLayout
from endstop.worker.schedule.pages import PAGE

_LOWEST = -1e30  # finite, so that a row with no visible key yet is rescaled by 1 and not NaN

ATTEND = record_type(
    "x out angles"  # columns of the arena
    " heads kv_heads size value_width window group keys values"  # the last two: offsets in a page
    " writes pairs growth_period"
    " gains has_norm sinks has_sinks",  # `gains` and `sinks` are offsets in the constants
    "scale softcap epsilon growth",
)


def layer_page_size(shape: KvShape) -> int:
    return PAGE * shape.kv_heads * (shape.head_size + padded(shape.head_size))


def attend_record(layout: StateLayout, layer: int, **fields: float) -> Records:
    kv_heads, size, window = layout.kv[layer]
    group, start = layout.locate(layer, layer_page_size)
    return record(
        ATTEND,
        kv_heads=kv_heads,
        size=size,
        value_width=padded(size),
        window=window,
        group=group,
        keys=start,
        values=start + PAGE * kv_heads * size,
        **fields,
    )


@routine
def qk_norm_and_rope(arena: Floats, op: Record, positions: Indices, constants: Floats) -> None:
    """Apply the QK norm and RoPE in place. The `angles` columns hold cosines and then sines."""
    size, pairs = op.size, op.pairs
    for token in range(len(positions)):
        row = at(arena, token * arena.shape[1])
        angles, growth = at(row, op.angles), np.float32(1)
        if op.growth:
            growth += op.growth * np.float32(math.log(1 + positions[token] // op.growth_period))
        for head in range(op.heads + op.kv_heads * op.writes):
            x = at(row, op.x + head * size)
            if op.has_norm:
                gains = at(constants, op.gains + (head >= op.heads) * size)
                scale = inverse_rms(x, size, op.epsilon)
                for index in range(size):
                    x[index] *= scale * gains[index]
            for index in range(pairs):
                a, b, cos, sin = x[index], x[pairs + index], angles[index], angles[pairs + index]
                x[index] = a * cos - b * sin
                x[pairs + index] = b * cos + a * sin
            if growth != 1 and head < op.heads:
                for index in range(size):
                    x[index] *= growth


@routine
def store_kv(kv: Floats, op: Record, slots: Pointer, pages: Floats) -> None:
    """Write a layer's new keys and values to their pages. A row of `kv` is keys, then values."""
    size = op.size
    for token in range(len(kv)):
        page, offset = divmod(slots[token], PAGE)
        start = at(pages, page * pages.shape[1])
        for head in range(op.kv_heads):
            new = at(kv, token * kv.shape[1] + head * size)
            key = at(start, op.keys + head * size * PAGE + offset)
            value = at(start, op.values + (head * PAGE + offset) * op.value_width)
            for index in range(size):
                key[index * PAGE] = new[index]
            for index in range(size):
                value[index] = new[op.kv_heads * size + index]


@kernel()
def write_kv(kv: Floats, ops: Records, slots: Indices, pages: Floats) -> None:
    store_kv(kv, ops[0], at(slots, ops[0].group * slots.shape[1]), pages)


@routine
def _cap(scores: Pointer, count: int, softcap: float) -> None:
    for index in range(0, count, LANES):
        doubled = exp(load(at(scores, index)) * splat(2 / softcap))
        store(at(scores, index), splat(softcap) * (doubled - splat(1.0)) / (doubled + splat(1.0)))


@routine
def _online_softmax(
    scores: Pointer, count: int, start: int, end: int, sums: Pointer, width: int
) -> None:
    """Turn one query's scores into weights, masking those outside `start` to `end`.

    `sums` holds the query's weighted values so far, then its total weight and its highest score.
    """
    for index in range(min(start, count)):
        scores[index] = -np.inf
    for index in range(max(end, 0), count):
        scores[index] = -np.inf
    before = highest = splat(sums[width + 1])
    for index in range(0, count, LANES):
        highest = maximum(load(at(scores, index)), highest)
    sums[width + 1] = lane_max(highest)
    highest = splat(sums[width + 1])
    total = splat(0.0)
    for index in range(0, count, LANES):
        weights = exp(load(at(scores, index)) - highest)
        store(at(scores, index), weights)
        total = total + weights
    rescale = exp(before - highest)
    for index in range(0, width, LANES):
        store(at(sums, index), load(at(sums, index)) * rescale)
    sums[width] = sums[width] * lane_max(rescale) + lane_sum(total)


@routine
def _attend_block(
    rows: int,
    visible: tuple[int, int],
    table: Pointer,
    head: int,
    op: Record,
    pages: Floats,
    work: Pointer,
) -> None:
    """Run a block of one sequence's queries over one KV head, a slab of the context at a time."""
    origin, first_row = visible  # row r is at position origin + (first_row + r) // group
    group, window, size, width = op.heads // op.kv_heads, op.window, op.size, op.value_width
    queries, scores, sums = work, at(work, SLAB_FLOATS), at(work, 2 * SLAB_FLOATS)
    oldest = max(0, origin + first_row // group + 1 - window)
    begin = oldest // COLUMNS * COLUMNS
    end = origin + (first_row + rows - 1) // group + 1

    def page_at(position: int) -> Pointer:
        # A page that has left the sliding window may belong to another sequence by now.
        return at(pages, table[min(max(position, oldest), end - 1) // PAGE] * pages.shape[1])

    def key_at(position: int) -> Pointer:
        return at(page_at(position), op.keys + head * size * PAGE + position % PAGE)

    def value_at(position: int) -> Pointer:
        return at(page_at(position), op.values + head * PAGE * width)

    while begin < end:
        stop = min(end, (begin // SLAB + 1) * SLAB)
        for position in range(begin, stop, COLUMNS):
            w = (key_at(position), key_at(position + LANES), variable(PAGE))
            if position + COLUMNS < stop:
                ahead = (key_at(position + COLUMNS), key_at(position + COLUMNS + LANES))
            else:
                ahead = (value_at(begin), value_at(begin + PAGE))
            target = (at(scores, position - begin), variable(STRIDE))
            multiply(queries, w, target, rows, size, variable(False), ahead)
        count = (stop - begin + LANES - 1) // LANES * LANES
        for row in range(rows):
            seen = origin + (first_row + row) // group + 1 - begin
            if op.softcap:
                _cap(at(scores, row * STRIDE), count, op.softcap)
            _online_softmax(
                at(scores, row * STRIDE), count, seen - window, seen, at(sums, row * STRIDE), width
            )
        for position in range(max(begin, oldest // PAGE * PAGE), stop, PAGE):
            page, later = value_at(position), value_at(position + 2 * PAGE)
            for column in range(0, width, COLUMNS):
                multiply(
                    at(scores, position - begin),
                    (at(page, column), at(page, column + LANES), width),
                    (at(sums, column), variable(STRIDE)),
                    rows,
                    min(PAGE, stop - position),
                    variable(True),
                    (at(later, column), at(later, column + LANES)),
                )
        begin = stop


@routine
def attend_share(
    qkv: Floats,
    ops: Records,
    spans: tuple[Indices, Indices, Indices],
    pages: Floats,
    constants: Floats,
    out: Floats,
    work: Pointer,
    counter: Pointer,
) -> None:
    op, (positions, bounds, tables) = ops[0], spans
    kv_heads, size, width, scale = op.kv_heads, op.size, op.value_width, op.scale
    group = op.heads // kv_heads
    # Each thread walks all the blocks, and runs those whose number it got from the shared counter.
    number, ticket = -1, next_ticket(counter)
    for span in range(len(bounds) - 1):
        top = bounds[span]
        span_rows = (bounds[span + 1] - top) * group
        for first_row in range(0, span_rows, BLOCK):
            rows = min(BLOCK, span_rows - first_row)
            for head in range(kv_heads):
                number += 1
                if number != ticket:
                    continue
                for row in range(rows):
                    token, member = divmod(first_row + row, group)
                    query = at(qkv, (top + token) * qkv.shape[1] + (head * group + member) * size)
                    staged, sums = at(work, row * STRIDE), at(work, 2 * SLAB_FLOATS + row * STRIDE)
                    for index in range(size):
                        staged[index] = query[index] * np.float32(scale)
                    for index in range(width + 1):
                        sums[index] = 0
                    sums[width + 1] = _LOWEST
                    if op.has_sinks:  # A sink is a first score, whose value is 0.
                        sums[width] = 1
                        sums[width + 1] = constants[op.sinks + head * group + member]
                table = at(tables, (op.group * tables.shape[1] + span) * tables.shape[2])
                _attend_block(rows, (positions[top], first_row), table, head, op, pages, work)
                for row in range(rows):
                    token, member = divmod(first_row + row, group)
                    result = at(out, (top + token) * out.shape[1] + (head * group + member) * size)
                    sums = at(work, 2 * SLAB_FLOATS + row * STRIDE)
                    share = np.float32(1) / sums[width]
                    for index in range(size):
                        result[index] = sums[index] * share
                ticket = next_ticket(counter)


@kernel(parallel=True)
def attend(
    queries: Floats,
    ops: Records,
    positions: Indices,
    bounds: Indices,
    tables: Indices,
    pages: Floats,
    constants: Floats,
    out: Floats,
    work: Floats,
) -> None:
    """Attend each query to the last `window` stored positions, its own included."""
    counter = np.empty(1, np.int64)
    counter[0] = 0
    for thread in numba.prange(len(work)):
        scratch = at(work, variable(thread) * work.shape[1])
        spans = (positions, bounds, tables)
        attend_share(queries, ops, spans, pages, constants, out, scratch, at(counter, 0))
