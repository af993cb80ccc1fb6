"""Linear layers over any matrix, with a LoRA term for each row."""

from collections.abc import Callable
from functools import partial

import torch

from endstop.worker.cuda.kernels.elementwise import keep_own_ranks
from endstop.worker.cuda.matmul import fp8
from endstop.worker.cuda.matmul.checks import Checks
from endstop.worker.cuda.matmul.products import product
from endstop.worker.cuda.matmul.stack import Stack
from endstop.worker.model.linears import TorchLinears, dequantised_product
from endstop.worker.model.stacked_terms import StackedTerms, restacked
from endstop.worker.weights.blocks import Blocks
from endstop.worker.weights.matrix import LowRank, Projection, Quantised

PLAIN = "in plain torch, which is far slower"


class TritonLinears(TorchLinears):
    """Each pass sets `row_adapters` to a part of its own inputs."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype, 0)
        self.checks = Checks(dtype, device)

    def linear(self, projection: Projection) -> "TritonLinear":
        matrix, bias, *_ = projection
        checks = self.checks
        if fp8.torch_multiplies(matrix, self.dtype, self.device) and checks.passes(
            checks.fp8_by_torch, projection, "with 16-bit inputs"
        ):
            in_fp8 = partial(fp8.product, matrix=fp8.Fp8Matrix.of(projection))
            layer = TritonLinear(in_fp8, matrix.shape[0])
        elif isinstance(matrix, torch.Tensor) or checks.passes(checks.linear, projection, PLAIN):
            layer = TritonLinear.of(Stack.of(projection, self.dtype, self.device))
        else:
            layer = TritonLinear(partial(_plain_product, matrix=matrix, bias=bias), matrix.shape[0])
        if projection.term_in or any(projection.adapters):
            layer.lora = self._track(_Lora(StackedTerms.of(projection), self), projection)
        return layer


class TritonLinear(torch.nn.Module):
    def __init__(self, multiply: Callable[..., None], outputs: int) -> None:
        super().__init__()
        self._multiply, self.outputs = multiply, outputs
        self.lora: _Lora | None = None

    @classmethod
    def of(cls, stack: Stack) -> "TritonLinear":
        return cls(partial(product, stack=stack), stack.layout.outputs)

    def forward(self, x: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
        out = x.new_empty(*x.shape[:-1], self.outputs, dtype=dtype)
        if out.numel():
            self.write(x.reshape(-1, x.shape[-1]).contiguous(), out.view(-1, self.outputs))
        return out

    def write(self, x: torch.Tensor, out: torch.Tensor, add: bool = False) -> None:
        """`x` and `out` may be column slices. `out` has `x`'s dtype, or is float32."""
        self._multiply(x, out=out, add=add)
        if self.lora:
            self.lora.add_to(out, x)


def _plain_product(
    x: torch.Tensor,
    matrix: Quantised | Blocks,
    bias: torch.Tensor | None,
    out: torch.Tensor,
    add: bool,
) -> None:
    result = dequantised_product(x.to(out.dtype), matrix, bias)
    (out.add_ if add else out.copy_)(result)


class _Lora:
    """Multiplies by all the adapters in three launches, zeroing ranks that aren't a row's own.

    No shape depends on which adapters are in the batch, so a graph can replay it.
    """

    def __init__(self, stacked: StackedTerms | None, linears: TritonLinears) -> None:
        self._linears = linears
        self._upload(stacked)

    def set_term(self, number: int, term: LowRank | None) -> None:
        """This moves the layer's terms, so any graph that was captured with them must go."""
        self._upload(restacked(self._on_host, number, term))

    def add_to(self, out: torch.Tensor, x: torch.Tensor) -> None:
        if self._on_device:
            down, up, owners = self._on_device
            ranks = x.new_empty(len(x), len(owners))
            down.write(x, ranks)
            keep_own_ranks(ranks, self._linears.row_adapters, owners)
            up.write(ranks, out, add=True)

    def _upload(self, stacked: StackedTerms | None) -> None:
        linears = self._linears
        self._on_device = stacked and (
            linears.linear(Projection(stacked.down)),
            linears.linear(Projection(stacked.up)),
            stacked.owners.to(linears.device),
        )
        self._on_host = stacked
