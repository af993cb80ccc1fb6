"""RoPE, and the QK norm that comes before it."""

import math

import numpy as np

from endstop.worker.cpu.kernels.elementwise import inverse_rms
from endstop.worker.cpu.kernels.jit import Floats, Record, at, routine
from endstop.worker.model.batch import Indices


@routine
def write_angles(arena: Floats, op: Record, positions: Indices, constants: Floats) -> None:
    """`positions` has a column for each axis of M-RoPE, or a single one that every pair follows."""
    has_axes = op.has_axes != 0 and positions.shape[1] > 1
    for token in range(len(positions)):
        out = at(arena, token * arena.shape[1] + op.out)
        for pair in range(op.pairs):
            position = positions[token, int(constants[op.axes + pair]) if has_axes else 0]
            # The product is rounded to float32, as it is in training.
            angle = np.float64(np.float32(position) * constants[op.frequencies + pair])
            out[pair] = op.scaling * math.cos(angle)
            out[op.pairs + pair] = op.scaling * math.sin(angle)


@routine
def qk_norm_and_rope(arena: Floats, op: Record, positions: Indices, constants: Floats) -> None:
    """Apply the QK norm and RoPE in place. The `angles` columns hold cosines and then sines."""
    size, pairs = op.size, op.pairs
    for token in range(len(positions)):
        row = at(arena, token * arena.shape[1])
        angles, growth = at(row, op.angles), np.float32(1)
        if op.growth:
            growth += op.growth * np.float32(math.log(1 + positions[token, 0] // op.growth_period))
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
