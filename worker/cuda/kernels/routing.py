"""From a router's logits to blocks of rows for each expert, and from their results to a sum.

Pair `p` is token `p // top_k` with one of its experts. A padded token's experts are `NO_EXPERT`.
"""

# mypy: allow-untyped-decorators

import triton
import triton.language as tl

NO_EXPERT = tl.constexpr(2**30)
_LAST_RESORT = tl.constexpr(-1e30)


@triton.jit
def choose(
    logits: tl.tensor,
    slots: tl.tensor,
    biases: tl.tensor,
    scales: tl.tensor,
    chosen: tl.tensor,
    weights: tl.tensor,
    logits_stride: tl.tensor,
    TOP_K: tl.constexpr,
    TOP_K_P2: tl.constexpr,
    GROUPS: tl.constexpr,
    GROUPS_P2: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    SIZE_P2: tl.constexpr,
    SIGMOID: tl.constexpr,
    NORMALISE: tl.constexpr,
) -> None:
    """Choose one token's experts and weights. The indices are valid even if its logits are NaN."""
    token = tl.program_id(0)
    group, index = tl.arange(0, GROUPS_P2)[:, None], tl.arange(0, SIZE_P2)[None, :]
    expert, inside = group * SIZE + index, (group < GROUPS) & (index < SIZE)
    x = tl.load(logits + token * logits_stride + expert, inside, float("-inf")).to(tl.float32)
    if SIGMOID:
        scores = 1 / (1 + tl.exp(-x))
    else:
        scores = tl.exp(x - tl.max(x))
        scores /= tl.sum(scores)
    keys = scores
    if biases is not None:
        keys = scores + tl.load(biases + expert, inside, 0.0)
    keys = tl.where(inside, tl.where(keys > _LAST_RESORT, keys, _LAST_RESORT), float("-inf"))

    if TOP_GROUPS < GROUPS:
        best = tl.max(keys, 1, keep_dims=True)
        place = tl.min(tl.where(keys == best, index, SIZE_P2), 1, keep_dims=True)
        merit = best + tl.max(tl.where(index == place, float("-inf"), keys), 1, keep_dims=True)
        others, earlier = tl.trans(merit), tl.trans(group) < group
        ahead = (others > merit) | (others == merit) & earlier
        kept = tl.sum(ahead.to(tl.int32), 1, keep_dims=True) < TOP_GROUPS
        keys = tl.where(kept, keys, tl.minimum(keys, _LAST_RESORT))

    rank = tl.arange(0, TOP_K_P2)
    experts, shares = tl.full([TOP_K_P2], 0, tl.int32), tl.full([TOP_K_P2], 0, tl.float32)
    for each in range(TOP_K):
        winner = tl.min(tl.where(keys == tl.max(keys), expert, NO_EXPERT))
        won = inside & (expert == winner)
        experts = tl.where(rank == each, winner, experts)
        shares = tl.where(rank == each, tl.sum(tl.where(won, scores, 0.0)), shares)
        keys = tl.where(won, float("-inf"), keys)
    if NORMALISE:
        shares /= tl.sum(shares) + 1e-20
    pair = token * TOP_K + rank
    tl.store(weights + pair, shares * tl.load(scales + experts), rank < TOP_K)
    tl.store(chosen + pair, tl.where(tl.load(slots + token) < 0, NO_EXPERT, experts), rank < TOP_K)


@triton.jit(do_not_specialize=["pairs"])
def route(
    chosen: tl.tensor,
    members: tl.tensor,
    experts: tl.tensor,
    pairs: tl.tensor,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Put one expert's pairs into blocks of `ROWS`, padded with the number `pairs`.

    Expert `e`, after `n` pairs of lower experts, starts at block `n // ROWS + e`. That leaves
    room for any routing, and no program needs another's result.
    """
    expert, lane = tl.program_id(0), tl.arange(0, BLOCK)
    before = 0
    for start in range(0, pairs, BLOCK):
        choice = tl.load(chosen + start + lane, start + lane < pairs, NO_EXPERT)
        before += tl.sum((choice < expert).to(tl.int32))
    first, count = before // ROWS + expert, 0
    members += first * ROWS
    for start in range(0, pairs, BLOCK):
        mine = tl.load(chosen + start + lane, start + lane < pairs, NO_EXPERT) == expert
        tl.store(members + count + tl.cumsum(mine.to(tl.int32)) - 1, start + lane, mine)
        count += tl.sum(mine.to(tl.int32))
    # The last expert also pads the blocks that padded tokens leave unused.
    placed = tl.where(expert == tl.num_programs(0) - 1, pairs, before + count)
    blocks = placed // ROWS + expert + 1 - first
    for start in range(count, blocks * ROWS, BLOCK):
        tl.store(members + start + lane, pairs, start + lane < blocks * ROWS)
    for start in range(0, blocks, BLOCK):
        tl.store(experts + first + start + lane, expert, start + lane < blocks)


@triton.jit(do_not_specialize=["splits"])
def combine(
    results: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    width: tl.tensor,
    splits: tl.tensor,
    TOP_K: tl.constexpr,
    TOP_K_P2: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Add one token's weighted results to `out`. `results` is [splits, pairs, width]."""
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    rank = tl.arange(0, TOP_K_P2)[:, None]
    pair, inside = token * TOP_K + rank, (rank < TOP_K) & (column < width)[None, :]
    sums = tl.full([TOP_K_P2, BLOCK], 0, tl.float32)
    for split in range(splits):
        row = split * tl.num_programs(0) * TOP_K + pair
        sums += tl.load(results + row * width + column[None, :], inside, 0.0)
    out += token * out_stride + column
    total = tl.sum(sums * tl.load(weights + pair, rank < TOP_K, 0.0), 0)
    total += tl.load(out, column < width, 0.0)
    tl.store(out, total.to(out.dtype.element_ty), column < width)
