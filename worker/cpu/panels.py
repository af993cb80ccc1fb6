"""Arranges a matrix's rows as panels, in the layouts that the kernels read.

A matrix is cut into panels of COLUMNS outputs, each of which is read once from start to end. A
panel is a list of rows, and a row is COLUMNS words of 32 bits. The panels of quantised weights are
described in `kernels/matmul/layouts.py`.
"""

import torch

from endstop.worker.cpu.kernels.matmul.layouts import INT12_GROUP, INT12_ZERO, MXFP4_ZERO, Layout
from endstop.worker.cpu.kernels.matmul.matrix import BFLOAT16_DOT, padded
from endstop.worker.cpu.kernels.tile import COLUMNS
from endstop.worker.cpu.kernels.vectors import FP8_FACTOR, LANES
from endstop.worker.weights.blocks import Blocks
from endstop.worker.weights.matrix import Quantised
from endstop.worker.weights.rounding import SHORT_SCALE_BIAS, short_scales


def by_panel(matrix: torch.Tensor, multiple: int = 1) -> torch.Tensor:
    """Return [panels, COLUMNS, inputs], padded with zeros to a multiple of inputs."""
    if any(padding := (0, -matrix.shape[1] % multiple, 0, -len(matrix) % COLUMNS)):
        matrix = torch.nn.functional.pad(matrix, padding)
    return matrix.reshape(padded(len(matrix)) // COLUMNS, COLUMNS, -1)


def float_panels(weight: torch.Tensor, storage: int) -> torch.Tensor:
    if storage == BFLOAT16_DOT:  # A word has two inputs of one output.
        return by_panel(weight.detach(), 2).contiguous().view(torch.int32).mT.flatten(1)
    halves = by_panel(weight.detach()).view(-1, 2, LANES, weight.shape[1])
    # In bfloat16 a word has one output from each half, as a shift and a mask then widen both.
    order = (0, 3, 2, 1) if weight.dtype == torch.bfloat16 else (0, 3, 1, 2)
    return halves.permute(order).contiguous().flatten(1).view(torch.int32)


def int12_panels(weight: torch.Tensor, layout: Layout) -> torch.Tensor:
    """Round 16-bit floats to 12-bit integers, with a scale for each group."""
    groups = by_panel(weight.detach(), INT12_GROUP).float().unflatten(2, (-1, INT12_GROUP))
    scales = torch.maximum(groups.amax(3), -groups.amin(3)) / (INT12_ZERO - 1)
    levels = groups.div_(scales.clamp(min=1e-37)[..., None]).round_().add_(INT12_ZERO)
    values = levels.to(torch.int16).flatten(2).flatten(0, 1)[:, : weight.shape[1]]
    return _interleaved(_rows(scales.flatten(0, 1), 1), _spans(values, layout), INT12_GROUP, layout)


def quantised_panels(matrix: Quantised, layout: Layout, group: int) -> torch.Tensor:
    """`group` divides the matrix's own group, whose scale is then repeated."""
    scales, zeros = matrix.scales, matrix.zeros
    if matrix.kind == "mxfp4":
        scales, zeros = scales / 2, zeros + MXFP4_ZERO
    if matrix.kind == "fp8":
        headers = _rows(scales * FP8_FACTOR, 1)
    elif layout.header.words == COLUMNS:
        headers = _rows(scales.contiguous().view(torch.int32) & ~255 | zeros, 1)
    else:
        shorts = (short_scales(scales).view(torch.int32) >> 13) - (SHORT_SCALE_BIAS << 10)
        low, high = _rows(shorts | zeros, 1).split(LANES, 2)
        headers = low | high << 16
    headers = headers[:, torch.arange(0, matrix.shape[1], group) // matrix.group]
    return _interleaved(headers, _spans(matrix.unpacked(), layout), group, layout)


def block_panels(matrix: Blocks, layout: Layout) -> torch.Tensor:
    values, scales, sub_scales, min_scales, mins = matrix.fields()
    parts = [_rows(scales, 1)]
    if sub_scales is not None:
        spans = layout.group // layout.span
        parts += [_rows(scales if min_scales is None else min_scales, 1), _rows(sub_scales, spans)]
        parts += [] if mins is None else [_rows(mins, spans)]
    return _interleaved(torch.cat(parts, 2), _spans(values, layout), layout.group, layout)


def _rows(table: torch.Tensor, count: int) -> torch.Tensor:
    """Turn [outputs, entries] into [panels, entries / count, the words of `count` rows]."""
    rows = by_panel(table, count).mT
    return rows.reshape(len(rows), -1, count * COLUMNS).contiguous().view(torch.int32)


def _spans(values: torch.Tensor, layout: Layout) -> torch.Tensor:
    """Turn unsigned [outputs, inputs] into [panels, spans, words]."""
    inputs, bits = layout.product.inputs, layout.bits
    if inputs == 1:
        return _rows(values, layout.span)
    # The lanes of a word are shifted together, and a mask keeps each one's bits out of the next.
    lane, ones = (16, 0x00010001) if inputs == 2 else (8, 0x01010101)
    lanes = by_panel(values.to(torch.int16) if inputs == 2 else values, layout.span)
    words = (
        lanes.contiguous().view(torch.int32).view(len(lanes), COLUMNS, -1, layout.span // inputs)
    )
    steps = words.permute(3, 0, 2, 1).contiguous()
    rows = steps.new_zeros(len(steps) * bits // lane, *steps.shape[1:])
    for number, step in enumerate(steps):
        row, shift = divmod(number * bits, lane)
        if (room := lane - shift) < bits:
            rows[row + 1] |= step >> room & (2 ** (bits - room) - 1) * ones
            step &= (2**room - 1) * ones
        rows[row] |= step << shift
    return rows.permute(1, 2, 0, 3).flatten(2)


def _interleaved(
    headers: torch.Tensor, spans: torch.Tensor, group: int, layout: Layout
) -> torch.Tensor:
    """Put each group's header before its spans. The last group may be short."""
    each = group // layout.span
    whole = spans.shape[1] // each
    groups = spans[:, : whole * each].reshape(len(spans), whole, each * spans.shape[2])
    body = torch.cat((headers[:, :whole], groups), 2)
    return torch.cat(
        [part.flatten(1) for part in (body, headers[:, whole:], spans[:, whole * each :])], 1
    )
