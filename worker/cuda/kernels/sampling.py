"""The mask, temperature, truncation and sampling, in three passes over a row's logits.

The first finds the best score, the second collects the tokens that truncation could keep, and the
third samples. Nothing is sorted: the least weight that `top_k` or `top_p` keeps is found by
narrowing a range. Weights are from 0 to 1, so their bit patterns sort as their values do.
`decode/sampler.py` is the reference.
"""

# mypy: allow-untyped-decorators

import triton
import triton.language as tl

SETTING_FIELDS = tl.constexpr(6)
"""Temperature (0 is greedy), `min_p`, `top_k` (0 is all), `top_p`, the uniform number, the mask."""
_BINS = tl.constexpr(16)
_NARROW = tl.constexpr(1024)
_ONE = tl.constexpr(0x3F800000)
_FAILED = tl.constexpr(-1)


@triton.jit
def read_scores(
    logits: tl.tensor, usable: tl.tensor, mask: tl.tensor, index: tl.tensor, width: tl.tensor
) -> tl.tensor:
    """Return the raw logits, and a copy with the masked ones at minus infinity."""
    inside = index < width
    words = tl.load(usable + index // 32, inside, 0) & tl.load(mask + index // 32, inside, 0)
    raw = tl.load(logits + index, inside, 0.0)
    return raw, tl.where((words >> index % 32 & 1) != 0, raw, float("-inf"))


@triton.jit
def append(target: tl.tensor, count: tl.tensor, values: tl.tensor, chosen: tl.tensor) -> tl.tensor:
    ones = chosen.to(tl.int32)
    tl.store(target + count + tl.cumsum(ones, 0) - 1, values, chosen)
    return count + tl.sum(ones, 0)


@triton.jit
def least_kept(
    weights: tl.tensor,
    count: tl.tensor,
    floor: tl.tensor,
    wanted: tl.tensor,
    BY_COUNT: tl.constexpr,
) -> tl.tensor:
    """Find the greatest cutoff, from `floor` up, that keeps at least `wanted`.

    `wanted` is a count of weights if `BY_COUNT`. Otherwise it is a sum, and `weights` is clobbered.
    """
    low, high = floor.to(tl.int32, bitcast=True), tl.full([], _ONE, tl.int32)
    bins, lane = tl.arange(0, _BINS), tl.arange(0, _NARROW)
    while low < high:
        tl.debug_barrier()
        step = (high - low) // _BINS + 1
        above, staying = tl.zeros([_BINS], tl.float32), tl.zeros([], tl.int32)
        least, most = high, low
        for start in range(0, count, _NARROW):
            some = tl.load(weights + start + lane, start + lane < count, -1.0)
            bits = some.to(tl.int32, bitcast=True)
            inside = (bits >= low) & (bits <= high)
            least = tl.minimum(least, tl.min(tl.where(inside, bits, high), 0))
            most = tl.maximum(most, tl.max(tl.where(inside, bits, low), 0))
            if BY_COUNT:
                amounts = inside.to(tl.float32)
            else:
                amounts = tl.where(inside, some, 0.0)
                tl.debug_barrier()
                staying = append(weights, staying, some, inside)
            reaches = bits[None, :] >= (low + bins * step)[:, None]
            above += tl.sum(tl.where(reaches, amounts[None, :], 0.0), 1)
        if not BY_COUNT:
            count = staying
        chosen = tl.max(tl.where((above >= wanted) & (above > 0), bins, 0), 0)
        wanted -= tl.sum(tl.where(bins == chosen + 1, above, 0.0), 0)
        low += chosen * step
        low, high = tl.maximum(low, least), tl.minimum(low + step - 1, most)
    return low.to(tl.float32, bitcast=True)


@triton.jit
def find(weights: tl.tensor, point: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Return the entry that holds `point` of the running total, and how far into it that is."""
    index, ends = tl.arange(0, SIZE), tl.cumsum(weights.to(tl.float64), 0)
    last = tl.max(tl.where(weights > 0, index, 0), 0)
    found = tl.min(tl.where((weights > 0) & (ends > point), index, last), 0)
    return found, point - tl.sum(tl.where(index == found, ends - weights, 0.0), 0)


@triton.jit(do_not_specialize=["width", "mask_stride"])
def sample(
    logits: tl.tensor,
    masks: tl.tensor,
    settings: tl.tensor,
    scratch: tl.tensor,
    tokens: tl.tensor,
    logit_stride: tl.tensor,
    mask_stride: tl.tensor,
    width: tl.tensor,
    TILE: tl.constexpr,
    TILES_P2: tl.constexpr,
) -> None:
    """The first mask has the tokens that any row may use."""
    row, lane = tl.program_id(0).to(tl.int64), tl.arange(0, TILE)
    logits += row * logit_stride
    scratch += row * tl.cdiv(width, TILE) * TILE
    settings += row * SETTING_FIELDS
    mask = masks + tl.load(settings + 5).to(tl.int64) * mask_stride
    temperature, floor = tl.load(settings).to(tl.float32), tl.load(settings + 1).to(tl.float32)
    top_k, top_p = tl.load(settings + 2).to(tl.float32), tl.load(settings + 3).to(tl.float32)

    tops, places = tl.full([TILE], float("-inf"), tl.float32), tl.zeros([TILE], tl.int32)
    nans = tl.zeros([TILE], tl.int32)
    for start in range(0, width, TILE):
        raw, scores = read_scores(logits, masks, mask, start + lane, width)
        places = tl.where(scores > tops, start + lane, places)
        tops, nans = tl.where(scores > tops, scores, tops), nans | (raw != raw).to(tl.int32)
    best = tl.max(tops, 0)
    if tl.max(nans, 0) + (tl.abs(best) == float("inf")).to(tl.int32) > 0:
        tl.store(tokens + row, _FAILED)
        return
    if temperature == 0:
        tl.store(tokens + row, tl.min(tl.where(tops == best, places, width), 0))
        return

    if top_k + (1 - top_p) > 0:
        bound = floor
        if top_k == 0:  # The weights below this bound sum to less than top_p leaves out.
            bound = tl.maximum(floor, (1 - top_p) / width)
        elif top_k <= TILE:  # The kth best of the lanes' maxima is a lower bound for the row's.
            tl.store(scratch + lane, tl.exp((tops - best) / temperature))
            bound = least_kept(scratch, tl.full([], TILE, tl.int32), floor, top_k, True)
            tl.debug_barrier()
        count, totals = tl.zeros([], tl.int32), tl.zeros([TILE], tl.float32)
        for start in range(0, width, TILE):
            _, scores = read_scores(logits, masks, mask, start + lane, width)
            weights = tl.exp((scores - best) / temperature)
            totals += tl.where(weights >= floor, weights, 0.0)
            count = append(scratch, count, weights, (weights >= bound) & (weights > 0))
        floor = bound
        if top_k > 0:
            floor, totals = least_kept(scratch, count, bound, top_k, True), totals * 0
            tl.debug_barrier()
            for start in range(0, count, TILE):
                weights = tl.load(scratch + start + lane, start + lane < count, 0.0)
                totals += tl.where(weights >= floor, weights, 0.0)
        if top_p < 1:
            floor = least_kept(scratch, count, floor, top_p * tl.sum(totals, 0), False)

    tile, sums = tl.arange(0, TILES_P2), tl.zeros([TILES_P2], tl.float32)
    for start in range(0, width, TILE):
        _, scores = read_scores(logits, masks, mask, start + lane, width)
        weights = tl.exp((scores - best) / temperature)
        sums = tl.where(tile == start // TILE, tl.sum(weights * (weights >= floor), 0), sums)
    found, point = find(sums, tl.load(settings + 4) * tl.sum(sums.to(tl.float64), 0), TILES_P2)
    _, scores = read_scores(logits, masks, mask, found * TILE + lane, width)
    weights = tl.exp((scores - best) / temperature)
    offset, point = find(weights * (weights >= floor), point, TILE)
    tl.store(tokens + row, found * TILE + offset)
