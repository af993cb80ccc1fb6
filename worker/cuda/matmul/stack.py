"""Matrices of one shape and kind, on the device in the layout that `kernels/products.py` reads."""

import copy
from typing import NamedTuple

import torch
from torch.nn.functional import pad
from triton import cdiv

from endstop.worker.cuda.kernels.products import WORDS
from endstop.worker.weights.matrix import Projection, Quantised

_WHOLE_ROW = 2**30  # as a group's size, so that one compiled kernel serves rows of any length
_IN_A_WORD = {"int4": 8, "mxfp4": 8, "int8": 4, "fp8": 4, "dense": 4}
_CHUNK_WEIGHTS = 2**25


class StackLayout(NamedTuple):
    """What the matrices of a stack have in common."""

    kind: str
    group: int
    outputs: int
    inputs: int
    biased: bool

    @classmethod
    def of(cls, projection: Projection) -> "StackLayout":
        matrix, biased = projection.matrix, projection.bias is not None
        outputs, inputs = matrix.shape
        if not isinstance(matrix, Quantised):
            return cls("dense", _WHOLE_ROW, outputs, inputs, biased)
        group = matrix.group if matrix.group < inputs else _WHOLE_ROW
        return cls(matrix.kind, group, outputs, inputs, biased)

    @property
    def step(self) -> int:
        """How many inputs a kernel reads at a time."""
        return _IN_A_WORD[self.kind] * int(WORDS.value)

    @property
    def steps(self) -> int:
        return -(-self.inputs // self.step)

    @property
    def groups(self) -> int:
        """The number of groups, including those in the last step's padding."""
        return -(-self.steps * self.step // self.group)


class Stack:
    """A layer's experts, or one linear layer. It is filled one matrix at a time."""

    def __init__(
        self, layout: StackLayout, count: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        def zeros(dtype: torch.dtype, *shape: int) -> torch.Tensor:
            return torch.zeros(count, *shape, dtype=dtype, device=device)

        self.layout = layout
        self.biases = zeros(dtype, layout.outputs) if layout.biased else None
        self.orders: torch.Tensor | None = None
        """int32 [count, inputs], once any matrix has an order."""
        self.scales: torch.Tensor | None = None
        """Each scale is a float32 with the zero point in place of its last 8 bits.

        One load then brings both. A 16-bit scale is exact, and any other is off by at most 2**-16.
        """
        if layout.kind == "dense":
            self.values = zeros(dtype, layout.outputs, layout.inputs)
        else:
            # A block of outputs has each step's words in one run of memory.
            self.values = zeros(torch.int32, layout.steps, layout.outputs, WORDS.value)
            self.scales = zeros(torch.int32, layout.groups, layout.outputs)

    @classmethod
    def of(cls, projection: Projection, dtype: torch.dtype, device: torch.device) -> "Stack":
        matrix, bias, *_ = projection
        if isinstance(matrix, Quantised):
            stack = cls(StackLayout.of(projection), 1, dtype, device)
            stack.fill(0, projection)
        else:  # The matrix isn't copied, since a tied head is the embedding's own tensor.
            stack = cls(StackLayout.of(projection), 0, dtype, device)
            stack.values = matrix.to(device, dtype).contiguous()[None]
            stack.biases = None if bias is None else bias.to(device, dtype)[None]
        return stack

    def fill(self, index: int, projection: Projection) -> None:
        matrix = projection.matrix
        if self.biases is not None and projection.bias is not None:
            self.biases[index] = projection.bias
        if not isinstance(matrix, Quantised):
            self.values[index] = matrix
            return
        assert self.scales is not None
        rows = cdiv(_CHUNK_WEIGHTS, self.layout.inputs)
        for top in range(0, self.layout.outputs, rows):
            chunk, place = matrix[top : top + rows], slice(top, top + rows)
            self.values[index, :, place] = _words(chunk, self.layout).transpose(0, 1)
            scales = (chunk.scales.view(torch.int32) + 128) & -256 | chunk.zeros
            self.scales[index, : scales.shape[1], place] = scales.T
        if matrix.order is not None:
            if self.orders is None:
                plain = torch.arange(self.layout.inputs, dtype=torch.int32)
                self.orders = plain.to(self.values.device).repeat(len(self.values), 1)
            self.orders[index] = matrix.order

    def copy_of(self, index: int) -> "Stack":
        """Copy one matrix into a stack of its own."""
        alone = copy.copy(self)
        for name, part in vars(self).items():
            if isinstance(part, torch.Tensor):
                setattr(alone, name, part[index : index + 1].clone())
        return alone


def _words(matrix: Quantised, layout: StackLayout) -> torch.Tensor:
    """int32 [outputs, steps, WORDS]"""
    values = pad(matrix.unpacked(), (0, -layout.inputs % layout.step))
    fields = values.reshape(len(values), layout.steps, -1, WORDS.value).transpose(2, 3)
    if layout.step == 8 * WORDS.value:
        fields = fields[..., 0::2] | fields[..., 1::2] << 4
    return fields.contiguous().view(torch.int32)[..., 0]
