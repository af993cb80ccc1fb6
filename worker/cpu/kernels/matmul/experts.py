"""A mixture of experts: tokens are sorted by expert, so each chosen expert is read once."""

import math

import numba
import numpy as np

from endstop.worker.cpu.kernels.elementwise import Norm
from endstop.worker.cpu.kernels.jit import (
    Floats,
    Pointer,
    Record,
    Records,
    at,
    kernel,
    record_type,
    routine,
    variable,
)
from endstop.worker.cpu.kernels.matmul.linear import Lora, linear_share
from endstop.worker.model.batch import Indices

EXPERTS = record_type(
    "x logits out width"  # columns of the arena
    " count matrices"  # each expert has two matrices, from this one on
    " top_k normalise sigmoid groups top_groups"
    " gains gain_count scales bias",  # offsets in the constants
    "epsilon",
)


@routine
def _best(keys: Pointer, start: int, stop: int) -> int:
    """Return the first argmax, which is a valid index even if the keys hold NaNs."""
    best = start
    for index in range(start, stop):
        if keys[index] > keys[best]:
            best = index
    return best


@routine
def _route(
    logits: Pointer,
    op: Record,
    constants: Floats,
    chosen: Pointer,
    weights: Pointer,
    scores: Pointer,
) -> None:
    count, keys, ranks = op.count, at(scores, op.count), at(scores, 2 * op.count)
    highest, total = logits[_best(logits, variable(0), count)], np.float32(0)
    for expert in range(count):
        logit = logits[expert]
        scores[expert] = 1 / (1 + math.exp(-logit)) if op.sigmoid else math.exp(logit - highest)
        keys[expert] = scores[expert] + constants[op.bias + expert]
        total += scores[expert]

    if op.top_groups < op.groups:
        size = count // op.groups
        for group in range(op.groups):
            first = _best(keys, group * size, (group + 1) * size)
            key, keys[first] = keys[first], -np.inf
            ranks[group] = -key - keys[_best(keys, group * size, (group + 1) * size)]
            keys[first] = key
        for _ in range(op.groups - op.top_groups):
            worst = _best(ranks, variable(0), op.groups)
            ranks[worst] = -np.inf
            for expert in range(worst * size, (worst + 1) * size):
                keys[expert] = -np.inf

    chosen_total = np.float32(1e-20)
    for rank in range(op.top_k):
        chosen[rank] = expert = _best(keys, variable(0), count)
        keys[expert] = -np.inf
        chosen_total += scores[expert]
    divisor = chosen_total if op.normalise else np.float32(1) if op.sigmoid else total
    for rank in range(op.top_k):
        weights[rank] = scores[chosen[rank]] / divisor * constants[op.scales + chosen[rank]]


@routine
def _share(
    x: Floats,
    norm: Norm,
    matrices: Records,
    ends: Indices,
    lora: Lora,
    out: Floats,
    work: Floats,
    thread: int,
) -> None:
    """Expert `e` has matrix `2 * e`, and the rows up to `ends[e]`."""
    start = 0
    for expert in range(len(ends)):
        stop = ends[expert]
        if stop > start:
            own = matrices[2 * expert : 2 * expert + 1]
            linear_share(
                x[start:stop], norm, own, lora, out[start:stop], variable(False), work, thread
            )
        start = stop


@kernel(parallel=True)
def _multiply(
    x: Floats, norm: Norm, matrices: Records, ends: Indices, lora: Lora, out: Floats, work: Floats
) -> None:
    (gain, epsilon), (runs, reduced) = norm, lora
    for thread in numba.prange(len(work)):
        _share(x, (gain, epsilon), matrices, ends, (runs, reduced), out, work, variable(thread))


@kernel()
def mix_experts(
    arena: Floats,
    ops: Records,
    matrices: Records,
    constants: Floats,
    pairs: tuple[Floats, Floats],
    lora: Lora,
    work: Floats,
) -> None:
    """`pairs` has a row per token and chosen expert: the input (later the result), and the GLU."""
    op, (wide, gated), stride = ops[0], pairs, arena.shape[1]
    top_k, count = op.top_k, len(arena) * op.top_k
    chosen, weights = np.empty(count, np.int64), np.empty(count, np.float32)
    for token in range(len(arena)):
        logits, first = at(arena, token * stride + op.logits), token * top_k
        _route(logits, op, constants, at(chosen, first), at(weights, first), at(work, 0))

    # This is a counting sort. `ends` holds each expert's next free row, and finally its end.
    ends, rows = np.zeros(op.count + 1, np.int64), np.empty(count, np.int64)
    for pair in range(count):
        ends[chosen[pair] + 1] += 1
    for expert in range(op.count):
        ends[expert + 1] += ends[expert]
    for pair in range(count):
        rows[pair] = ends[chosen[pair]]
        ends[chosen[pair]] += 1
        x, target = at(arena, pair // top_k * stride + op.x), at(wide, rows[pair] * wide.shape[1])
        for index in range(op.width):
            target[index] = x[index]

    norm = (constants[op.gains : op.gains + op.gain_count], np.float64(op.epsilon))
    _multiply(wide, norm, matrices[op.matrices :], ends[:-1], lora, gated, work)
    _multiply(gated, (constants[:0], 0.0), matrices[op.matrices + 1 :], ends[:-1], lora, wide, work)
    for pair in range(count):
        out = at(arena, pair // top_k * stride + op.out)
        result = at(wide, rows[pair] * wide.shape[1])
        for index in range(op.width):
            out[index] += weights[pair] * result[index]
