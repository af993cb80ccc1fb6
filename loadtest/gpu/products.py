"""Products with packed matrices of full size, against torch, and repeated.

A race inside a kernel shows only when the card is full, and not at every launch. The checks at a
worker's start are too small for that.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

from endstop.worker.cuda.matmul import fp8, products
from endstop.worker.cuda.matmul.checks import exact_in_fp8
from endstop.worker.cuda.matmul.stack import Stack
from endstop.worker.weights.blocks import BLOCK_TYPES, Blocks
from endstop.worker.weights.matrix import Projection, Quantised
from loadtest.gpu.processes import in_parallel, room_for


class Case(NamedTuple):
    kind: Any
    group: int
    shapes: tuple[tuple[int, int], ...] = ((14_336, 4096), (4096, 14_336))
    """The outputs and inputs of each matrix. These are those of Llama 3 8B's MLP."""
    rows: tuple[int, ...] = (1, 16, 32, 64, 256, 300)
    repeats: int = 200
    dtype: torch.dtype = torch.bfloat16
    device: str = "cuda"
    fp8_inputs: bool = False


class Outcome(NamedTuple):
    error: float
    """The worst error of any product, as a share of that product's largest result."""
    launches: int
    differing: int
    """How many launches gave other bits than the first of the same product."""


CASES = (
    Case("int4", 128),
    Case("int4", 32),
    Case("int8", 512),
    Case("fp8", 128),
    Case("mxfp4", 32),
    *(Case(kind, each.group) for kind, each in BLOCK_TYPES.items()),
)
FP8_CASES = tuple(Case("fp8", group, fp8_inputs=True) for group in (14_336, fp8.BLOCK))
"""Torch's products, with a scale for each row of weights and with one for each block."""


def check_products() -> None:
    print("| Weights | Group | Worst error | Repeats | Repeats that differed | Verdict |")
    print("| --- " * 6 + "|")
    cases = [*CASES, *filter(_card_multiplies, FP8_CASES)]
    outcomes, verdicts = in_parallel(try_products, cases, room_for(3 * 2**30, "cuda")), []
    for case, outcome in zip(cases, outcomes, strict=True):
        verdicts.append("right" if is_right(outcome, case.dtype) else "WRONG")
        kind = case.kind + " with FP8 inputs" * case.fp8_inputs
        counts = f"{outcome.launches:,} | {outcome.differing:,}"
        print(f"| {kind} | {case.group} | {outcome.error:.2%} | {counts} | {verdicts[-1]} |")
    if "WRONG" in verdicts:
        raise SystemExit("error: a packed product is wrong")


def is_right(outcome: Outcome, dtype: torch.dtype) -> bool:
    """The weights and the result are each rounded once."""
    return outcome.error <= 2 * torch.finfo(dtype).eps and not outcome.differing


@torch.inference_mode()
def try_products(case: Case) -> Outcome:
    torch.manual_seed(0)
    errors, differing, device = [], 0, torch.device(case.device)
    for outputs, inputs in case.shapes:
        matrix = _random_matrix(case, outputs, inputs)
        exact = matrix.dequantise()
        if case.fp8_inputs:
            in_fp8 = fp8.Fp8Matrix.of(Projection(matrix))
            multiply = partial(fp8.product, matrix=in_fp8)
        else:
            stack = Stack.of(Projection(matrix), case.dtype, device)
            multiply = partial(products.product, stack=stack)
        for rows in case.rows:
            x = exact_in_fp8(rows, in_fp8) if case.fp8_inputs else torch.randn(rows, exact.shape[1])
            x = x.to(device, case.dtype)
            expected = x.float() @ exact.T
            for out_type in (case.dtype, torch.float32):
                product = partial(_product, multiply, x, outputs, out_type)
                first = product()
                errors.append((first - expected).abs().max() / expected.abs().max())
                # The launches follow each other with no wait, as they do in a pass.
                same = [(product() == first).all() for _ in range(case.repeats)]
                differing += int((~torch.stack(same)).sum())
    return Outcome(float(torch.stack(errors).max()), len(errors) * case.repeats, differing)


def _product(
    multiply: Callable[..., None], x: torch.Tensor, outputs: int, dtype: torch.dtype
) -> torch.Tensor:
    out = x.new_full((len(x), outputs), torch.nan, dtype=dtype)
    multiply(x, out=out, add=False)
    return out


def _card_multiplies(case: Case) -> bool:
    matrix = random_fp8(fp8.BLOCK, case.shapes[0][1], case.group, "cpu")
    return fp8.torch_multiplies(matrix, case.dtype, torch.device(case.device))


def random_fp8(outputs: int, inputs: int, group: int, device: str | torch.device) -> Quantised:
    """Return a matrix for FP8 inputs, with a scale for each row or for each square block."""
    values = torch.randn(outputs, inputs, device=device).to(torch.float8_e4m3fn).view(torch.uint8)
    tiles = torch.arange(outputs, device=device) // (group if group < inputs else 1)
    scales = torch.empty(outputs, -(-inputs // group), device=device).uniform_(0.01, 0.1)[tiles]
    zeros = torch.zeros_like(scales, dtype=torch.uint8)
    return Quantised("fp8", values, group, scales, zeros, fp8_inputs=True)


def random_blocks(kind: str, outputs: int, inputs: int, device: str | torch.device) -> Blocks:
    """Return a GGUF matrix of random bits, apart from its float16 scales, which are small."""
    size, count = BLOCK_TYPES[kind].block_bytes, -(-inputs // BLOCK_TYPES[kind].block)
    data = torch.randint(256, (outputs, count, size), dtype=torch.uint8, device=device)
    places = {"Q4_K": slice(2), "Q5_K": slice(2), "Q6_K": slice(-1, None)}.get(kind, slice(1))
    data.view(torch.float16)[..., places].uniform_(-2e-4, 2e-4)
    return Blocks(kind, data.flatten(1))


def _random_matrix(case: Case, outputs: int, inputs: int) -> Quantised | Blocks:
    if case.kind in BLOCK_TYPES:
        return random_blocks(case.kind, outputs, inputs, case.device)
    if case.fp8_inputs:
        return random_fp8(outputs, inputs, case.group, case.device)

    def random_bytes(end: int, width: int) -> torch.Tensor:
        return torch.randint(end, (outputs, width), dtype=torch.uint8, device=case.device)

    values = random_bytes(256, inputs // 2 if case.kind in ("int4", "mxfp4") else inputs)
    if case.kind == "fp8":
        values &= 0xBF  # This leaves out NaN, and the largest values.
    zeros = random_bytes({"int4": 16, "int8": 256}.get(case.kind, 1), -(-inputs // case.group))
    scales = torch.empty_like(zeros, dtype=torch.float32).uniform_(0.001, 0.01)
    return Quantised(case.kind, values, case.group, scales, zeros)
