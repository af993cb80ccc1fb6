"""Matrices of one shape and kind, on the device in the layout that `kernels/products.py` reads."""

import copy
from typing import NamedTuple

import torch
from torch.nn.functional import pad
from triton import cdiv

from endstop.worker.cuda.kernels.products import WORDS
from endstop.worker.weights.blocks import BLOCK_TYPES, Blocks
from endstop.worker.weights.matrix import Projection, Quantised

_WHOLE_ROW = 2**30  # as a group's size, so that one compiled kernel serves rows of any length
_IN_A_WORD = {"int4": 8, "mxfp4": 8, "int8": 4, "fp8": 4, "dense": 4}
_IN_A_WORD |= {kind: 4 if each.bits == 8 else 8 for kind, each in BLOCK_TYPES.items()}
_GGUF_GROUP = 64  # Each block type has 32 bits of scales for this many inputs.
_HIGHS = {5: torch.uint8, 6: torch.int16}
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
        if isinstance(matrix, torch.Tensor):
            return cls("dense", _WHOLE_ROW, outputs, inputs, biased)
        if isinstance(matrix, Blocks):
            return cls(matrix.kind, _GGUF_GROUP, outputs, inputs, biased)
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
        A GGUF matrix keeps its own scales: two float16, four int8, or two pairs of int8 with mins.
        """
        self.highs: torch.Tensor | None = None
        """The bits above the fourth in GGUF's values of 5 and 6 bits, an entry for each word."""
        self.block_scales: torch.Tensor | None = None
        """A K-quant's two float16 for each block, which multiply its int8 scales and mins."""
        if layout.kind == "dense":
            self.values = zeros(dtype, layout.outputs, layout.inputs)
        else:
            # A block of outputs has each step's words in one run of memory.
            self.values = zeros(torch.int32, layout.steps, layout.outputs, WORDS.value)
            self.scales = zeros(torch.int32, layout.groups, layout.outputs)
        if gguf := BLOCK_TYPES.get(layout.kind):
            if gguf.bits in _HIGHS:
                self.highs = zeros(_HIGHS[gguf.bits], *self.values.shape[1:])
            if gguf.block > gguf.group:
                self.block_scales = zeros(torch.int32, layout.inputs // gguf.block, layout.outputs)

    @property
    def packed(self) -> tuple[torch.Tensor | None, ...]:
        """The weights, in the order in which the kernels take them."""
        return self.values, self.highs, self.scales, self.block_scales

    @classmethod
    def of(cls, projection: Projection, dtype: torch.dtype, device: torch.device) -> "Stack":
        matrix, bias, *_ = projection
        if not isinstance(matrix, torch.Tensor):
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
        if isinstance(matrix, torch.Tensor):
            self.values[index] = matrix
            return
        rows = cdiv(_CHUNK_WEIGHTS, self.layout.inputs)
        for top in range(0, self.layout.outputs, rows):
            chunk = matrix[top : top + rows]
            for whole, part in zip(self.packed, _packed(chunk, self.layout), strict=True):
                if whole is not None and part is not None:
                    whole[index, : part.shape[1], top : top + rows] = part.transpose(0, 1)
        if isinstance(matrix, Quantised) and matrix.order is not None:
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


def _packed(matrix: Quantised | Blocks, layout: StackLayout) -> tuple[torch.Tensor | None, ...]:
    """Return a matrix's share of `Stack.packed`, with the outputs first."""
    if isinstance(matrix, Quantised):
        scales = (matrix.scales.view(torch.int32) + 128) & -256 | matrix.zeros
        return _words(_fields(matrix.unpacked(), layout)), None, scales, None
    values, scales, sub_scales, min_scales, mins = matrix.fields()
    fields, highs, bits = _fields(values, layout), None, matrix.type.bits
    if bits in _HIGHS:
        shifts = torch.arange(8, dtype=_HIGHS[bits], device=values.device) * (bits - 4)
        fields, highs = fields & 15, (fields >> 4 << shifts).sum(3, dtype=_HIGHS[bits])
    if sub_scales is None:
        return _words(fields), highs, _interleaved(pad(scales, (0, scales.shape[1] % 2))), None
    if mins is None or min_scales is None:
        return _words(fields), highs, _interleaved(sub_scales), _interleaved(scales, scales * 0)
    return _words(fields), highs, _interleaved(sub_scales, mins), _interleaved(scales, min_scales)


def _fields(values: torch.Tensor, layout: StackLayout) -> torch.Tensor:
    """uint8 [outputs, steps, WORDS, the fields of a word]"""
    values = pad(values, (0, -layout.inputs % layout.step))
    return values.reshape(len(values), layout.steps, -1, WORDS.value).transpose(2, 3)


def _words(fields: torch.Tensor) -> torch.Tensor:
    """int32 [outputs, steps, WORDS]"""
    if fields.shape[3] == 8:
        fields = fields[..., 0::2] | fields[..., 1::2] << 4
    return fields.contiguous().view(torch.int32)[..., 0]


def _interleaved(*parts: torch.Tensor) -> torch.Tensor:
    """Interleave the parts' columns, and view each row as int32."""
    return torch.stack(parts, 2).flatten(1).view(torch.int32)
