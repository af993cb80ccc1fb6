"""Checks each matmul kernel against plain torch on this device, before the model uses it.

Each check runs on some of a layer's own weights, and raises if a result is wrong.
"""

import itertools
import logging
from collections.abc import Callable

import torch
from torch.nn.functional import linear

from endstop.worker.cuda.kernels.elementwise import FP8_MAX
from endstop.worker.cuda.matmul import fp8, products
from endstop.worker.cuda.matmul.products import ExpertBlocks
from endstop.worker.cuda.matmul.stack import Stack, StackLayout
from endstop.worker.model.linears import dequantised_product
from endstop.worker.weights.matrix import Projection

log = logging.getLogger(__name__)

_OUTPUTS = 144  # a whole tile and a part of one
_GROUPED_ROWS = 300
_FP8_ROWS = (1, 24, 300)


class Checks:
    """Runs a check once for each way of storing a matrix, since each has its own kernels."""

    def __init__(self, dtype: torch.dtype, device: torch.device) -> None:
        self._dtype, self._device = dtype, device
        self._results: dict[tuple[object, ...], bool] = {}

    def passes(
        self, check: Callable[[Projection], None], projection: Projection, fallback: str
    ) -> bool:
        layout, order = StackLayout.of(projection), getattr(projection.matrix, "order", None)
        variant: tuple[object, ...]
        variant = (check.__name__, layout.kind, layout.group, layout.biased, order is None)
        if check == self.fp8_by_torch:  # Torch chooses its kernel by the shape.
            variant += (layout.outputs, layout.inputs)
        if variant not in self._results:
            try:
                check(projection)
                self._results[variant] = True
            except (MemoryError, torch.OutOfMemoryError):
                raise
            except Exception as error:
                self._results[variant] = False
                log.warning(
                    "Running %s weights %s, since a faster product failed its check: %r",
                    *(layout.kind, fallback, error),
                )
        return self._results[variant]

    def linear(self, projection: Projection) -> None:
        sample = _sample(projection)
        stack = Stack.of(sample, self._dtype, self._device)
        tiles = products.tiles(self._dtype, stack.layout)
        counts = [*(tile.rows - 1 for tile in tiles), products.MOST_PACKED_ROWS + 1]
        for rows, out_type in itertools.product(counts, {self._dtype, torch.float32}):
            x = self._inputs(rows, stack.layout)
            expected = _reference(x, sample)
            out = torch.full_like(expected, torch.nan, dtype=out_type)
            products.product(x, stack, out, False, splits=1)
            products.product(x, stack, out, True, splits=2)
            _compare(out, 2 * expected, self._dtype)

    def fp8_by_torch(self, projection: Projection) -> None:
        matrix = fp8.Fp8Matrix.of(projection)
        for rows in _FP8_ROWS:
            x = exact_in_fp8(rows, matrix).to(self._device, self._dtype)
            expected = _reference(x, projection)
            out = torch.full_like(expected, torch.nan, dtype=self._dtype)
            fp8.product(x, matrix, out, False)
            fp8.product(x, matrix, out, True)
            _compare(out, 2 * expected, torch.bfloat16)

    def experts(self, projection: Projection) -> None:
        stack, samples = self._two_experts(projection)
        for tile in (None, *products.tiles(self._dtype, stack.layout)):
            x = self._inputs(tile.rows + 1 if tile else 2, stack.layout)
            chosen = (torch.arange(len(x), device=self._device) % 3 == 0).int()
            blocks = ExpertBlocks.sorted(chosen, 2, tile) if tile else ExpertBlocks.unsorted(chosen)
            expected = _routed_reference(x, samples, chosen)
            for splits in (1, 2):
                _compare(products.routed_product(x, stack, blocks, splits), expected, self._dtype)

    def grouped_by_torch(self, projection: Projection) -> None:
        stack, samples = self._two_experts(projection)
        x = self._inputs(_GROUPED_ROWS, stack.layout)
        for first_rows in (0, 7, _GROUPED_ROWS):
            chosen = (torch.arange(len(x), device=self._device) >= first_rows).int()
            expected = _routed_reference(x, samples, chosen)
            _compare(products.grouped_by_torch(x, stack, chosen), expected, self._dtype)

    def _two_experts(self, projection: Projection) -> tuple[Stack, tuple[Projection, Projection]]:
        first = _sample(projection)
        backwards = torch.arange(first.matrix.shape[0], device=self._device).flip(0)
        samples = (first, first.select(backwards))
        stack = Stack(StackLayout.of(first), 2, self._dtype, self._device)
        for index, sample in enumerate(samples):
            stack.fill(index, sample)
        return stack, samples

    def _inputs(self, rows: int, layout: StackLayout) -> torch.Tensor:
        x = torch.randn(rows, layout.inputs, generator=torch.Generator().manual_seed(0))
        return x.to(self._device, self._dtype)


def exact_in_fp8(rows: int, matrix: fp8.Fp8Matrix) -> torch.Tensor:
    """Return inputs that lose nothing as they are rounded, and whose scales differ."""
    generator, groups = torch.Generator().manual_seed(0), matrix.scales.shape[1]
    x = torch.randn(rows, groups, matrix.values.shape[1] // groups, generator=generator)
    x = x.mul_(64).clamp_(-FP8_MAX.value, FP8_MAX.value).to(torch.float8_e4m3fn).float()
    x[..., 0] = FP8_MAX.value
    return x.div_(2 ** torch.randint(6, 10, (rows, groups, 1), generator=generator)).flatten(1)


def _sample(projection: Projection) -> Projection:
    matrix, bias, *_ = projection
    return Projection(matrix[:_OUTPUTS], None if bias is None else bias[:_OUTPUTS])


def _reference(x: torch.Tensor, projection: Projection) -> torch.Tensor:
    matrix, bias, *_ = projection
    if not isinstance(matrix, torch.Tensor):
        return dequantised_product(x.float(), matrix, bias)
    out: torch.Tensor = linear(x.float(), matrix.float(), None if bias is None else bias.float())
    return out


def _routed_reference(
    x: torch.Tensor, experts: tuple[Projection, Projection], chosen: torch.Tensor
) -> torch.Tensor:
    return torch.where(chosen[:, None] == 0, _reference(x, experts[0]), _reference(x, experts[1]))


def _compare(got: torch.Tensor, expected: torch.Tensor, dtype: torch.dtype) -> None:
    error, size = float((got - expected).abs().max()), float(expected.abs().max())
    # The least tolerance allows for a reference that torch computes in TF32.
    if not error <= size * max(3 * torch.finfo(dtype).eps, 3e-3):
        raise ArithmeticError(f"an error of {error:.3g} in results of up to {size:.3g}")
