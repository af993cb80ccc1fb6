"""One description of a matrix. Each file format is read into it, and each device packs from it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, Self

import torch

from endstop.worker.weights.blocks import Blocks

GROUP_STEP = 16
"""A group's size is a multiple of this, unless the group is a whole row."""
MXFP4_VALUES = tuple(sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6))
_NIBBLES = ("int4", "mxfp4")


@dataclass(frozen=True)
class Quantised:
    """`weight[o, order[j]] = (values[o, j] - zeros[o, j // group]) * scales[o, j // group]`"""

    kind: Literal["int4", "int8", "fp8", "mxfp4"]
    values: torch.Tensor
    """uint8 [outputs, inputs]. Integers are unsigned, and fp8 is the bits of a float8_e4m3fn.

    int4 and mxfp4 are [outputs, inputs / 2], with the even input in the low half of each byte.
    An mxfp4 value is an index into `MXFP4_VALUES`.
    """
    group: int
    """How many inputs share a scale and a zero point. The last group may be short."""
    scales: torch.Tensor  # float32 [outputs, groups]
    zeros: torch.Tensor  # uint8 [outputs, groups], and all 0 for floats
    order: torch.Tensor | None = None
    """int32 [inputs]: each column's original input, if the columns were sorted for act-order."""
    exact: bool = True
    """False if it was quantised at load. A kernel may then quantise its inputs coarsely too."""
    fp8_inputs: bool = False
    """True if the checkpoint was made for inputs that are rounded to FP8 too (W8A8)."""

    @property
    def shape(self) -> tuple[int, int]:
        outputs, width = self.values.shape
        return outputs, 2 * width if self.kind in _NIBBLES else width

    def __getitem__(self, rows: slice | torch.Tensor) -> Self:
        return replace(
            self, values=self.values[rows], scales=self.scales[rows], zeros=self.zeros[rows]
        )

    def unpacked(self) -> torch.Tensor:
        """Return `values` with a byte for each input."""
        if self.kind not in _NIBBLES:
            return self.values
        return torch.stack((self.values & 15, self.values >> 4), -1).flatten(1)

    def dequantise(self) -> torch.Tensor:
        """Return the float32 matrix, with its inputs in their original order."""
        values, inputs = self.unpacked(), self.shape[1]
        if self.kind == "mxfp4":
            values = self.scales.new_tensor(MXFP4_VALUES)[values.int()]
        values = (values.view(torch.float8_e4m3fn) if self.kind == "fp8" else values).float()
        zeros, scales = (
            each.repeat_interleave(self.group, 1)[:, :inputs] for each in (self.zeros, self.scales)
        )
        weight = values.sub_(zeros).mul_(scales)
        return weight if self.order is None else weight[:, self.order.argsort()]


Matrix = torch.Tensor | Quantised | Blocks
"""[outputs, inputs]"""


class LowRank(NamedTuple):
    """One LoRA adapter's term for one matrix: `x @ down.T @ up.T`. Its scale is part of `up`."""

    down: torch.Tensor  # [rank, inputs]
    up: torch.Tensor  # [outputs, rank]


Terms = Mapping[str, LowRank]
"""An adapter's terms. The keys are the layers' `plain_name`s."""
TermFinder = Callable[[Terms], LowRank | None]


class Projection(NamedTuple):
    """A linear layer's weights: its matrix, bias and LoRA terms."""

    matrix: Matrix
    bias: torch.Tensor | None = None
    adapters: tuple[LowRank | None, ...] = ()
    """There is an entry for each served adapter, which is None if it skips this layer."""
    term_in: TermFinder | None = None
    """Makes this layer's term for an adapter that is added later. None if it can't be adapted."""

    def select(self, rows: torch.Tensor) -> "Projection":
        """Return the layer with only these outputs, in this order."""
        bias = None if self.bias is None else self.bias[rows]
        terms = tuple(_select_term(term, rows) for term in self.adapters)
        find = self.term_in  # The closure mustn't hold `self`, and with it the unpacked matrix.
        later = (lambda terms: _select_term(find(terms), rows)) if find else None
        return Projection(self.matrix[rows], bias, terms, later)


class CannotJoin(Exception):
    """The matrices are stored in different ways, so they can't be fused into one matmul."""


def pack_nibbles(values: torch.Tensor) -> torch.Tensor:
    """Pack uint8 [outputs, inputs], each below 16, into the `values` of an int4 matrix."""
    return values[:, 0::2] | values[:, 1::2] << 4


def join(parts: Sequence[Projection]) -> Projection:
    """Fuse layers that read the same input into one that has all their outputs."""
    if len(parts) == 1:
        return parts[0]
    matrix = join_matrices([part.matrix for part in parts])
    biases = [part.bias for part in parts if part.bias is not None]
    if 0 < len(biases) < len(parts):
        raise CannotJoin
    sizes = [part.matrix.shape[0] for part in parts]
    terms = zip(*(part.adapters for part in parts), strict=True)
    adapters = tuple(_join_terms(each, sizes) for each in terms)
    finders = [part.term_in for part in parts]

    def term_in(terms: Terms) -> LowRank | None:
        return _join_terms([find(terms) if find else None for find in finders], sizes)

    bias = torch.cat(biases) if biases else None
    return Projection(matrix, bias, adapters, term_in if any(finders) else None)


def join_matrices(parts: Sequence[Matrix]) -> Matrix:
    plain = [part for part in parts if isinstance(part, torch.Tensor)]
    if len(plain) == len(parts):
        return torch.cat(plain)
    blocks = [part for part in parts if isinstance(part, Blocks)]
    if len(blocks) == len(parts) and len({part.kind for part in blocks}) == 1:
        return replace(blocks[0], data=torch.cat([part.data for part in blocks]))
    quantised = [part for part in parts if isinstance(part, Quantised)]
    if plain or blocks or not all(_alike(quantised[0], other) for other in quantised[1:]):
        raise CannotJoin
    return replace(
        quantised[0],
        values=torch.cat([part.values for part in quantised]),
        scales=torch.cat([part.scales for part in quantised]),
        zeros=torch.cat([part.zeros for part in quantised]),
    )


def _alike(a: Quantised, b: Quantised) -> bool:
    if a.order is None or b.order is None:
        same_order = a.order is b.order
    else:
        same_order = torch.equal(a.order, b.order)
    return same_order and (a.kind, a.group, a.exact) == (b.kind, b.group, b.exact)


def _select_term(term: LowRank | None, rows: torch.Tensor) -> LowRank | None:
    return term and LowRank(term.down, term.up[rows])


def _join_terms(terms: Sequence[LowRank | None], sizes: Sequence[int]) -> LowRank | None:
    """The ranks add up, and `up` is block-diagonal."""
    if not (present := [term for term in terms if term]):
        return None
    ups = (
        term.up if term else present[0].up.new_empty(size, 0)
        for term, size in zip(terms, sizes, strict=True)
    )
    return LowRank(torch.cat([term.down for term in present]), torch.block_diag(*ups))
