"""Paged attention. A layer's share of a page is [keys or values, PAGE, KV heads, head size].

Pages of int8 hold the bits of FP8 (E4M3) numbers.
"""

# mypy: allow-untyped-decorators

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq


@triton.jit
def to_fp8(x: tl.tensor) -> tl.tensor:
    """Round float32 to the nearest FP8, with ties to even, and saturate. A NaN stays one."""
    size = tl.minimum(tl.abs(x), 448.0)
    bits = size.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3)
    # The last bit of 2**14 is worth FP8's smallest step, so the addition does the rounding.
    subnormal = (size + 2.0**14).to(tl.int32, bitcast=True) & 15
    code = tl.where(x != x, 127, tl.where(size < 2.0**-6, subnormal, normal))
    return (code | (x.to(tl.int32, bitcast=True) >> 24 & -128)).to(tl.int8)


@triton.jit
def widened(stored: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Return keys or values in the queries' dtype, which holds every FP8 number exactly."""
    if stored.dtype != tl.int8:
        result = stored
    elif cuda_capability_geq(8, 9):
        result = stored.to(tl.float8e4nv, bitcast=True).to(dtype)
    else:
        # With the sign, exponent and mantissa in float16's places, only the bias is left to fix.
        bits = (stored.to(tl.int16) << 7) & -0x4080  # 0xBF80
        small = bits.to(tl.float16, bitcast=True)
        # FP8's NaN reads as 1.875 here. Only that overflows the second term, and so is NaN again.
        result = (small * 256 + small * 35_840 * 0).to(dtype)
    return result


@triton.jit
def write_kv(
    qkv: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    cosines: tl.tensor,
    sines: tl.tensor,
    qk_norm: tl.tensor,
    queries: tl.tensor,
    pages: tl.tensor,
    qkv_stride: tl.tensor,
    page_stride: tl.tensor,
    epsilon: tl.tensor,
    rope_scaling: tl.tensor,
    growth: tl.tensor,
    period: tl.tensor,
    key_scale: tl.tensor,
    value_scale: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    SIZE_P2: tl.constexpr,
    PAIRS: tl.constexpr,
    PAGE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Apply the QK norm and RoPE to a token, and store its keys and values."""
    token = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + token).to(tl.int64)
    if slot < 0:
        return
    head = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[:, None]  # of Q, then K, then V
    index = tl.arange(0, SIZE_P2)[None, :]
    inside = (head < HEADS + 2 * KV_HEADS) & (index < SIZE)
    is_query, is_value = head < HEADS, head >= HEADS + KV_HEADS
    source = qkv + token * qkv_stride + head * SIZE
    plain = tl.load(source + index, inside, 0.0).to(tl.float32)
    x = plain
    if qk_norm is not None:
        scale = tl.rsqrt(tl.sum(x * x, 1) / SIZE + epsilon)[:, None]
        gains = qk_norm + tl.where(is_query, 0, SIZE)
        x = x * scale * tl.load(gains + index, inside, 0.0)
    if PAIRS > 0:
        partner, rotated = tl.where(index < PAIRS, index + PAIRS, index - PAIRS), index < 2 * PAIRS
        y = tl.load(source + partner, inside, 0.0).to(tl.float32)
        if qk_norm is not None:
            y *= scale * tl.load(gains + partner, inside, 0.0)
        angle = token * PAIRS + index % PAIRS
        y = tl.where(index < PAIRS, -y, y) * tl.load(sines + angle)
        x = tl.where(rotated, (x * tl.load(cosines + angle) + y) * rope_scaling, x)
    if HEADS > 0:
        grown = x * (1 + growth * tl.log(1.0 + tl.load(positions + token) // period))
        queries += (token * HEADS + head) * SIZE + index
        tl.store(queries, grown.to(queries.dtype.element_ty), inside & is_query)
    if KV_HEADS > 0:
        row = slot % PAGE * KV_HEADS + head - HEADS + tl.where(is_value, (PAGE - 1) * KV_HEADS, 0)
        pages += slot // PAGE * page_stride + row * SIZE + index
        stored = tl.where(is_value, plain, x)
        if pages.dtype.element_ty == tl.int8:
            stored = to_fp8(stored / tl.where(is_value, value_scale, key_scale))
        tl.store(pages, stored.to(pages.dtype.element_ty), inside & (head >= HEADS))


@triton.jit(do_not_specialize=["window"])
def attend(
    queries: tl.tensor,
    pages: tl.tensor,
    blocks: tl.tensor,
    readers: tl.tensor,
    tables: tl.tensor,
    table_starts: tl.tensor,
    last_seen: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    parts: tl.tensor,
    weights: tl.tensor,
    page_stride: tl.tensor,
    out_stride: tl.tensor,
    scale: tl.tensor,
    value_scale: tl.tensor,
    window: tl.tensor,
    SOFTCAP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    SIZE_P2: tl.constexpr,
    PAGE: tl.constexpr,
    ROWS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Attend for one block, as `tiling.py` describes it, over one KV head.

    A row is one query head of one token, so they all share each read of a page. A split writes to
    `parts`, which is [rows, heads, SIZE], and the log of its total weight to `weights`.
    `last_seen` is None in a causal layer.
    """
    block, kv_head = blocks + tl.program_id(0) * 8, tl.program_id(1)
    count = tl.load(block + 1)
    if count == 0:
        return
    origin, table = tl.load(block + 2), tables + tl.load(table_starts + tl.load(block + 3))
    row, index = tl.arange(0, ROWS), tl.arange(0, SIZE_P2)[None, :]
    step, head, splits = row // GROUP, kv_head * GROUP + row % GROUP, tl.load(block + 7)
    live, is_own, token = step < count, splits > 0, tl.load(block) + step
    reader, is_reader = readers + token * 4, live & (splits == 0)
    token = tl.where(is_own, token, tl.load(reader, is_reader, 0)).to(tl.int64)
    position = tl.where(is_own, origin + step, tl.load(reader + 1, is_reader, 0))[:, None]
    flat, inside = token * KV_HEADS * GROUP + head, live[:, None] & (index < SIZE)
    query = tl.load(queries + flat[:, None] * SIZE + index, inside, 0.0)
    last, stop = position, origin + count
    if last_seen is not None:
        last = tl.load(last_seen + token, live, 0)[:, None]
        stop = tl.max(last) + 1

    begin, end = tl.load(block + 4), tl.load(block + 5)
    # Finite, so that a row with no visible key yet is rescaled by 1 and not by NaN.
    highest, total = tl.full([ROWS], -1e30, tl.float32), tl.full([ROWS], 0, tl.float32)
    if sinks is not None:  # The last split starts as if it had seen a key with no value.
        is_last = is_own & (end == stop)
        highest = tl.where(is_last, tl.load(sinks + head).to(tl.float32), highest)
        total += is_last.to(tl.float32)
    sums = tl.full([ROWS, SIZE_P2], 0, tl.float32)
    for start in range(begin, end, TILE):
        past = start + tl.arange(0, TILE)
        page = tl.load(table + past // PAGE, past < end, 0).to(tl.int64)
        place = (page * page_stride + (past % PAGE * KV_HEADS + kv_head) * SIZE)[:, None] + index
        stored = (past < end)[:, None] & (index < SIZE)
        key = widened(tl.load(pages + place, stored, 0), query.dtype)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
        if SOFTCAP > 0:
            scores = SOFTCAP - 2 * SOFTCAP / (tl.exp(scores * (2 / SOFTCAP)) + 1)
        seen = (past < end)[None, :] & (past[None, :] <= last) & (position - past[None, :] < window)
        scores = tl.where(seen, scores, float("-inf"))
        higher = tl.maximum(highest, tl.max(scores, 1))
        rescale, probs = tl.exp(highest - higher), tl.exp(scores - higher[:, None])
        value = widened(tl.load(pages + PAGE * KV_HEADS * SIZE + place, stored, 0), query.dtype)
        sums = tl.dot(probs.to(value.dtype), value, sums * rescale[:, None], input_precision="ieee")
        total, highest = total * rescale + tl.sum(probs, 1), higher

    total = tl.where(total == 0, 1.0, total)
    result = sums / total[:, None] * value_scale
    if splits == 1:
        whole = out + (token * out_stride + head * SIZE)[:, None] + index
        tl.store(whole, result.to(out.dtype.element_ty), inside)
    else:
        part = tl.load(block + 6) + step * splits + tl.load(reader + 2, is_reader, 0)
        part = part * KV_HEADS * GROUP + head
        tl.store(parts + part[:, None] * SIZE + index, result, inside)
        tl.store(weights + part, highest + tl.log(total), live)


@triton.jit
def merge(
    merges: tl.tensor,
    parts: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    out_stride: tl.tensor,
    HEADS: tl.constexpr,
    HEADS_AT_ONCE: tl.constexpr,
    SIZE: tl.constexpr,
    SIZE_P2: tl.constexpr,
    SPLITS_P2: tl.constexpr,
) -> None:
    """Merge the splits' partial results for some heads of one token."""
    entry = merges + tl.program_id(0) * 4
    token, splits = tl.load(entry).to(tl.int64), tl.load(entry + 2)
    if splits == 0:
        return
    head = tl.program_id(1) * HEADS_AT_ONCE + tl.arange(0, HEADS_AT_ONCE)[:, None, None]
    split, index = tl.arange(0, SPLITS_P2)[None, :, None], tl.arange(0, SIZE_P2)[None, None, :]
    part, present = (tl.load(entry + 1) + split) * HEADS + head, (head < HEADS) & (split < splits)
    logs = tl.load(weights + part, present, -1e30)
    shares = tl.exp(logs - tl.max(logs, 1, keep_dims=True))
    results = tl.load(parts + part * SIZE + index, present & (index < SIZE), 0.0)
    result = tl.sum(results * shares, 1, keep_dims=True) / tl.sum(shares, 1, keep_dims=True)
    out += token * out_stride + head * SIZE + index
    tl.store(out, result.to(out.dtype.element_ty), (head < HEADS) & (index < SIZE))
