"""The chunked delta rule (arXiv 2412.06464), which runs CHUNK steps of a span as a few matmuls.

With a chunk's keys K, queries Q and values V as rows, and the state S that it starts from:

    U = solve @ (V - key_decay * K @ S)        what each step adds to the state, along its key
    out = query_decay * Q @ S + attend @ U
    S = whole_decay * S + K.T @ (end_decay * U)

Those two matrices and four vectors are the chunk's factors, and include the norms of K and Q.
They don't depend on S, so all chunks find theirs at once. Only a span's whole chunks are run
here. They leave the state in the target slot, and `delta_rule` goes on from there.

Chunk number `n` is the one that holds the pass's token `n * CHUNK`, so the grids depend only on
the size of the pass. No product has 64 rows, which keeps Triton off `wgmma`.
"""

# mypy: allow-untyped-decorators

import triton
import triton.language as tl

from endstop.worker.cuda.kernels.delta_net import SPAN_FIELDS, chunked_steps, read_span

_LEVELS = tl.constexpr(5)
CHUNK = tl.constexpr(2**_LEVELS.value)
FACTOR_ROWS = tl.constexpr(2 * CHUNK.value + 4)


@triton.jit
def find_chunk(spans: tl.tensor, most_spans: tl.tensor, SPANS_P2: tl.constexpr) -> tl.tensor:
    """Return the span of this program's chunk, and its place there. No such chunk gives -1."""
    span = tl.arange(0, SPANS_P2)
    fields, listed = spans + span * SPAN_FIELDS, span < most_spans
    offset = tl.program_id(0) * CHUNK - tl.load(fields, listed, 0)
    length = chunked_steps(tl.load(fields + 2, listed, 0), tl.load(fields + 6, listed, 0), CHUNK)
    inside = (offset >= 0) & (offset < length)
    return tl.max(tl.where(inside, span, -1)), tl.max(tl.where(inside, offset // CHUNK, -1))


@triton.jit
def read_queries_and_keys(
    rows: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY: tl.constexpr,
    KEY_P2: tl.constexpr,
) -> tl.tensor:
    """`rows` points to a chunk's steps. Each result is [CHUNK, KEY_P2]."""
    index = tl.arange(0, KEY_P2)[None, :]
    shared = rows[:, None] + tl.program_id(1) // (HEADS // KEY_HEADS) * KEY + index
    return tl.load(shared, index < KEY, 0.0), tl.load(shared + KEY_HEADS * KEY, index < KEY, 0.0)


@triton.jit
def invert(lower: tl.tensor) -> tl.tensor:
    """Return the inverse of I + `lower`, which is strictly lower triangular.

    Each level joins the inverses of two blocks on the diagonal. A series in the powers of
    `lower` would be shorter, but its terms cancel ruinously when keys repeat.
    """
    row, column = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    inverse = tl.where(row == column, 1.0, tl.where((row ^ column) == 1, -lower, 0.0))
    for level in range(1, _LEVELS):
        between = tl.where((row ^ column) >> level == 1, lower, 0.0)
        inverse -= tl.dot(tl.dot(inverse, between), inverse)
    return inverse


@triton.jit(do_not_specialize=["most_spans"])
def factor_chunks(
    steps: tl.tensor,
    spans: tl.tensor,
    factors: tl.tensor,
    most_spans: tl.tensor,
    scale: tl.tensor,
    epsilon: tl.tensor,
    SPANS_P2: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY: tl.constexpr,
    KEY_P2: tl.constexpr,
    VALUE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Write one head's factors for one chunk. `factors` is [chunks, heads, FACTOR_ROWS, CHUNK]."""
    span, place = find_chunk(spans, most_spans, SPANS_P2)
    if span < 0:
        return
    head, step = tl.program_id(1), tl.arange(0, CHUNK)
    row, column = step[:, None], step[None, :]
    rows = steps + (read_span(spans, span)[1] + place * CHUNK + step) * WIDTH
    queries, keys = read_queries_and_keys(rows, KEY_HEADS, HEADS, KEY, KEY_P2)
    gates = rows + 2 * KEY_HEADS * KEY + HEADS * VALUE + head
    beta, log_decay = tl.load(gates), tl.load(gates + HEADS)
    key_norm = tl.rsqrt(tl.sum(keys * keys, 1) + epsilon)
    query_norm = tl.rsqrt(tl.sum(queries * queries, 1) + epsilon) * scale

    # A difference of running sums would lose the small decays that follow a huge one.
    later = tl.where(row > column, log_decay[:, None], 0.0)
    decays = tl.where(row >= column, tl.exp(tl.cumsum(later, 0)), 0.0) * key_norm[None, :]
    overlaps = tl.dot(keys, tl.trans(keys)) * decays * (beta * key_norm)[:, None]
    solve = invert(tl.where(row > column, overlaps, 0.0)) * beta[None, :]
    attend = tl.dot(queries, tl.trans(keys)) * decays * query_norm[:, None]

    factors += (tl.program_id(0).to(tl.int64) * HEADS + head) * FACTOR_ROWS * CHUNK
    tl.store(factors + row * CHUNK + column, solve)
    tl.store(factors + (CHUNK + row) * CHUNK + column, attend)
    vectors, from_start = factors + 2 * CHUNK * CHUNK + step, tl.exp(tl.cumsum(log_decay, 0))
    tl.store(vectors, from_start * key_norm)
    tl.store(vectors + CHUNK, from_start * query_norm)
    tl.store(vectors + 2 * CHUNK, tl.exp(tl.sum(later, 0)) * key_norm)
    tl.store(vectors + 3 * CHUNK, from_start)


@triton.jit(do_not_specialize=["most_spans"])
def scan_chunks(
    steps: tl.tensor,
    spans: tl.tensor,
    factors: tl.tensor,
    states: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    most_spans: tl.tensor,
    SPANS_P2: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY: tl.constexpr,
    KEY_P2: tl.constexpr,
    VALUE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Run a span's chunks on some columns of one head's state. S, U and V are transposed here."""
    span, place = find_chunk(spans, most_spans, SPANS_P2)
    if place != 0:
        return
    top, first_step, count, source, replay, target, draft = read_span(spans, span)
    head, step, index = tl.program_id(1), tl.arange(0, CHUNK), tl.arange(0, KEY_P2)[None, :]
    column = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)[:, None]
    inside = (index < KEY) & (column < VALUE)
    states += (head * KEY + index) * VALUE + column
    state = tl.load(states + source * (HEADS * KEY * VALUE), inside & (source >= 0), 0.0)
    for start in range(0, chunked_steps(count, draft, CHUNK), CHUNK):
        rows = steps + (first_step + start + step) * WIDTH
        queries, keys = read_queries_and_keys(rows, KEY_HEADS, HEADS, KEY, KEY_P2)
        value_places = rows[None, :] + 2 * KEY_HEADS * KEY + head * VALUE + column
        values = tl.load(value_places, column < VALUE, 0.0)
        chunk = (tl.program_id(0) + start // CHUNK).to(tl.int64)
        own = factors + (chunk * HEADS + head) * FACTOR_ROWS * CHUNK
        transposed, vectors = own + step[None, :] * CHUNK + step[:, None], own + 2 * CHUNK * CHUNK
        solve, attend = tl.load(transposed), tl.load(transposed + CHUNK * CHUNK)
        key_decay = tl.load(vectors + step)[None, :]
        query_decay = tl.load(vectors + CHUNK + step)[None, :]
        end_decay = tl.load(vectors + 2 * CHUNK + step)[None, :]
        whole_decay = tl.load(vectors + 4 * CHUNK - 1)

        updates = tl.dot(values - tl.dot(state, tl.trans(keys)) * key_decay, solve)
        result = tl.dot(updates, attend, tl.dot(state, tl.trans(queries)) * query_decay)
        state = tl.dot(updates * end_decay, keys, state * whole_decay)
        token = top + start + step[None, :] - replay
        places = out + token * out_stride + head * VALUE + column
        tl.store(places, result.to(out.dtype.element_ty), (column < VALUE) & (token >= top))
    tl.store(states + target * (HEADS * KEY * VALUE), state, inside)
