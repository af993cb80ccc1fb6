"""The gated delta net, a token at a time. `model/delta_net.py` is the reference.

A token's inputs are a row of channels: all the queries, keys and values, then each value head's
`b`, then its `a`. A span's steps are its replayed tokens and then its own. A program owns its
part of a slot, so a span can write the slot that it reads.
"""

# mypy: allow-untyped-decorators

import triton
import triton.language as tl

SPAN_FIELDS = tl.constexpr(8)


@triton.jit
def read_span(spans: tl.tensor, number: tl.tensor) -> tl.tensor:
    """Load a span's first token, first row of `steps`, token count and `Recurrence`."""
    span = spans + number * SPAN_FIELDS
    top, first_step = tl.load(span).to(tl.int64), tl.load(span + 1).to(tl.int64)
    source, target = tl.load(span + 3).to(tl.int64), tl.load(span + 5).to(tl.int64)
    return top, first_step, tl.load(span + 2), source, tl.load(span + 4), target, tl.load(span + 6)


@triton.jit
def chunked_steps(count: tl.tensor, draft: tl.tensor, chunk: tl.tensor) -> tl.tensor:
    """Return how many of a span's first steps `delta_chunks.py` runs. None is in the draft."""
    return (count - draft) // chunk * chunk


@triton.jit
def read_inputs(
    token: tl.tensor,
    count: tl.tensor,
    log: tl.tensor,
    in_log: tl.tensor,
    qkv: tl.tensor,
    ba: tl.tensor,
    qkv_stride: tl.tensor,
    ba_stride: tl.tensor,
    channel: tl.tensor,
    CONVOLVED: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """`token` counts from the span's first. Those before it are in the log, which ends at `log`."""
    new, is_gate = (token >= 0) & (token < count), (channel >= CONVOLVED) & (channel < WIDTH)
    x = tl.load(log + token * WIDTH + channel, in_log & (token < 0), 0.0)
    token = token.to(tl.int64)
    x += tl.load(qkv + token * qkv_stride + channel, new & (channel < CONVOLVED), 0.0)
    return x + tl.load(ba + token * ba_stride + channel - CONVOLVED, new & is_gate, 0.0)


@triton.jit
def convolve(
    qkv: tl.tensor,
    ba: tl.tensor,
    spans: tl.tensor,
    taps: tl.tensor,
    decay_rates: tl.tensor,
    decay_biases: tl.tensor,
    logs: tl.tensor,
    steps: tl.tensor,
    qkv_stride: tl.tensor,
    ba_stride: tl.tensor,
    CONVOLVED: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    LOG_ROWS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Convolve a span's channels, turn `b` and `a` into beta and log decay, and write its log."""
    top, first_step, count, source, replay, target, draft = read_span(spans, tl.program_id(0))
    if count == 0:
        return
    channel = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    row, inside = tl.arange(0, ROWS)[:, None], channel < WIDTH
    log, in_log = logs + (source * LOG_ROWS + TAPS - 1 + replay) * WIDTH, inside & (source >= 0)
    qkv += top * qkv_stride
    ba += top * ba_stride
    head = channel - CONVOLVED - HEADS
    rate = tl.load(decay_rates + head, inside & (head >= 0), 0.0)
    bias = tl.load(decay_biases + head, inside & (head >= 0), 0.0)

    for start in range(0, replay + count, ROWS):
        x = tl.full([ROWS, BLOCK], 0, tl.float32) + bias
        for tap in tl.static_range(TAPS):
            token = start + row - replay + (tap + 1 - TAPS)
            x += tl.load(taps + tap * WIDTH + channel, inside, 0.0) * read_inputs(
                token, count, log, in_log, qkv, ba, qkv_stride, ba_stride, channel, CONVOLVED, WIDTH
            )
        opened = tl.where(channel < CONVOLVED, x, 1.0) / (1 + tl.exp(-x))
        log_decay = -rate * (tl.maximum(x, 0.0) + tl.log(1 + tl.exp(-tl.abs(x))))
        place = steps + (first_step + start + row) * WIDTH + channel
        is_step = start + row < replay + count
        tl.store(place, tl.where(head < 0, opened, log_decay), inside & is_step)

    # Rows only move towards the log's start, so none is overwritten before it is read.
    for start in range(0, TAPS - 1 + draft, ROWS):
        moved = count - draft - (TAPS - 1) + start + row
        inputs = read_inputs(
            moved, count, log, in_log, qkv, ba, qkv_stride, ba_stride, channel, CONVOLVED, WIDTH
        )
        tl.debug_barrier()
        entry = logs + (target * LOG_ROWS + start + row) * WIDTH + channel
        tl.store(entry, inputs, inside & (moved < count))


@triton.jit
def read_step(
    step: tl.tensor,
    head: tl.tensor,
    index: tl.tensor,
    column: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
) -> tl.tensor:
    shared = step + head // (HEADS // KEY_HEADS) * KEY + index
    query = tl.load(shared, index < KEY, 0.0)
    key = tl.load(shared + KEY_HEADS * KEY, index < KEY, 0.0)
    values = step + 2 * KEY_HEADS * KEY
    value = tl.load(values + head * VALUE + column, column < VALUE, 0.0)
    gates = values + HEADS * VALUE + head
    return query, key, value, tl.load(gates), tl.load(gates + HEADS)


@triton.jit(do_not_specialize=["chunk"])
def delta_rule(
    steps: tl.tensor,
    spans: tl.tensor,
    states: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    chunk: tl.tensor,
    scale: tl.tensor,
    epsilon: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY: tl.constexpr,
    KEY_P2: tl.constexpr,
    VALUE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Run the steps after a span's chunks on some columns of one head's state, in registers."""
    top, first_step, count, source, replay, target, draft = read_span(spans, tl.program_id(0))
    done, total = chunked_steps(count, draft, chunk), replay + count
    if done == total:
        return
    source = tl.where(done > 0, target, source)
    head, index = tl.program_id(1), tl.arange(0, KEY_P2)[:, None]
    column = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)[None, :]
    inside = (index < KEY) & (column < VALUE)
    states += (head * KEY + index) * VALUE + column
    state = tl.load(states + source * (HEADS * KEY * VALUE), inside & (source >= 0), 0.0)
    out += head * VALUE + column
    if total == draft:
        tl.store(states + target * (HEADS * KEY * VALUE), state, inside)
    query, key, value, beta, log_decay = read_step(
        steps + (first_step + done) * WIDTH, head, index, column, KEY_HEADS, HEADS, KEY, VALUE
    )
    for step in range(done, total):
        # The steps can't overlap, so the next one's inputs are on their way during this one.
        ahead = steps + (first_step + tl.minimum(step + 1, total - 1)) * WIDTH
        following = read_step(ahead, head, index, column, KEY_HEADS, HEADS, KEY, VALUE)
        key *= tl.rsqrt(tl.sum(key * key, 0, keep_dims=True) + epsilon)
        query *= tl.rsqrt(tl.sum(query * query, 0, keep_dims=True) + epsilon) * scale
        state *= tl.exp(log_decay)
        state += key * ((value - tl.sum(key * state, 0, keep_dims=True)) * beta)
        result = tl.sum(query * state, 0, keep_dims=True).to(out.dtype.element_ty)
        token = top + step - replay
        tl.store(out + token * out_stride, result, (column < VALUE) & (token >= top))
        if step + 1 == total - draft:
            tl.store(states + target * (HEADS * KEY * VALUE), state, inside)
        query, key, value, beta, log_decay = following
