"""What one thread does at a time: pack a panel, project a block of rows, or attend for one.

Each function takes a record that describes the whole job, the number of its own task, and its
thread's scratch memory. Addresses point to float32, and strides count floats.
"""

import math
from typing import Any

import numpy as np

from endstop.worker.cpu.kernels.jit import (
    Pointer,
    Record,
    as_pointer,
    at,
    primitive,
    record_type,
    routine,
    variable,
)
from endstop.worker.cpu.kernels.tile import COLUMNS, LINE_WORDS
from endstop.worker.cpu.kernels.vectors import (
    LANES,
    VECTOR,
    WORDS,
    Vector,
    lane_max,
    lane_sum,
    load,
    maximum,
    rounded,
    splat,
    store,
)
from endstop.worker.cpu.tower.product import BLOCK, CHUNK, PANEL_HEADER, multiply
from endstop.worker.cpu.tower.rounding import measure, round_panel, round_row

PACK = record_type(
    "x matrix_stride column_stride input_stride columns inputs"  # some matrices of one shape
    " bias out",  # `bias` may be 0
    "padding",  # the bias of each column that fills the last panel
)
PROJECT = record_type(
    "x rows block inputs"
    " norm"  # a LayerNorm's gains and then its biases, or 0
    " first first_panels second second_panels"  # A GELU and `second` follow, unless that is 0.
    " out out_stride"
    " residual width",  # rows of `width` to add to the outputs, or 0
    "epsilon",
)
ATTEND = record_type(
    "q head_stride row_stride rows block heads size"
    " group"  # the query heads for each head of keys
    " parts"  # the address of (keys, values, chunks of keys) for each part of up to KEYS keys
    " part_count out",
    "scale",
)
KEYS = 1024
SCORES_STRIDE = KEYS + LINE_WORDS

# From -0.5 to 0.5, this polynomial gives 2^x to about five digits. Its highest power comes first.
_SERIES = np.polynomial.Chebyshev.interpolate(np.exp2, 4, [-0.5, 0.5])
_TERMS = tuple(_SERIES.convert(kind=np.polynomial.Polynomial).coef[::-1].tolist())
_GELU_SLOPE = -2 * math.sqrt(2 / math.pi) * math.log2(math.e)


@primitive
def _power_of_two(_: Any, whole: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        # Adding 2^23 leaves the biased exponent in the low bits.
        biased = builder.bitcast(builder.fadd(args[0], VECTOR([2.0**23 + 127] * LANES)), WORDS)
        return builder.bitcast(builder.shl(biased, WORDS([23] * LANES)), VECTOR)

    return whole(whole), emit


@routine
def _exp2(x: Vector) -> Vector:
    """`x` must lie within 126 of 0, or be NaN. `vectors.exp` is more exact, and slower."""
    whole = rounded(x)
    rest, (a, b, c, d, e) = x - whole, _TERMS
    series = (((splat(a) * rest + splat(b)) * rest + splat(c)) * rest + splat(d)) * rest + splat(e)
    return series * _power_of_two(whole)


@routine
def _floats(address: int, offset: int) -> Pointer:
    return at(as_pointer(address, np.float32), offset)


def pack(job: Record, task: int, scratch: Pointer) -> None:
    """Gather a panel's floats in the scratch memory, padded with zeros, and then round them."""
    chunks, panels = (job.inputs + CHUNK - 1) // CHUNK, (job.columns + COLUMNS - 1) // COLUMNS
    matrix, first = task // panels, task % panels * COLUMNS
    x = _floats(job.x, matrix * job.matrix_stride + first * job.column_stride)
    columns, across, down = min(COLUMNS, job.columns - first), job.column_stride, job.input_stride
    for index in range(job.inputs * COLUMNS if columns == COLUMNS else 0, chunks * CHUNK * COLUMNS):
        scratch[index] = 0
    if across == 1 and columns == COLUMNS:
        for index in range(job.inputs):
            for lane in range(0, COLUMNS, LANES):
                store(at(scratch, index * COLUMNS + lane), load(at(x, index * down + lane)))
    else:
        for index in range(job.inputs):
            for column in range(columns):
                scratch[index * COLUMNS + column] = x[column * across + index * down]
    panel = _floats(job.out, task * (PANEL_HEADER + chunks * LANES * COLUMNS))
    round_panel(scratch, chunks, panel)
    for column in range(COLUMNS):
        if column >= columns:
            panel[COLUMNS + column] = job.padding
        else:
            panel[COLUMNS + column] = _floats(job.bias, first)[column] if job.bias else 0


@routine
def _copy_row(x: Pointer, count: int, row: Pointer) -> None:
    """The copy is padded with zeros to whole chunks."""
    whole = count // LANES * LANES
    for index in range(0, whole, LANES):
        store(at(row, index), load(at(x, index)))
    for index in range(whole, (count + CHUNK - 1) // CHUNK * CHUNK):
        row[index] = x[index] if index < count else 0


@routine
def _layer_norm(x: Pointer, count: int, norm: Pointer, epsilon: float) -> None:
    total = squares = np.float32(0)
    for index in range(count):
        total += x[index]
    mean = total / np.float32(count)
    for index in range(count):
        x[index] -= mean
        squares += x[index] * x[index]
    factor = np.float32(1 / math.sqrt(squares / count + epsilon))
    for index in range(count):
        x[index] = x[index] * factor * norm[index] + norm[count + index]


@routine
def _gelu(x: Pointer, count: int) -> None:
    """The tanh approximation is `x` times the sigmoid of a cubic."""
    for index in range(0, count, LANES):
        some = load(at(x, index))
        power = some * (splat(_GELU_SLOPE) + splat(_GELU_SLOPE * 0.044715) * (some * some))
        power = splat(0.0) - maximum(splat(-40.0), splat(0.0) - maximum(splat(-40.0), power))
        store(at(x, index), some / (splat(1.0) + _exp2(power)))


def project(job: Record, task: int, scratch: Pointer) -> None:
    """The scratch memory has BLOCK rows of floats, each as wide as any here, and then tiles."""
    top, chunks = task * job.block, (job.inputs + CHUNK - 1) // CHUNK
    rows, hidden = min(job.block, job.rows - top), job.first_panels if job.second else 0
    stride = max(chunks, hidden) * CHUNK + LINE_WORDS
    tiles, one = at(scratch, BLOCK * stride), np.float32(1)
    x, out = _floats(job.x, top * job.inputs), _floats(job.out, top * job.out_stride)
    for row in range(rows):
        _copy_row(at(x, row * job.inputs), job.inputs, scratch)
        if job.norm:
            _layer_norm(scratch, job.inputs, _floats(job.norm, variable(0)), job.epsilon)
        round_row(scratch, chunks, measure(scratch, chunks), one, tiles, row)
    matrix, panels = _floats(job.first, variable(0)), job.first_panels
    if job.second:
        multiply(tiles, rows, matrix, panels, chunks, scratch, stride)
        matrix, panels, chunks = _floats(job.second, variable(0)), job.second_panels, hidden
        for row in range(rows):
            own = at(scratch, row * stride)
            _gelu(own, chunks * CHUNK)
            round_row(own, chunks, measure(own, chunks), one, tiles, row)
    multiply(tiles, rows, matrix, panels, chunks, out, job.out_stride)
    for row in range(rows if job.residual else 0):
        total, more = at(out, row * job.out_stride), _floats(job.residual, (top + row) * job.width)
        for index in range(job.width):
            total[index] += more[index]


@routine
def _exponentiate(x: Pointer, chunks: int) -> tuple[float, float, float]:
    """Replace each score by 2^(score - highest). Return the highest, and their sum and squares."""
    highs = others = splat(-1e30)
    for chunk in range(chunks):
        highs = maximum(load(at(x, chunk * CHUNK)), highs)
        others = maximum(load(at(x, chunk * CHUNK + LANES)), others)
    highest = lane_max(maximum(highs, others))
    shift, floor, total, squares = splat(highest), splat(-40.0), splat(0.0), splat(0.0)
    for chunk in range(chunks):
        first, second = at(x, chunk * CHUNK), at(x, chunk * CHUNK + LANES)
        low = _exp2(maximum(floor, load(first) - shift))
        high = _exp2(maximum(floor, load(second) - shift))
        total, squares = total + (low + high), squares + (low * low + high * high)
        store(first, low)
        store(second, high)
    return highest, lane_sum(total), lane_sum(squares)


def attend(job: Record, task: int, scratch: Pointer) -> None:
    """Softmax is online: each part of the keys gives a weighted sum, which is merged into `out`."""
    size, chunks = job.size, (job.size + CHUNK - 1) // CHUNK
    blocks = (job.rows + job.block - 1) // job.block
    head, top = task // blocks, task % blocks * job.block
    rows, width, one = min(job.block, job.rows - top), chunks * CHUNK, np.float32(1)
    highests, totals, keeps = scratch, at(scratch, BLOCK), at(scratch, 2 * BLOCK)
    scores = at(scratch, 3 * BLOCK)
    weights = at(scores, BLOCK * SCORES_STRIDE)
    queries = at(weights, BLOCK * SCORES_STRIDE)
    sums = at(queries, BLOCK * (width + LINE_WORDS))
    gain = np.float32(job.scale * math.log2(math.e))
    q = _floats(job.q, head * job.head_stride + top * job.row_stride)
    out = _floats(job.out, (top * job.heads + head) * size)
    for row in range(rows):
        _copy_row(at(q, row * job.row_stride), size, scores)
        round_row(scores, chunks, measure(scores, chunks), gain, queries, row)
        highests[row], totals[row] = -np.inf, 0
        for index in range(0, width, LANES):
            store(at(sums, row * width + index), splat(0.0))

    for part in range(job.part_count):
        fields, shared = at(as_pointer(job.parts, np.int64), 3 * part), head // job.group
        depth = fields[2]
        keys = _floats(fields[0], shared * depth * (PANEL_HEADER + chunks * LANES * COLUMNS))
        values = _floats(fields[1], shared * chunks * (PANEL_HEADER + depth * LANES * COLUMNS))
        multiply(queries, rows, keys, depth, chunks, scores, variable(SCORES_STRIDE))
        for row in range(rows):
            own = at(scores, row * SCORES_STRIDE)
            highest, total, squares = _exponentiate(own, depth)
            overall = max(highest, highests[row])
            share, keeps[row] = np.exp2(highest - overall), np.exp2(highests[row] - overall)
            highests[row], totals[row] = overall, totals[row] * keeps[row] + total * share
            round_row(own, depth, (squares, one), share, weights, row)
        multiply(weights, rows, values, chunks, depth, scores, width)
        for row in range(rows):
            for index in range(row * width, (row + 1) * width, LANES):
                kept = load(at(sums, index)) * splat(keeps[row])
                store(at(sums, index), kept + load(at(scores, index)))

    for row in range(rows):
        target, factor = at(out, row * job.heads * size), one / totals[row]
        for index in range(size):
            target[index] = sums[row * width + index] * factor
