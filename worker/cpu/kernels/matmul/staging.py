"""Copies a row of a linear layer's inputs into slabs, in the form that its inner loop reads.

Integer weights are multiplied by integer inputs, which is quicker than float32. Each row of inputs
is rounded with a scale for each group. Inputs normally get up to 16 bits, which lose no visible
accuracy even with outliers. They get 8 bits only with weights that were rounded to 4 bits at load,
whose own error is many times larger.
"""

import numpy as np

from endstop.worker.cpu.kernels.elementwise import Norm, inverse_rms
from endstop.worker.cpu.kernels.jit import Pointer, Record, as_pointer, at, routine
from endstop.worker.cpu.kernels.matmul.layouts import COARSE_GROUP
from endstop.worker.cpu.kernels.matmul.matrix import BFLOAT16_DOT
from endstop.worker.cpu.kernels.tile import SLAB, SLAB_FLOATS
from endstop.worker.cpu.kernels.vectors import (
    LANES,
    lane_max,
    lane_sum,
    load,
    maximum,
    rounded,
    splat,
    store_bytes,
    store_shorts,
)

STATISTICS = SLAB // 2
"""Where a staged row's integers are followed by each group's scale and sums."""


@routine
def _round_to_bytes(x: Pointer, count: int, slab: Pointer) -> None:
    for group in range(count // COARSE_GROUP):
        inputs, largest, total = at(x, group * COARSE_GROUP), splat(1e-30), splat(0.0)
        for index in range(0, COARSE_GROUP, LANES):
            some = load(at(inputs, index))
            largest = maximum(maximum(some, splat(0.0) - some), largest)
        most = lane_max(largest)
        scale, factor = most * np.float32(1 / 127), splat(np.float32(127) / most)
        for index in range(0, COARSE_GROUP, LANES):
            levels = rounded(load(at(inputs, index)) * factor)
            total = total + levels
            store_bytes(at(slab, group * COARSE_GROUP + index >> 2), levels)
        statistics = at(slab, STATISTICS + 2 * group)
        statistics[0], statistics[1] = scale, scale * lane_sum(total)


@routine
def _round_to_shorts(x: Pointer, count: int, matrix: Record, slab: Pointer) -> None:
    statistics, start = at(slab, STATISTICS), 0
    while start < count:
        stop, largest, sizes = min(start + matrix.group, count), splat(1e-30), splat(0.0)
        for index in range(start, stop, LANES):
            some = load(at(x, index))
            size = maximum(some, splat(0.0) - some)
            largest, sizes = maximum(size, largest), sizes + size
        scale = max(lane_max(largest) * np.float32(1 / 32767), lane_sum(sizes) / matrix.input_limit)
        factor, statistics[0] = splat(np.float32(1) / scale), scale
        while start < stop:
            end, total = min(start + matrix.summed, stop), splat(0.0)
            for index in range(start, end, LANES):
                levels = rounded(load(at(x, index)) * factor)
                total = total + levels
                store_shorts(at(slab, index >> 1), levels)
            start, statistics = end, at(statistics, 1)
            statistics[0] = scale * lane_sum(total)
        statistics = at(statistics, 1)


@routine
def stage(row: Pointer, norm: Norm, matrix: Record, slabs: Pointer, scratch: Pointer) -> None:
    """Copy a row of inputs into slabs: normalised, in the matrix's order, and rounded for it."""
    gain, epsilon = norm
    depth, integers = matrix.inputs, matrix.input_bits > 0
    rounds = integers or matrix.storage == BFLOAT16_DOT
    scale = inverse_rms(row, depth, epsilon) if len(gain) else np.float32(1)
    for start in range(0, depth, SLAB):
        slab, count = at(slabs, start // SLAB * SLAB_FLOATS), min(SLAB, depth - start)
        source, gains, target = at(row, start), at(gain, start), scratch if rounds else slab
        if matrix.order:
            order = at(as_pointer(matrix.order, np.int32), start)
            for index in range(count):
                column = order[index]
                target[index] = row[column] * (scale * at(gain, 0)[column] if len(gain) else scale)
        elif len(gain):
            for index in range(count):
                target[index] = source[index] * scale * gains[index]
        else:
            for index in range(count):
                target[index] = source[index]
        if matrix.storage >= 0:
            end = count + (-count & matrix.span - 1)
            for index in range(count, end):
                target[index] = 0
            # A NaN or an infinity among the inputs spoils their sum, and so reaches the logits.
            if matrix.input_bits == 8:
                _round_to_bytes(scratch, end, slab)
            elif integers:
                _round_to_shorts(scratch, end, matrix, slab)
        elif rounds:
            scratch[count] = 0
            bits, halves = as_pointer(scratch, np.uint32), as_pointer(slab, np.uint16)
            for index in range(count + count % 2):  # Round to nearest, ties to even.
                halves[index] = bits[index] + 0x7FFF + (bits[index] >> 16 & 1) >> 16
