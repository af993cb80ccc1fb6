"""The gated delta net. A thread takes one value head of one span, and keeps its state in cache."""

import math

import numpy as np

from endstop.worker.cpu.kernels.elementwise import times_sigmoid
from endstop.worker.cpu.kernels.jit import (
    Floats,
    Pointer,
    Record,
    Records,
    at,
    record_type,
    routine,
)
from endstop.worker.cpu.kernels.matmul.matrix import padded
from endstop.worker.cpu.kernels.tickets import next_ticket
from endstop.worker.cpu.kernels.tile import COLUMNS
from endstop.worker.cpu.kernels.vectors import LANES, load, splat, store
from endstop.worker.model.batch import Indices
from endstop.worker.model.delta_net import L2_EPSILON
from endstop.worker.schedule.layout import DeltaShape
from endstop.worker.schedule.recurrence import NO_STATE

DELTA_NET = record_type(
    "x ba out"  # columns of the arena
    " key_heads value_heads key_size value_size conv_width log_width"
    " slot head_floats"  # the layer's offset in a slot, and each head's share
    " conv decay_rates decay_biases"  # offsets in the constants
)


def scratch_floats(shape: DeltaShape) -> int:
    """A thread's scratch holds the state, the source's log, and the conv's inputs and output."""
    rows = shape.log_rows + shape.conv_width + 2
    return (shape.key_size + 1) * padded(shape.value_size) + rows * shape.log_width + COLUMNS


@routine
def _copy(source: Pointer, target: Pointer, count: int) -> None:
    for index in range(count):
        target[index] = source[index]


@routine
def _gather(row: Pointer, op: Record, head: int, inputs: Pointer) -> None:
    """Copy one head's inputs for one token, laid out as a row of the log."""
    size, keys_width = op.key_size, op.key_heads * op.key_size
    query = at(row, op.x + head // (op.value_heads // op.key_heads) * size)
    _copy(query, inputs, size)
    _copy(at(query, keys_width), at(inputs, size), size)
    _copy(
        at(row, op.x + 2 * keys_width + head * op.value_size), at(inputs, 2 * size), op.value_size
    )
    inputs[op.log_width - 2] = row[op.ba + head]
    inputs[op.log_width - 1] = row[op.ba + op.value_heads + head]


@routine
def _convolve(ring: Pointer, oldest: int, taps: Pointer, op: Record, out: Pointer) -> None:
    """Write the convolved query, key and value to `out`. The query and key are L2-normalised."""
    channels = op.log_width - 2
    for index in range(0, channels, LANES):
        total = splat(0.0)
        for tap in range(op.conv_width):
            inputs = at(ring, (oldest + tap) % op.conv_width * op.log_width)
            total = total + load(at(inputs, index)) * load(at(taps, tap * channels + index))
        store(at(out, index), times_sigmoid(total, total))
    for part in (out, at(out, op.key_size)):
        squares = np.float32(L2_EPSILON)
        for index in range(op.key_size):
            squares += part[index] * part[index]
        scale = np.float32(1 / math.sqrt(squares))
        for index in range(op.key_size):
            part[index] *= scale


@routine
def _update(
    state: Pointer, width: int, qkv: Pointer, size: int, decay: float, beta: float, out: Pointer
) -> None:
    """Apply the delta rule for one token, to two vectors of the state's columns at a time."""
    query, key, value, keep = qkv, at(qkv, size), at(qkv, 2 * size), splat(decay)
    for column in range(0, width, COLUMNS):
        left = right = splat(0.0)
        for row in range(size):
            cells, k = at(state, row * width + column), splat(key[row])
            left, right = left + load(cells) * k, right + load(at(cells, LANES)) * k
        error_left = (load(at(value, column)) - left * keep) * splat(beta)
        error_right = (load(at(value, column + LANES)) - right * keep) * splat(beta)
        left = right = splat(0.0)
        for row in range(size):
            cells, k, q = at(state, row * width + column), splat(key[row]), splat(query[row])
            new_left = load(cells) * keep + k * error_left
            new_right = load(at(cells, LANES)) * keep + k * error_right
            store(cells, new_left)
            store(at(cells, LANES), new_right)
            left, right = left + new_left * q, right + new_right * q
        store(at(out, column), left)
        store(at(out, column + LANES), right)


@routine
def _run_head(
    rows: Floats,
    op: Record,
    head: int,
    recurrence: Pointer,
    slots: Floats,
    constants: Floats,
    state: Pointer,
) -> None:
    source, replay, target, draft = recurrence[0], recurrence[1], recurrence[2], recurrence[3]
    size, values, taps, each = op.key_size, op.value_size, op.conv_width, op.log_width
    width, history = values + -values % COLUMNS, taps - 1
    result = at(state, size * width)
    ring = at(result, width)
    mixed = at(ring, taps * each)
    log = at(mixed, each + COLUMNS)
    old = at(slots, source * slots.shape[1] + op.slot + head * op.head_floats)
    new = at(slots, target * slots.shape[1] + op.slot + head * op.head_floats)
    if source == NO_STATE:
        for index in range(size * width):
            state[index] = 0
        for index in range(history * each):
            ring[index] = 0
    else:  # The whole source slot is read before any write, since it may also be the target.
        for row in range(size):
            _copy(at(old, row * values), at(state, row * width), values)
        _copy(at(old, size * values), ring, history * each)
        _copy(at(old, size * values + history * each), log, replay * each)

    conv = at(constants, op.conv + head * taps * (each - 2))
    rate, bias = constants[op.decay_rates + head], constants[op.decay_biases + head]
    stored, new_log = replay + len(rows) - draft, at(new, size * values)
    for step in range(replay + len(rows) + 1):
        if step == stored:
            for index in range(size):
                _copy(at(state, index * width), at(new, index * values), values)
            for tap in range(history):
                _copy(at(ring, (step + tap) % taps * each), at(new_log, tap * each), each)
        if step == replay + len(rows):
            break
        inputs = at(ring, (step + history) % taps * each)
        row = at(rows, (step - replay) * rows.shape[1])
        if step < replay:
            _copy(at(log, step * each), inputs, each)
        else:
            _gather(row, op, head, inputs)
        _convolve(ring, step, conv, op, mixed)
        b, a = inputs[each - 2], inputs[each - 1] + bias
        decay = math.exp(-rate * (a if a > 20 else math.log1p(math.exp(a))))
        _update(state, width, mixed, size, decay, 1 / (1 + math.exp(-b)), result)
        if step >= replay:
            out, scale = at(row, op.out + head * values), np.float32(1 / math.sqrt(size))
            for index in range(values):
                out[index] = result[index] * scale
        if step >= stored:
            _copy(inputs, at(new_log, (history + step - stored) * each), each)


@routine
def delta_net_share(
    arena: Floats,
    ops: Records,
    spans: tuple[Indices, Indices],
    slots: Floats,
    constants: Floats,
    scratch: Pointer,
    counter: Pointer,
) -> None:
    op, (bounds, recurrences) = ops[0], spans
    ticket = next_ticket(counter)
    while ticket < len(recurrences) * op.value_heads:
        span, head = divmod(ticket, op.value_heads)
        rows, recurrence = arena[bounds[span] : bounds[span + 1]], at(recurrences, 4 * span)
        _run_head(rows, op, head, recurrence, slots, constants, scratch)
        ticket = next_ticket(counter)
