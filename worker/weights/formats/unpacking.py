"""The steps that the format readers share. They work on packed values, on the tensors' device."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Literal

import torch

from endstop.contract.errors import StartupError
from endstop.worker.weights.files import Tensors
from endstop.worker.weights.formats.declared import WHOLE, ScaleTile
from endstop.worker.weights.matrix import Quantised

INTEGER_KINDS: dict[int, Literal["int4", "int8"]] = {4: "int4", 8: "int8"}


def stored_matrix(tensors: Tensors, name: str, *dtypes: torch.dtype) -> torch.Tensor:
    tensor = tensors[name]
    if tensor.dtype not in dtypes or tensor.ndim != 2 or not tensor.numel():
        raise misfit(name, tensor)
    return tensor


def stored_scales(tensors: Tensors, name: str) -> torch.Tensor:
    """Return a 2-D float32 tensor. A single number or a vector becomes a column."""
    tensor = tensors[name]
    if not tensor.is_floating_point() or tensor.ndim > 2 or not tensor.numel():
        raise misfit(name, tensor)
    return (tensor if tensor.ndim == 2 else tensor.reshape(-1, 1)).float()


def misfit(name: str, tensor: torch.Tensor) -> StartupError:
    return StartupError(
        f"{name} is {tensor.dtype} {list(tensor.shape)}, which doesn't fit the quantisation "
        "that the config declares"
    )


def as_bytes(words: torch.Tensor) -> torch.Tensor:
    """View int32 [rows, n] as uint8 [rows, 4 * n], with each word's lowest byte first."""
    return words.contiguous().flatten().view(torch.uint8).view(len(words), -1)


def unpack(words: torch.Tensor, bits: int) -> torch.Tensor:
    """Unpack int32 [rows, n] to uint8 [rows, n * 32 / bits], each word's lowest bits first."""
    data = as_bytes(words)
    return data if bits == 8 else torch.stack((data & 15, data >> 4), -1).flatten(1)


def assemble(
    layer: str,
    kind: Literal["int4", "int8", "fp8"],
    values: torch.Tensor,
    scales: torch.Tensor,
    zeros: torch.Tensor | int,
    tiles: Iterable[ScaleTile],
) -> Quantised:
    """`scales` and `zeros` have an entry for each tile, so their shape selects one of `tiles`."""
    if isinstance(zeros, int):
        zeros = torch.full_like(scales, zeros, dtype=torch.uint8)
    matrix = Quantised(kind, values, 0, scales, zeros)
    outputs, inputs = matrix.shape
    sizes = [(_side(tile.outputs, outputs), _side(tile.inputs, inputs)) for tile in tiles]
    fitting = [(h, w) for h, w in sizes if scales.shape == (-(-outputs // h), -(-inputs // w))]
    if not fitting or zeros.shape != scales.shape:
        raise StartupError(
            f"{layer} has {[outputs, inputs]} weights, {list(scales.shape)} scales and "
            f"{list(zeros.shape)} zero points, which don't fit the groups that the config declares"
        )
    # Where two group sizes give as many groups, the one that divides the row is the layer's.
    height, group = min(fitting, key=lambda size: inputs % size[1] > 0)
    rows = torch.arange(outputs, device=values.device) // height
    return replace(matrix, group=group, scales=scales[rows], zeros=zeros[rows])


def in_group_order(matrix: Quantised, tensors: Tensors, name: str) -> Quantised:
    """Sort an act-order matrix's columns so that each group is contiguous.

    The tensor `name` (a `g_idx`) gives each input's group.
    """
    if name not in tensors:
        return matrix
    groups = tensors[name]
    if groups.shape != matrix.shape[1:] or groups.dtype not in (torch.int32, torch.int64):
        raise misfit(name, groups)
    runs = torch.arange(len(groups), device=groups.device) // matrix.group
    # Some writers leave it all 0 or all -1 when there is no order.
    if groups.max() <= 0 or torch.equal(groups.long(), runs):
        return matrix
    ordered, order = groups.long().sort(stable=True)
    if not torch.equal(ordered, runs):
        raise StartupError(f"{name} doesn't put {matrix.group} inputs in each group")
    columns = matrix.values.T.contiguous()  # Gathering rows is much quicker than gathering columns.
    if matrix.kind == "int4":
        nibbles = torch.stack((columns & 15, columns >> 4), 1).flatten(0, 1)
        columns = nibbles.index_select(0, order[1::2]).bitwise_left_shift_(4)
        columns |= nibbles.index_select(0, order[0::2])
    else:
        columns = columns.index_select(0, order)
    return replace(matrix, values=columns.T.contiguous(), order=order.int())


def _side(declared: int, whole: int) -> int:
    return whole if declared == WHOLE else min(declared, whole)
