"""Norms, gates, sums and rounding. A launcher takes some columns of a buffer, in any float type."""

# mypy: allow-untyped-decorators

import torch
import triton
import triton.language as tl
from triton import cdiv, next_power_of_2

from endstop.worker.model.program import Glu, Norm

_BLOCK = 1024
FP8_MAX = tl.constexpr(448.0)


def normalise(x: torch.Tensor, out: torch.Tensor, norm: Norm, add: bool = False) -> None:
    width = len(norm.gains)
    runs, width_p2 = x.shape[1] // width, next_power_of_2(width)
    at_once = min(max(_BLOCK // width_p2, 1), next_power_of_2(runs))
    rms_norm[len(x), cdiv(runs, at_once)](
        *(x, norm.gains, out, x.stride(0), out.stride(0), runs, norm.epsilon),
        *(width, width_p2, at_once, add),
        num_warps=8 if width > _BLOCK else 4,
    )


def gate(x: torch.Tensor, by: torch.Tensor, out: torch.Tensor, glu: Glu | None) -> None:
    """`out = glu(by, x)`, or with no GLU, `x * sigmoid(by)`. `by` may be a single column."""
    gated[len(x), cdiv(x.shape[1], _BLOCK)](
        *(x, by, out, x.stride(0), by.stride(0), out.stride(0), x.shape[1]),
        *map(float, glu or Glu()),
        *(glu is not None, int(by.shape[1] > 1), _BLOCK),
    )


def mix(
    x: torch.Tensor,
    out: torch.Tensor,
    scale: float = 1.0,
    keep: float = 0.0,
    rows: torch.Tensor | None = None,
) -> None:
    """`out = keep * out + scale * x`

    `rows` gives each row of `out` its row of `x`, counting from 1. A 0 leaves the row as it is.
    """
    mixed[len(out), cdiv(x.shape[1], _BLOCK)](
        x, out, rows, x.stride(0), out.stride(0), x.shape[1], float(scale), float(keep), _BLOCK
    )


def round_to_fp8(x: torch.Tensor, out: torch.Tensor, scales: torch.Tensor) -> None:
    """Write the bits of float8_e4m3fn, and a scale for each run of a row. Extra rows get zeros.

    `out` is contiguous, and `scales` is [rows, runs] with each of its columns contiguous.
    """
    runs, width = scales.shape[1], x.shape[1] // scales.shape[1]
    width_p2 = next_power_of_2(width)
    at_once = max(_BLOCK // width_p2, 1)
    rounded_to_fp8[len(out), cdiv(runs, at_once)](
        *(x, out, scales, x.stride(0), len(x), runs, width, width_p2, at_once),
        num_warps=min(max(width_p2 // _BLOCK, 4), 16),
    )


def keep_own_ranks(x: torch.Tensor, adapters: torch.Tensor, owners: torch.Tensor) -> None:
    """Clear each column of contiguous `x` whose owner isn't the row's adapter."""
    own_ranks[len(x), cdiv(len(owners), _BLOCK)](x, adapters, owners, len(owners), _BLOCK)


@triton.jit
def rms_norm(
    x: tl.tensor,
    gains: tl.tensor,
    out: tl.tensor,
    x_stride: tl.tensor,
    out_stride: tl.tensor,
    runs: tl.tensor,
    epsilon: tl.tensor,
    WIDTH: tl.constexpr,
    WIDTH_P2: tl.constexpr,
    RUNS: tl.constexpr,
    ADD: tl.constexpr,
) -> None:
    token, index = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH_P2)[None, :]
    run = tl.program_id(1) * RUNS + tl.arange(0, RUNS)[:, None]
    column, inside = run * WIDTH + index, (run < runs) & (index < WIDTH)
    values = tl.load(x + token * x_stride + column, inside, 0.0).to(tl.float32)
    values *= tl.rsqrt(tl.sum(values * values, 1) / WIDTH + epsilon)[:, None]
    values *= tl.load(gains + index, index < WIDTH, 0.0)
    out += token * out_stride + column
    if ADD:
        values += tl.load(out, inside, 0.0)
    tl.store(out, values.to(out.dtype.element_ty), inside)


@triton.jit
def gated(
    x: tl.tensor,
    by: tl.tensor,
    out: tl.tensor,
    x_stride: tl.tensor,
    by_stride: tl.tensor,
    out_stride: tl.tensor,
    width: tl.tensor,
    slope: tl.tensor,
    cubic: tl.tensor,
    limit: tl.tensor,
    shift: tl.tensor,
    GLU: tl.constexpr,
    BY_STEP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = column < width
    up = tl.load(x + token * x_stride + column, inside, 0.0).to(tl.float32)
    opening = tl.load(by + token * by_stride + column * BY_STEP, inside, 0.0).to(tl.float32)
    if GLU:
        # Unlike `minimum`, these keep a NaN.
        opening = tl.where(opening > limit, limit, opening)
        up = (tl.where(up > limit, limit, tl.where(up < -limit, -limit, up)) + shift) * opening
        opening *= slope + cubic * opening * opening
    result = up / (1 + tl.exp(-opening))
    tl.store(out + token * out_stride + column, result.to(out.dtype.element_ty), inside)


@triton.jit
def mixed(
    x: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    x_stride: tl.tensor,
    out_stride: tl.tensor,
    width: tl.tensor,
    scale: tl.tensor,
    keep: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, row = column < width, token
    if rows is not None:
        row = tl.load(rows + token).to(tl.int64) - 1
        inside &= row >= 0
    out += token * out_stride + column
    result = tl.load(x + row * x_stride + column, inside, 0.0).to(tl.float32) * scale
    result += tl.load(out, inside & (keep != 0), 0.0).to(tl.float32) * keep
    tl.store(out, result.to(out.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["tokens"])
def rounded_to_fp8(
    x: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    x_stride: tl.tensor,
    tokens: tl.tensor,
    runs: tl.tensor,
    WIDTH: tl.constexpr,
    WIDTH_P2: tl.constexpr,
    RUNS: tl.constexpr,
) -> None:
    token, index = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH_P2)[None, :]
    run = tl.program_id(1) * RUNS + tl.arange(0, RUNS)[:, None]
    column, inside = run * WIDTH + index, (run < runs) & (index < WIDTH)
    values = tl.load(x + token * x_stride + column, inside & (token < tokens), 0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(values), 1, keep_dims=True), 1e-10) * (1 / FP8_MAX)
    tl.store(scales + run * tl.num_programs(0) + token, scale, run < runs)
    # Triton's own cast rounds twice on Ada (triton#11753). So the exponent gets FP8's bias, and
    # the last 20 bits are rounded off, with ties to even. The `minimum` keeps a NaN a NaN.
    bits = (values / scale * 2.0**-120).to(tl.int32, bitcast=True)
    size = tl.minimum(bits & 0x7FFFFFFF, 0x7F << 20)
    rounded = (size + 0x7FFFF + (size >> 20 & 1)) >> 20 | bits >> 24 & 0x80
    tl.store(out + token * runs * WIDTH + column, rounded.to(tl.uint8), inside)


@triton.jit
def own_ranks(
    x: tl.tensor, adapters: tl.tensor, owners: tl.tensor, width: tl.tensor, BLOCK: tl.constexpr
) -> None:
    token, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    foreign = tl.load(owners + column, column < width, 0) != tl.load(adapters + token)
    tl.store(x + token * width + column, 0.0, foreign & (column < width))
