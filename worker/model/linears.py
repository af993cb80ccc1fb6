"""Linear layers and experts in plain torch, over any matrix, with a LoRA term for each row."""

from collections.abc import Callable, Iterable
from typing import Any, Protocol, TypeVar

import numpy as np
import torch
from torch.nn.functional import linear

from endstop.worker.model.batch import Batch
from endstop.worker.model.inspection import experts_glu
from endstop.worker.model.stacked_terms import StackedTerms, restacked
from endstop.worker.model.transfer import upload
from endstop.worker.weights.blocks import Blocks
from endstop.worker.weights.matrix import LowRank, Projection, Quantised, TermFinder, Terms

_CHUNK_WEIGHTS = 2**20  # so that a chunk's float32 copy stays in the CPU's cache


class Adaptable(Protocol):
    def set_term(self, number: int, term: LowRank | None) -> None:
        """Replace the layer's term for the adapter with this number."""


Layer = TypeVar("Layer", bound=Adaptable)


class TorchLinears:
    """Makes replacements for transformers' linear layers. Each tuned backend has a subclass."""

    def __init__(self, device: torch.device, dtype: torch.dtype, max_tokens: int) -> None:
        self.device = device
        self.dtype = dtype
        self.row_adapters = torch.zeros(max_tokens, dtype=torch.int32, device=device)
        """Each token's `TokenSpan.adapter` in the current forward pass."""
        self._adapted = False
        self._adaptable: list[tuple[TermFinder, Adaptable]] = []

    def begin(self, batch: Batch) -> None:
        """Record each token's adapter. Call this before each forward pass."""
        if self._adapted:
            rows = torch.from_numpy(np.repeat(batch.adapters, np.diff(batch.bounds)))
            self.row_adapters[: len(rows)] = upload(rows, self.device)

    def linear(self, projection: Projection) -> torch.nn.Module:
        self._adapted |= any(projection.adapters)
        return self._track(TorchLinear(projection, self), projection)

    def set_adapter(self, number: int, terms: Terms) -> None:
        """Give every layer these terms in place of that adapter's. Call this between passes."""
        self._adapted = True
        for term_in, layer in self._adaptable:
            layer.set_term(number, term_in(terms))

    def experts(self, experts: Iterable[tuple[Projection, Projection]], layer: Any) -> Any:
        """`layer` is transformers' module of stacked experts, on the meta device."""
        glu: Any = experts_glu(layer) or (lambda gate, up: layer.act_fn(gate) * up)
        return TorchExperts([(self.linear(a), self.linear(b)) for a, b in experts], glu)

    def _track(self, layer: Layer, projection: Projection) -> Layer:
        if projection.term_in:
            self._adaptable.append((projection.term_in, layer))
        return layer


def dequantised_product(
    x: torch.Tensor, matrix: Quantised | Blocks, bias: torch.Tensor | None
) -> torch.Tensor:
    """Dequantise a few rows at a time, so that the whole matrix is never unpacked."""
    outputs, inputs = matrix.shape
    step = -(-_CHUNK_WEIGHTS * (1 if x.is_cpu else 4) // inputs)
    chunks = (matrix[top : top + step].dequantise().to(x.dtype) for top in range(0, outputs, step))
    out = torch.cat([linear(x, chunk) for chunk in chunks], 1)
    return out if bias is None else out.add_(bias)


class TorchLinear(torch.nn.Module):
    def __init__(self, projection: Projection, linears: TorchLinears) -> None:
        super().__init__()
        self._matrix, self._bias = projection.matrix, projection.bias
        self._linears = linears
        stacked = StackedTerms.of(projection)
        self._lora = stacked and _Lora(stacked, linears)

    def set_term(self, number: int, term: LowRank | None) -> None:
        stacked = restacked(self._lora.stacked if self._lora else None, number, term)
        self._lora = stacked and _Lora(stacked, self._linears)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        rows, matrix = x.reshape(-1, x.shape[-1]), self._matrix
        if isinstance(matrix, torch.Tensor):
            out = linear(rows, matrix, self._bias)
        else:
            out = dequantised_product(rows, matrix, self._bias)
        if self._lora:
            self._lora.add_to(out, rows)
        return out.view(*x.shape[:-1], out.shape[1])


class _Lora:
    """Multiplies by all the adapters at once, and zeroes the ranks that aren't a row's own."""

    def __init__(self, stacked: StackedTerms, linears: TorchLinears) -> None:
        down, up = (each.to(linears.device, linears.dtype) for each in stacked[:2])
        self.stacked = StackedTerms(down, up, stacked.owners.to(linears.device))
        self._row_adapters = linears.row_adapters

    def add_to(self, out: torch.Tensor, x: torch.Tensor) -> None:
        down, up, owners = self.stacked
        others = self._row_adapters[: len(x), None] != owners
        out.addmm_(linear(x, down).masked_fill_(others, 0), up.T)


class TorchExperts(torch.nn.Module):
    """Runs each expert that was chosen on the tokens that chose it."""

    def __init__(self, experts: list[tuple[Any, Any]], glu: Callable[..., torch.Tensor]) -> None:
        super().__init__()
        self._experts = experts
        self._glu = glu

    def forward(self, x: torch.Tensor, chosen: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """`chosen` and `weights` are [tokens, experts for each token]."""
        out = torch.zeros_like(x)
        for number in chosen.unique().tolist():
            tokens, ranks = torch.where(chosen == number)
            gate_up, down = self._experts[number]
            gate, up = gate_up(x[tokens]).chunk(2, -1)
            result = down(self._glu(gate, up)) * weights[tokens, ranks, None]
            out.index_add_(0, tokens, result.to(out.dtype))
        return out
