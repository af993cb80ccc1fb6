"""Runs a whole program in one compiled call.

One call replaces a thousand small torch calls, each of which would contend for the GIL. All the
buffers lie side by side in one arena with a row for each token, and all the small tensors in one
array of constants, so an operation is a record of offsets.

Each step of the program is split into one task for each thread. While a thread waits for the
previous step, it prefetches its own task's weights, so memory stays busy. A thread claims a task
only once the task can run, and then takes any that are unclaimed. A waiting thread that the OS
deschedules therefore blocks no other.
"""

from typing import NamedTuple

import numba
import numpy as np

from endstop.worker.cpu.kernels.attention import (
    ATTEND,
    Pages,
    attend_share,
    store_kv,
)
from endstop.worker.cpu.kernels.delta_net import DELTA_NET, delta_net_share
from endstop.worker.cpu.kernels.elementwise import ELEMENTWISE, gate_rows, mix_rows, rms_norm_rows
from endstop.worker.cpu.kernels.jit import (
    Floats,
    Pointer,
    Records,
    as_pointer,
    at,
    from_column,
    kernel,
    record_type,
    routine,
    variable,
)
from endstop.worker.cpu.kernels.matmul.experts import EXPERTS, mix_experts
from endstop.worker.cpu.kernels.matmul.linear import Lora, linear_share, reduce_share, share_of
from endstop.worker.cpu.kernels.rope import qk_norm_and_rope, write_angles
from endstop.worker.cpu.kernels.tickets import claim, next_ticket, wait_for
from endstop.worker.model.batch import Indices

LINEAR = record_type("x out matrices matrix_count add gains gain_count", "epsilon")
ANGLES = record_type("out frequencies pairs axes has_axes", "scaling")


class Operations(NamedTuple):
    """The records of each kind. A step of a program names one by its field's number here."""

    reduce: Records = np.empty(0, LINEAR)
    """LoRA's shrink, `x @ down.T`, which runs before its `linear`."""
    linear: Records = np.empty(0, LINEAR)
    rms_norm: Records = np.empty(0, ELEMENTWISE)
    gate: Records = np.empty(0, ELEMENTWISE)
    mix: Records = np.empty(0, ELEMENTWISE)
    angles: Records = np.empty(0, ANGLES)
    rope: Records = np.empty(0, ATTEND)
    """The QK norm, RoPE and the KV cache write, which run before each `attend`."""
    attend: Records = np.empty(0, ATTEND)
    delta_net: Records = np.empty(0, DELTA_NET)
    experts: Records = np.empty(0, EXPERTS)


_REDUCE, _LINEAR, _RMS_NORM, _GATE, _MIX, _ANGLES, _ROPE, _ATTEND, _DELTA_NET, _EXPERTS = range(10)
_FETCHED_WORDS = 2**16  # half of a small L2 cache
_LINE = 8  # Counters are this many entries apart, so that each has a cache line to itself.


class Executable(NamedTuple):
    steps: Indices  # [steps, 2]: the kind, and the index among that kind
    operations: Operations
    matrices: Records
    constants: Floats
    arena: Floats  # with a spare last row, so that a view may start at any column
    pairs: tuple[Floats, Floats]


class BatchArrays(NamedTuple):
    """The arrays of a `Batch` that the kernels read, with its tables padded."""

    positions: Indices
    last_seen: Indices
    rope_positions: Indices  # [tokens, 1], or [tokens, 3] if the batch has images
    slots: Indices
    bounds: Indices
    tables: Indices
    orders: Indices  # which spans share a prefix, as in `attention.Spans`
    recurrences: Indices


@routine
def _run_tasks(
    steps: Indices,
    ops: tuple[Records, ...],
    weights: tuple[Records, Floats],
    arena: Floats,
    batch: tuple[Indices, ...],
    state: tuple[Pages, Floats],
    lora: Lora,
    work: Floats,
    counters: Pointer,
    thread: int,
) -> None:
    """`counters` holds the number of finished tasks, then each step's work counter and claims."""
    reduces, linears, norms, gates, mixes, angles, ropes, attends, delta_nets = ops
    (matrices, constants), (pages, slots), threads = weights, state, len(work)
    positions, last_seen, rope_positions, kv_slots, bounds, tables, orders, recurrences = batch
    for task in range(len(steps) * threads):
        step, attempt = divmod(task, threads)
        kind, index, share = steps[step, 0], steps[step, 1], (thread + attempt) % threads
        counter = at(counters, (1 + step * (threads + 1)) * _LINE)
        if not attempt:
            matrix = matrices[linears[index].matrices if kind == _LINEAR else 0]
            first, last = share_of(matrix.panels * (kind == _LINEAR), share, threads)
            ahead = at(as_pointer(matrix.address, np.uint32), first * matrix.panel_words)
            words = min((last - first) * matrix.panel_words, _FETCHED_WORDS)
            wait_for(counters, step * threads, ahead, words)
        if not claim(at(counter, (1 + share) * _LINE)):
            continue

        top, end = share_of(len(arena), share, threads)
        rows, scratch = arena[top:end], at(work, share * work.shape[1])
        if kind in (_LINEAR, _REDUCE):
            op = linears[index] if kind == _LINEAR else reduces[index]
            norm = (constants[op.gains : op.gains + op.gain_count], np.float64(op.epsilon))
            x, out = from_column(arena, op.x), from_column(arena, op.out)
            own = matrices[op.matrices : op.matrices + op.matrix_count]
            if kind == _LINEAR:
                linear_share(x, norm, own, lora, out, op.add != 0, work, share)
            else:
                reduce_share(x, norm, own, lora, work, share)
        elif kind == _RMS_NORM:
            rms_norm_rows(rows, norms[index], constants)
        elif kind == _GATE:
            gate_rows(rows, gates[index], scratch)
        elif kind == _MIX:
            mix_rows(rows, mixes[index])
        elif kind == _ANGLES:
            write_angles(rows, angles[index], rope_positions[top:end], constants)
        elif kind == _ROPE:
            rope = ropes[index]
            qk_norm_and_rope(rows, rope, rope_positions[top:end], constants)
            if rope.writes:
                kv = from_column(rows, rope.x + rope.heads * rope.size)
                store_kv(kv, rope, at(kv_slots, rope.group * len(arena) + top), pages)
        elif kind == _ATTEND:
            layer, spans = attends[index:], (positions, last_seen, bounds, tables, orders)
            x, out = from_column(arena, layer[0].x), from_column(arena, layer[0].out)
            attend_share(x, layer, spans, pages, constants, out, scratch, counter, threads)
        elif kind == _DELTA_NET:
            net = delta_nets[index:]
            delta_net_share(arena, net, (bounds, recurrences), slots, constants, scratch, counter)
        next_ticket(counters)


@kernel(parallel=True)
def _run_steps(
    steps: Indices,
    program: Executable,
    batch: BatchArrays,
    state: tuple[Pages, Floats],
    lora: Lora,
    work: Floats,
) -> None:
    # Numba takes only arrays into a parallel loop, not tuples of them.
    _, ops, matrices, constants, whole_arena, _ = program
    reduces, linears, norms, gates, mixes, angles, ropes, attends, delta_nets, _ = ops
    positions, last_seen, rope_positions, kv_slots, bounds, tables, orders, recurrences = batch
    (pages, slots), (runs, reduced), arena = state, lora, whole_arena[: len(positions)]
    counters = np.empty((1 + len(steps) * (len(work) + 1)) * _LINE, np.int64)
    for index in range(len(counters)):
        counters[index] = 0
    for thread in numba.prange(len(work)):
        _run_tasks(
            steps,
            (reduces, linears, norms, gates, mixes, angles, ropes, attends, delta_nets),
            (matrices, constants),
            arena,
            (positions, last_seen, rope_positions, kv_slots, bounds, tables, orders, recurrences),
            (pages, slots),
            (runs, reduced),
            work,
            at(counters, 0),
            variable(thread),
        )


@kernel()
def run(
    program: Executable, batch: BatchArrays, pages: Pages, slots: Floats, lora: Lora, work: Floats
) -> None:
    steps, ops, matrices, constants, whole_arena, pairs = program
    arena, start = whole_arena[: len(batch.positions)], 0
    for step in range(len(steps) + 1):
        if step == len(steps) or steps[step, 0] == _EXPERTS:  # Experts have threads of their own.
            _run_steps(steps[start:step], program, batch, (pages, slots), lora, work)
            if step < len(steps):
                experts = ops.experts[steps[step, 1] :]
                mix_experts(arena, experts, matrices, constants, pairs, lora, work)
            start = step + 1
