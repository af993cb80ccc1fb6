"""Paged attention for a ragged batch, which reads the KV pages in place.

A task is a block of rows and one KV head, and a row is one query head of one token. Sequences that
begin with the same pages share a block, so those pages are read once for all of them. Each row's
sums are taken in the same order either way, so sharing changes no bit.
"""

import numba
import numpy as np
from numpy.typing import NDArray

from endstop.worker.cpu.kernels.jit import (
    Floats,
    Pointer,
    Record,
    Records,
    as_pointer,
    at,
    call,
    kernel,
    record,
    record_type,
    routine,
    variable,
)
from endstop.worker.cpu.kernels.kv_pages import (
    PAGES_AHEAD,
    layer_page_size,
    multiply_kv,
    store_token,
)
from endstop.worker.cpu.kernels.matmul.matrix import padded
from endstop.worker.cpu.kernels.tickets import next_ticket
from endstop.worker.cpu.kernels.tile import BLOCK, COLUMNS, SLAB, SLAB_FLOATS, STRIDE
from endstop.worker.cpu.kernels.vectors import (
    FP8_FACTOR,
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
from endstop.worker.schedule.layout import StateLayout
from endstop.worker.schedule.pages import PAGE

Pages = NDArray[np.uint8]
Spans = tuple[Indices, Indices, Indices, Indices, Indices]
"""A batch's positions, `last_seen`, bounds and padded tables, and its `modules.shared_prefixes`."""

_LOWEST = -1e30  # finite, so that a row with no visible key yet is rescaled by 1 and not NaN
_TASKS_PER_THREAD = 3  # Sequences share a block only as far as that leaves this many tasks.
_LEAST_SHARED = 2 * COLUMNS
# A thread's workspace has a slab each for the queries, the scores and the sums, and then integers.
_PAGE_STARTS = 3 * SLAB_FLOATS
_ROW_TABLES = _PAGE_STARTS + SLAB

ATTEND = record_type(
    "x out angles"  # columns of the arena
    " heads kv_heads size value_width window group keys values"  # the last two: offsets in a page
    " item_size multiply"  # `multiply` is the address of `kv_pages.multiply_kv`
    " writes bidirectional pairs growth_period"
    " gains has_norm sinks has_sinks",  # `gains` and `sinks` are offsets in the constants
    "scale softcap epsilon growth key_scale value_scale",
)


def attend_record(layout: StateLayout, item_size: int, layer: int, **fields: float) -> Records:
    kv_heads, size, window = layout.kv[layer]
    group, start = layout.locate(layer, layer_page_size)
    key_scale, value_scale = layout.scales_of(layer)
    return record(
        ATTEND,
        kv_heads=kv_heads,
        size=size,
        value_width=padded(size),
        window=window,
        group=group,
        keys=start,
        values=start + PAGE * kv_heads * size,
        item_size=item_size,
        multiply=multiply_kv().address,
        key_scale=key_scale,
        value_scale=value_scale,
        **fields,
    )


@routine
def store_kv(kv: Floats, op: Record, slots: Pointer, pages: Pages) -> None:
    """Write a layer's new keys and values to their pages. A row of `kv` is keys, then values."""
    for token in range(len(kv)):
        page, offset = divmod(slots[token], PAGE)
        store_token(at(kv, token * kv.shape[1]), op, at(pages, page * pages.shape[1]), offset)


@kernel()
def write_kv(kv: Floats, ops: Records, slots: Indices, pages: Pages) -> None:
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


# A block's rows come in pieces, one for each sequence. These are a piece's fields: where its page
# table starts, its first row and its number of rows, the first position that any of its rows sees,
# and the position after the last.
_TABLE, _ROW, _ROWS, _OLDEST, _END, _PIECE = range(6)


@routine
def _multiply_piece(
    piece: Pointer,
    positions: tuple[int, int, int],
    head: int,
    op: Record,
    cache: tuple[Indices, Pages],
    work: Pointer,
    by_keys: bool,
) -> None:
    """Do one of the two products for a piece's rows, between two positions of the slab's."""
    (begin, earliest, stop), oldest, end = positions, piece[_OLDEST], piece[_END]
    start = earliest if by_keys else max(earliest, oldest // PAGE * PAGE)
    count = min(stop, end) - start
    if count <= 0:
        return
    table, pages, top = at(cache[0], piece[_TABLE]), cache[1], piece[_ROW] * STRIDE
    starts = as_pointer(at(work, _PAGE_STARTS), np.int64)
    page_size, first, last = pages.shape[1] // op.item_size, oldest // PAGE, (end - 1) // PAGE
    for index in range((count + COLUMNS) // PAGE + PAGES_AHEAD + 1):
        # A page that has left the sliding window may belong to another sequence by now.
        starts[index] = table[min(max(start // PAGE + index, first), last)] * page_size
    scores = at(work, SLAB_FLOATS + top + start - begin)
    x, out = (at(work, top), scores) if by_keys else (scores, at(work, 2 * SLAB_FLOATS + top))
    keys, values = op.keys + head * op.size * PAGE, op.values + head * op.value_width * PAGE
    sizes = (keys, values, piece[_ROWS], count, op.size, op.item_size, np.int64(by_keys))
    call(op.multiply, (x, out, at(pages, 0), starts, *sizes))


@routine
def _attend_block(
    pieces: Pointer,
    count: int,
    visible: tuple[Pointer, Pointer],
    head: int,
    op: Record,
    cache: tuple[Indices, Pages],
    work: Pointer,
) -> None:
    """Run a block over one KV head, a slab of the context at a time.

    The first piece has all the rows, and ends where their shared prefix does. `count` more follow.
    `visible` has the first position that each row sees, and the one after its last.
    """
    starts, ends = visible
    shared, begin, end = pieces[_END], pieces[_OLDEST] // COLUMNS * COLUMNS, 0
    for index in range(1, count + 1):
        end = max(end, pieces[index * _PIECE + _END])
    while begin < end:
        stop = min(end, (begin // SLAB + 1) * SLAB)
        for phase in range(2):  # The keys and the softmax come first, and then the values.
            for index in range(count + 1):
                piece, start = at(pieces, index * _PIECE), max(begin, shared if index else 0)
                _multiply_piece(piece, (begin, start, stop), head, op, cache, work, phase == 0)
            for row in range(0 if phase else pieces[_ROWS]):
                scores = at(work, SLAB_FLOATS + row * STRIDE)
                size = (stop - begin + LANES - 1) // LANES * LANES
                if op.softcap:
                    _cap(scores, size, op.softcap)
                first, seen, sums = starts[row] - begin, ends[row] - begin, at(scores, SLAB_FLOATS)
                _online_softmax(scores, size, first, seen, sums, op.value_width)
        begin = stop


@routine
def _run_block(
    members: Indices,
    first_row: int,
    head: int,
    op: Record,
    spans: Spans,
    buffers: tuple[Floats, Floats, Floats],
    pages: Pages,
    work: Pointer,
) -> None:
    """Attend the rows of these spans, or up to BLOCK rows of a single one, from `first_row` on."""
    (positions, last_seen, bounds, tables, _), (qkv, out, constants) = spans, buffers
    group, size, width, rows = op.heads // op.kv_heads, op.size, op.value_width, 0
    starts = as_pointer(at(work, _ROW_TABLES), np.int64)
    ends, tokens, heads = at(starts, BLOCK), at(starts, 2 * BLOCK), at(starts, 3 * BLOCK)
    pieces = at(starts, 4 * BLOCK)
    shared = 0 if len(members) == 1 else op.window
    for index in range(len(members)):
        span, piece = members[index, 0], at(pieces, (index + 1) * _PIECE)
        piece[_TABLE] = (op.group * tables.shape[1] + span) * tables.shape[2]
        piece[_ROW] = rows
        piece[_ROWS] = min((bounds[span + 1] - bounds[span]) * group - first_row, BLOCK)
        for row in range(first_row, first_row + piece[_ROWS]):
            tokens[rows], heads[rows] = bounds[span] + row // group, head * group + row % group
            position = positions[tokens[rows]]
            starts[rows] = max(position + 1 - op.window, 0)
            ends[rows] = (last_seen[tokens[rows]] if op.bidirectional else position) + 1
            rows += 1
        piece[_OLDEST], piece[_END] = starts[piece[_ROW]], ends[rows - 1]
        shared = min(shared, members[index, 1]) if index else shared
    pieces[_TABLE], pieces[_OLDEST] = pieces[_PIECE + _TABLE], pieces[_PIECE + _OLDEST]
    pieces[_ROW], pieces[_ROWS], pieces[_END] = 0, rows, shared

    is_fp8, one = op.item_size == 1, np.float32(1)
    scale = op.scale * (np.float32(FP8_FACTOR) * op.key_scale if is_fp8 else one)
    for row in range(rows):
        query = at(qkv, tokens[row] * qkv.shape[1] + heads[row] * size)
        staged, sums = at(work, row * STRIDE), at(work, 2 * SLAB_FLOATS + row * STRIDE)
        for index in range(size):
            staged[index] = query[index] * scale
        for index in range(width + 1):
            sums[index] = 0
        sums[width + 1] = _LOWEST
        if op.has_sinks:  # A sink is a first score, whose value is 0.
            sums[width], sums[width + 1] = 1, constants[op.sinks + heads[row]]
    _attend_block(pieces, len(members), (starts, ends), head, op, (tables, pages), work)
    scale = np.float32(FP8_FACTOR) * op.value_scale if is_fp8 else one
    for row in range(rows):
        result = at(out, tokens[row] * out.shape[1] + heads[row] * size)
        sums = at(work, 2 * SLAB_FLOATS + row * STRIDE)
        share = scale / sums[width]
        for index in range(size):
            result[index] = sums[index] * share


@routine
def attend_share(
    qkv: Floats,
    ops: Records,
    spans: Spans,
    pages: Pages,
    constants: Floats,
    out: Floats,
    work: Pointer,
    counter: Pointer,
    threads: int,
) -> None:
    op, (positions, _, bounds, _, orders) = ops[0], spans
    order, group = orders[op.group], op.heads // op.kv_heads
    most_rows = min(len(positions) * op.heads // (_TASKS_PER_THREAD * threads), BLOCK)
    # Each thread walks all the tasks, and runs those whose number it got from the shared counter.
    number, ticket, first = -1, next_ticket(counter), 0
    while first < len(order):
        stop, rows, shared, last = first, 0, _LEAST_SHARED, 0
        while stop < len(order):
            top, end = bounds[order[stop, 0]], bounds[order[stop, 0] + 1]
            # A span joins only if it doesn't cost the others much of what they share.
            if stop > first and (order[stop, 1] < shared or rows + (end - top) * group > most_rows):
                break
            if stop > first and max(positions[end - 1], positions[last]) >= op.window:
                break
            shared = max(shared, order[stop, 1] // 2) if stop > first else shared
            stop, rows, last = stop + 1, rows + (end - top) * group, end - 1
        for first_row in range(0, rows, BLOCK):
            for head in range(op.kv_heads):
                number += 1
                if number == ticket:
                    buffers = (qkv, out, constants)
                    _run_block(order[first:stop], first_row, head, op, spans, buffers, pages, work)
                    ticket = next_ticket(counter)
        first = stop


@kernel(parallel=True)
def attend(
    queries: Floats,
    ops: Records,
    spans: Spans,
    pages: Pages,
    constants: Floats,
    out: Floats,
    work: Floats,
) -> None:
    """Attend each query to the last `window` stored positions, its own included.

    In a bidirectional layer it also attends to the later ones, up to its `last_seen`.
    """
    (positions, last_seen, bounds, tables, orders), counter = spans, np.empty(1, np.int64)
    counter[0] = 0
    for thread in numba.prange(len(work)):
        scratch, own = (
            at(work, variable(thread) * work.shape[1]),
            (positions, last_seen, bounds, tables, orders),
        )
        attend_share(queries, ops, own, pages, constants, out, scratch, at(counter, 0), len(work))
