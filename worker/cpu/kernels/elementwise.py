"""Norms, gates and sums over rows of float32."""

import math

import numpy as np

from endstop.worker.cpu.kernels.jit import Floats, Pointer, Record, at, record_type, routine
from endstop.worker.cpu.kernels.vectors import LANES, Vector, exp, load, maximum, splat, store

Norm = tuple[Floats, float]  # an RMS norm's gains and epsilon

ELEMENTWISE = record_type(
    "x out width add gains gain_count"  # columns of the arena, and a run of the constants
    " gated broadcast",
    "epsilon scale keep slope cubic limit shift",
)
"""Describes an `RMSNorm`, a `Mix` or a `Gate`. A gate's `by` is in `x`, and its `x` in `out`."""


@routine
def inverse_rms(x: Pointer, count: int, epsilon: float) -> np.float32:
    total = np.float32(0)
    for index in range(count):
        total += x[index] * x[index]
    return np.float32(1 / math.sqrt(total / count + epsilon))


@routine
def times_sigmoid(x: Vector, of: Vector) -> Vector:
    return x / (splat(1.0) + exp(splat(0.0) - of))


@routine
def glu(gate: Vector, up: Vector, op: Record) -> Vector:
    """Compute `program.Glu`. NaNs survive, since `maximum` keeps one in its second argument."""
    zero, floor = splat(0.0), splat(-op.limit)
    gate = zero - maximum(floor, zero - gate)
    up = zero - maximum(floor, zero - maximum(floor, up))
    steepness = splat(op.slope) + splat(op.cubic) * gate * gate
    return times_sigmoid(gate, gate * steepness) * (up + splat(op.shift))


@routine
def rms_norm_rows(arena: Floats, op: Record, constants: Floats) -> None:
    gains, count = at(constants, op.gains), op.gain_count
    for row in range(len(arena)):
        for start in range(row * arena.shape[1], row * arena.shape[1] + op.width, count):
            x, out = at(arena, start + op.x), at(arena, start + op.out)
            scale = inverse_rms(x, count, op.epsilon)
            if op.add:
                for index in range(count):
                    out[index] += x[index] * scale * gains[index]
            else:
                for index in range(count):
                    out[index] = x[index] * scale * gains[index]


@routine
def mix_rows(arena: Floats, op: Record) -> None:
    scale, keep = op.scale, op.keep
    for row in range(len(arena)):
        x, out = at(arena, row * arena.shape[1] + op.x), at(arena, row * arena.shape[1] + op.out)
        for index in range(op.width):
            out[index] = scale * x[index] + (keep * out[index] if keep else np.float32(0))


@routine
def gate_rows(arena: Floats, op: Record, scratch: Pointer) -> None:
    whole = op.width // LANES * LANES
    for row in range(len(arena)):
        by, x = at(arena, row * arena.shape[1] + op.x), at(arena, row * arena.shape[1] + op.out)
        for index in range(0, op.width, LANES):
            gate, up = splat(by[0]) if op.broadcast else load(at(by, index)), load(at(x, index))
            result = glu(gate, up, op) if op.gated else times_sigmoid(up, gate)
            store(at(x, index) if index < whole else scratch, result)
        for index in range(whole, op.width):  # A whole vector would overrun the buffer.
            x[index] = scratch[index - whole]
