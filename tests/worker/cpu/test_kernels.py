"""The CPU kernels against plain torch, at sizes that cross every tile, block and slab."""

import os
import subprocess
import sys

import gguf
import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from endstop.worker.cpu.head import PackedHead
from endstop.worker.cpu.kernels.matmul.linear import NO_NORM, linear
from endstop.worker.cpu.kernels.matmul.matrix import padded
from endstop.worker.cpu.kernels.vectors import HAS_BFLOAT16_DOT, LANES
from endstop.worker.cpu.modules import KernelLinears
from endstop.worker.cpu.packing import IN_BFLOAT16, IN_FLOAT32, IN_INTEGERS
from endstop.worker.model.batch import Batch, TokenSpan
from endstop.worker.model.program import SILU
from endstop.worker.weights.blocks import BLOCK_TYPES, Blocks
from endstop.worker.weights.matrix import MXFP4_VALUES, LowRank, Projection, Quantised, pack_nibbles
from endstop.worker.weights.rounding import round_int4, short_scales

SET, ADD, GATE = "set", "add", "gate"


def random_blocks(kind, outputs, inputs):
    """Every bit is random, except that the float16 scales have a sensible size."""
    weights, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    blocks = torch.randint(256, (outputs, inputs // weights, size), dtype=torch.uint8)
    start, count = {"Q4_K": (0, 2), "Q5_K": (0, 2), "Q6_K": (208, 1)}.get(kind, (0, 1))
    scales = torch.randn(*blocks.shape[:2], count) / (30 if weights == 32 else 1000) / inputs**0.5
    blocks[..., start : start + 2 * count] = scales.half().view(torch.uint8)
    weight = gguf.dequantize(blocks.flatten(1).numpy(), gguf.GGMLQuantizationType[kind])
    return Blocks(kind, blocks.flatten(1)), torch.from_numpy(weight).double()


def random_matrix(kind, outputs, inputs, group, shuffled):
    """With its float64 weights, worked out here and not by `dequantise`."""
    if isinstance(kind, torch.dtype):
        weight = (torch.randn(outputs, inputs) * 3 / inputs**0.5).to(kind)
        return weight, weight.double()
    if kind == "int12":
        return random_matrix(torch.bfloat16, outputs, inputs, group, shuffled)
    if kind in BLOCK_TYPES:
        return random_blocks(kind, outputs, inputs)
    shape, levels = (outputs, -(-inputs // group)), 16 if "4" in kind else 256
    values = torch.randint(levels, (outputs, inputs), dtype=torch.uint8)
    zeros = torch.randint(levels, shape, dtype=torch.uint8)
    numbers = values.double()
    if kind == "fp8":
        values[values & 127 == 127] = 1  # no NaN, and a subnormal in its place
        numbers, zeros = values.view(torch.float8_e4m3fn).double(), zeros * 0
    if kind == "mxfp4":
        numbers, zeros = torch.tensor(MXFP4_VALUES).double()[values.long()], zeros * 0
    scales = (torch.randn(shape) * 6 / levels / inputs**0.5).half().float()
    if "coarse" in kind:
        scales = short_scales(scales.abs())
    groups = torch.arange(inputs) // group
    order = torch.randperm(inputs) if shuffled else torch.arange(inputs)
    weight = torch.empty(outputs, inputs, dtype=torch.float64)
    weight[:, order] = (numbers - zeros[:, groups]) * scales[:, groups]
    packed = pack_nibbles(values) if levels == 16 else values
    order = order.int() if shuffled else None
    matrix = Quantised(kind.split()[0], packed, group, scales, zeros, order, "coarse" not in kind)
    torch.testing.assert_close(matrix.dequantise().double(), weight)
    return matrix, weight


def run_linear(projection, x, before, mode, threads, norm=NO_NORM, spans=(), arithmetic=IN_FLOAT32):
    kernels = KernelLinears(threads, len(x), arithmetic)
    packed = kernels.pack(projection, SILU if mode == GATE else None)
    if spans:
        kernels.begin(
            Batch.of([TokenSpan([0] * rows, 0, [range(9)], 0, each) for rows, each in spans])
        )
    out = before[: len(x)].clone()
    linear(x.numpy(), norm, packed.records, kernels.lora, out.numpy(), mode == ADD, kernels.work)
    return out[:, : projection.matrix.shape[0] // (2 if mode == GATE else 1)]


def finished(product, before, mode):
    if mode == GATE:
        gate, up = product.chunk(2, 1)
        return torch.nn.functional.silu(gate) * up
    return product + before[:, : product.shape[1]] if mode == ADD else product


STORAGES = [torch.bfloat16, torch.float16, torch.float32]
STORAGES += ["int4", "int4 coarse", "int8", "fp8", "mxfp4", "int12", *BLOCK_TYPES]


@pytest.mark.parametrize("kind", STORAGES, ids=str)
@settings(max_examples=30)
@example(100, 550, 35, 3, GATE, True, 128, True)
@example(1, 700, 20, 1, SET, False, 1400, False)
@given(
    st.integers(1, 110),
    st.integers(1, 550),
    st.integers(1, 65),
    st.integers(1, 3),
    st.sampled_from([SET, ADD, GATE]),
    st.booleans(),
    st.sampled_from([16, 32, 96, 128, 1024]),
    st.booleans(),
)
def test_linear_matches_torch(kind, rows, pairs, half, threads, mode, normed, group, shuffled):
    torch.manual_seed(rows)
    inputs, outputs = 2 * pairs - (rows % 2 and "4" not in str(kind)), 2 * half
    if kind in BLOCK_TYPES:
        inputs += -inputs % BLOCK_TYPES[kind].block
    arithmetic = IN_INTEGERS if kind == "int12" else IN_FLOAT32
    matrix, weight = random_matrix(kind, outputs, inputs, group, shuffled)
    x, gains = torch.randn(rows, inputs + 3), torch.randn(inputs)
    before = torch.randn(rows, padded(outputs))
    norm = (gains.numpy(), 1e-5) if normed else NO_NORM

    def apply(count):
        return run_linear(
            Projection(matrix), x[:count], before, mode, threads, norm, (), arithmetic
        )

    exact = x[:, :inputs].double()
    if normed:
        exact = torch.nn.functional.rms_norm(exact, (inputs,), gains.double(), 1e-5)
    expected = finished(exact @ weight.T, before, mode)
    # Integer kernels round each input to 8 or 16 bits of its group's largest.
    in_floats = kind == "fp8" or isinstance(kind, torch.dtype)
    error = {"int4 coarse": 3e-2, "int12": 2e-3, "Q6_K": 5e-4}.get(
        kind, 2e-5 if in_floats else 2e-4
    )
    assert (apply(rows) - expected).abs().max() <= error * max(expected.abs().max(), 1)
    for few in (1, 3):
        assert torch.equal(apply(min(few, rows)), apply(rows)[:few])
    x[-1, inputs - 1] = torch.nan
    assert apply(rows)[-1].isnan().all()


@pytest.mark.skipif(not HAS_BFLOAT16_DOT, reason="needs AVX-512 BF16")
@settings(max_examples=30)
@given(
    st.integers(1, 60), st.integers(1, 1100), st.integers(1, 40), st.sampled_from([SET, ADD, GATE])
)
def test_the_bfloat16_dot_is_torchs_product_of_rounded_inputs(rows, inputs, half, mode):
    torch.manual_seed(rows)
    matrix, weight = random_matrix(torch.bfloat16, 2 * half, inputs, 0, False)
    x, before = torch.randn(rows, inputs), torch.randn(rows, padded(2 * half))
    expected = finished(x.bfloat16().double() @ weight.T, before, mode)
    got = run_linear(Projection(matrix), x, before, mode, 2, arithmetic=IN_BFLOAT16)
    assert (got - expected).abs().max() <= 2e-5 * max(expected.abs().max(), 1)


@pytest.mark.parametrize("kind", [torch.bfloat16, "int8"], ids=str)
@pytest.mark.parametrize("dense_rows", [0, 5])
def test_the_head_computes_the_same_allowed_logits_and_skips_the_rest(kind, dense_rows):
    torch.manual_seed(0)
    matrix, _ = random_matrix(kind, 5000, 70, 512, False)
    head = PackedHead(Projection(matrix, torch.randn(5000)), NO_NORM, KernelLinears(2, 16))
    hidden, allowed = torch.randn(6 + dense_rows, 70).numpy(), np.zeros((6, 5024), bool)
    for row in allowed:
        row[[4999, *torch.randint(5000, (3,)).tolist()]] = True
    masks = dict(enumerate(np.packbits(allowed, 1, "little").view(np.int32), dense_rows))
    whole, some = head.logits(hidden, {}), head.logits(hidden, masks)
    assert np.array_equal(some[:dense_rows], whole[:dense_rows])
    assert np.array_equal(
        some[dense_rows:][allowed[:, :5000].nonzero()], whole[dense_rows:][allowed.nonzero()]
    )
    assert np.count_nonzero(some[dense_rows:]) < 0.15 * allowed.size


@pytest.mark.parametrize("size", [0.0, 1e-12, 1e-3, 1.0, 6e4])
def test_rounded_weights_of_any_size_keep_their_scales(size):
    torch.manual_seed(0)
    weight = torch.empty(40, 64).uniform_(-size, size)
    matrix = round_int4(weight)
    assert (matrix.dequantise() - weight).abs().max() <= size / 10
    out = run_linear(Projection(matrix), torch.eye(64), torch.zeros(64, padded(40)), SET, 1)
    torch.testing.assert_close(out.T, matrix.dequantise(), rtol=0, atol=size * 1e-5)


@pytest.mark.parametrize(
    ("kind", "level", "zero", "exact"),
    [("int8", 0, 255, True), ("int8", 255, 0, True), ("int4", 15, 0, True), ("int4", 15, 0, False)],
)
@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_integer_sums_do_not_overflow(kind, level, zero, exact, sign):
    values = torch.full((1, 1024), level, dtype=torch.uint8)
    values = pack_nibbles(values) if kind == "int4" else values
    zeros = torch.full((1, 1), zero, dtype=torch.uint8)
    matrix = Quantised(kind, values, 1024, torch.ones(1, 1), zeros, exact=exact)
    x = torch.full((1, 1024), float(sign))
    out = run_linear(Projection(matrix), x, torch.zeros(1, padded(1)), SET, 1)
    assert out.item() == pytest.approx(sign * 1024 * (level - zero), rel=1e-4)


@pytest.mark.parametrize("kind", ["int12", *BLOCK_TYPES])
@pytest.mark.parametrize("byte", [0, 128, 255])
@pytest.mark.parametrize("rows", [1, 6])
def test_the_largest_sums_of_wider_integers_do_not_overflow(kind, byte, rows):
    if kind == "int12":
        matrix = torch.full((1, 1024), byte - 127.0).bfloat16()
        weight = matrix.double()
    else:
        matrix, _ = random_blocks(kind, 1, 1024)
        blocks = matrix.data.view(-1, BLOCK_TYPES[kind].block_bytes)
        blocks[:, slice(192) if kind == "Q6_K" else slice(4, None)] = byte
        if kind == "Q6_K":
            blocks[:, 192:208] = 128
        weight = matrix.dequantise().double()
    x, before = torch.ones(rows, 1024), torch.zeros(rows, padded(1))
    out = run_linear(Projection(matrix), x, before, SET, 1, arithmetic=IN_INTEGERS)
    assert (out - weight.sum()).abs().max() <= 3e-4 * max(weight.abs().sum(), 1)


@settings(max_examples=30)
@example([(60, 1), (1, 0), (50, 2), (2, 2)], 600, GATE, 2, "int4")
@given(
    st.lists(st.tuples(st.integers(1, 60), st.integers(0, 3)), min_size=1, max_size=5),
    st.integers(1, 40),
    st.sampled_from([SET, ADD, GATE]),
    st.integers(1, 3),
    st.sampled_from([torch.bfloat16, "int4"]),
)
def test_each_row_gets_its_own_adapters_term(spans, rank, mode, threads, kind):
    torch.manual_seed(rank)
    matrix, weight = random_matrix(kind, 70, 600, 32, True)
    terms = [LowRank(torch.randn(r, 600) / 20, torch.randn(70, r) / r**0.5) for r in (3, rank)]
    adapters = torch.tensor([adapter for rows, adapter in spans for _ in range(rows)])
    x, before = torch.randn(len(adapters), 600), torch.randn(len(adapters), padded(70))
    projection = Projection(matrix, None, (*terms, None))
    got = run_linear(projection, x, before, mode, threads, spans=spans)

    product = x.double() @ weight.T
    for number, term in enumerate(terms, 1):
        product += (adapters == number)[:, None] * (x @ term.down.T @ term.up.T)
    expected = finished(product, before, mode)
    assert (got - expected).abs().max() <= 2e-4 * expected.abs().max()
    base = run_linear(Projection(matrix), x, before, mode, threads)
    assert torch.equal(got[adapters % 3 == 0], base[adapters % 3 == 0])


@pytest.mark.slow
@pytest.mark.skipif(LANES != 16, reason="the tests above already ran with 8 lanes")
def test_the_kernels_are_right_without_avx512():
    avx2 = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+f16c"}
    avx2["NUMBA_OPT"] = "0"  # The vector code is written out, so optimising would only take time.
    folder, selection = os.path.dirname(__file__), "attention_matches or linear_matches"
    command = [sys.executable, "-m", "pytest", "-q", folder, "-k", selection]
    result = subprocess.run(command, env=os.environ | avx2, capture_output=True, text=True)
    assert f"{len(STORAGES) + 3} passed" in result.stdout, result.stdout
