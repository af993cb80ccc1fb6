"""The steps that the format readers share. They work on packed values, on the tensors' device."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal

import torch

from endstop.contract.errors import StartupError
from endstop.worker.weights.files import Tensors
from endstop.worker.weights.formats.declared import WHOLE, Scheme
from endstop.worker.weights.matrix import Quantised

INTEGER_KINDS: dict[int, Literal["int4", "int8"]] = {4: "int4", 8: "int8"}


def as_bytes(words: torch.Tensor) -> torch.Tensor:
    """View int32 [rows, n] as uint8 [rows, 4 * n], with each word's lowest byte first."""
    return words.contiguous().flatten().view(torch.uint8).view(len(words), -1)


def unpack(words: torch.Tensor, bits: int) -> torch.Tensor:
    """Unpack int32 [rows, n] to uint8 [rows, n * 32 / bits], each word's lowest bits first."""
    data = as_bytes(words)
    return data if bits == 8 else torch.stack((data & 15, data >> 4), -1).flatten(1)


@dataclass(frozen=True)
class StoredLayer:
    """One quantised layer in a checkpoint. Each of its tensors is found by its name's suffix."""

    tensors: Tensors
    name: str

    def __contains__(self, suffix: str) -> bool:
        return self.name + suffix in self.tensors

    def __getitem__(self, suffix: str) -> torch.Tensor:
        return self.tensors[self.name + suffix]

    def matrix(self, suffix: str, *dtypes: torch.dtype) -> torch.Tensor:
        tensor = self[suffix]
        if tensor.dtype not in dtypes or tensor.ndim != 2 or not tensor.numel():
            raise self.misfit(suffix, tensor)
        return tensor

    def scales(self, suffix: str) -> torch.Tensor:
        """Return a 2-D float32 tensor. A single number or a vector becomes a column."""
        tensor = self[suffix]
        if not tensor.is_floating_point() or tensor.ndim > 2 or not tensor.numel():
            raise self.misfit(suffix, tensor)
        return (tensor if tensor.ndim == 2 else tensor.reshape(-1, 1)).float()

    def misfit(self, suffix: str, tensor: torch.Tensor) -> StartupError:
        return StartupError(
            f"{self.name}{suffix} is {tensor.dtype} {list(tensor.shape)}, which doesn't fit the "
            "quantisation that the config declares"
        )

    def assemble(
        self,
        kind: Literal["int4", "int8", "fp8"],
        values: torch.Tensor,
        scales: torch.Tensor,
        zeros: torch.Tensor | int,
        schemes: Iterable[Scheme],
    ) -> Quantised:
        """`scales` and `zeros` have an entry for each tile, so their shape selects a scheme."""
        if isinstance(zeros, int):
            zeros = torch.full_like(scales, zeros, dtype=torch.uint8)
        matrix = Quantised(kind, values, 0, scales, zeros)
        outputs, inputs = matrix.shape
        sizes = [(_side(s.tile.outputs, outputs), _side(s.tile.inputs, inputs)) for s in schemes]
        fitting = [(h, w) for h, w in sizes if scales.shape == (-(-outputs // h), -(-inputs // w))]
        if not fitting or zeros.shape != scales.shape:
            raise StartupError(
                f"{self.name} has {[outputs, inputs]} weights, {list(scales.shape)} scales and "
                f"{list(zeros.shape)} zero points, which don't fit the groups that the config "
                "declares"
            )
        # Where two group sizes give as many groups, the one that divides the row is the layer's.
        height, group = min(fitting, key=lambda size: inputs % size[1] > 0)
        rows = torch.arange(outputs, device=values.device) // height
        return replace(matrix, group=group, scales=scales[rows], zeros=zeros[rows])

    def in_group_order(self, matrix: Quantised, g_idx: str) -> Quantised:
        """Sort an act-order matrix's columns by group. `g_idx` holds each column's group."""
        if g_idx not in self:
            return matrix
        groups = self[g_idx]
        if groups.shape != matrix.shape[1:] or groups.dtype not in (torch.int32, torch.int64):
            raise self.misfit(g_idx, groups)
        runs = torch.arange(len(groups), device=groups.device) // matrix.group
        # Some writers leave it all 0 or all -1 when there is no order.
        if groups.max() <= 0 or torch.equal(groups.long(), runs):
            return matrix
        ordered, order = groups.long().sort(stable=True)
        if not torch.equal(ordered, runs):
            raise StartupError(
                f"{self.name}{g_idx} doesn't put {matrix.group} inputs in each group"
            )
        columns = matrix.values.T.contiguous()  # Rows are much quicker to gather than columns.
        if matrix.kind == "int4":
            nibbles = torch.stack((columns & 15, columns >> 4), 1).flatten(0, 1)
            columns = nibbles.index_select(0, order[1::2]).bitwise_left_shift_(4)
            columns |= nibbles.index_select(0, order[0::2])
        else:
            columns = columns.index_select(0, order)
        return replace(matrix, values=columns.T.contiguous(), order=order.int())


def _side(declared: int, whole: int) -> int:
    return whole if declared == WHOLE else min(declared, whole)
