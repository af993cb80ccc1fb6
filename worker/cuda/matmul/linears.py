"""Linear layers over any matrix, with a LoRA term for each row."""

from collections.abc import Callable
from functools import partial

import torch

from endstop.worker.cuda.kernels.elementwise import keep_own_ranks
from endstop.worker.cuda.matmul.checks import Checks
from endstop.worker.cuda.matmul.products import product
from endstop.worker.cuda.matmul.stack import Stack
from endstop.worker.model.linears import TorchLinears, dequantised_product, stacked_adapters
from endstop.worker.weights.matrix import Projection, Quantised

PLAIN = "in plain torch, which is far slower"


class TritonLinears(TorchLinears):
    """Each pass sets `row_adapters` to a part of its own inputs."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype, 0)
        self.checks = Checks(dtype, device)

    def linear(self, projection: Projection) -> "TritonLinear":
        matrix, bias, adapters = projection
        lora = _Lora(projection, self) if any(adapters) else None
        checks = self.checks
        if not isinstance(matrix, Quantised) or checks.passes(checks.linear, projection, PLAIN):
            return TritonLinear.of(Stack.of(projection, self.dtype, self.device), lora)
        return TritonLinear(
            partial(_plain_product, matrix=matrix, bias=bias), matrix.shape[0], lora
        )


class TritonLinear(torch.nn.Module):
    def __init__(self, multiply: Callable[..., None], outputs: int, lora: "_Lora | None") -> None:
        super().__init__()
        self._multiply, self.outputs, self._lora = multiply, outputs, lora

    @classmethod
    def of(cls, stack: Stack, lora: "_Lora | None" = None) -> "TritonLinear":
        return cls(partial(product, stack=stack), stack.layout.outputs, lora)

    def forward(self, x: torch.Tensor, dtype: torch.dtype | None = None) -> torch.Tensor:
        out = x.new_empty(*x.shape[:-1], self.outputs, dtype=dtype)
        if out.numel():
            self.write(x.reshape(-1, x.shape[-1]).contiguous(), out.view(-1, self.outputs))
        return out

    def write(self, x: torch.Tensor, out: torch.Tensor, add: bool = False) -> None:
        """`x` and `out` may be column slices. `out` has `x`'s dtype, or is float32."""
        self._multiply(x, out=out, add=add)
        if self._lora:
            self._lora.add_to(out, x)


def _plain_product(
    x: torch.Tensor, matrix: Quantised, bias: torch.Tensor | None, out: torch.Tensor, add: bool
) -> None:
    result = dequantised_product(x.to(out.dtype), matrix, bias)
    (out.add_ if add else out.copy_)(result)


class _Lora:
    """Multiplies by all the adapters in three launches, zeroing ranks that aren't a row's own.

    No shape depends on which adapters are in the batch, so a graph can replay it.
    """

    def __init__(self, projection: Projection, linears: TritonLinears) -> None:
        down, up, self._owners = stacked_adapters(projection, linears.device)
        self._down, self._up = (linears.linear(Projection(each)) for each in (down, up))
        self._linears = linears

    def add_to(self, out: torch.Tensor, x: torch.Tensor) -> None:
        ranks = x.new_empty(len(x), len(self._owners))
        self._down.write(x, ranks)
        keep_own_ranks(ranks, self._linears.row_adapters, self._owners)
        self._up.write(ranks, out, add=True)
