"""Products with GGUF's block types, against the weights that the `gguf` library dequantises."""

import gguf
import pytest
import torch

from endstop.worker.cuda.matmul import experts, products, stack
from endstop.worker.cuda.matmul.linears import TritonLinears
from endstop.worker.cuda.matmul.stack import Stack
from endstop.worker.model.batch import Batch, TokenSpan
from endstop.worker.model.program import SILU
from endstop.worker.weights.blocks import BLOCK_TYPES
from endstop.worker.weights.matrix import Projection
from loadtest.gpu.products import random_blocks
from tests.worker.cuda.models import DEVICE, INTERPRETED, models
from tests.worker.weights.gguf.make_fixtures import fixture

pytestmark = INTERPRETED
every_kind = pytest.mark.parametrize("kind", BLOCK_TYPES)


def random_matrix(kind, outputs, inputs):
    """With its weights in float64. The inputs are rounded up to whole blocks."""
    matrix = random_blocks(kind, outputs, inputs, DEVICE)
    weight = gguf.dequantize(matrix.data.cpu().numpy(), gguf.GGMLQuantizationType[kind])
    return matrix, torch.from_numpy(weight).to(DEVICE, torch.float64)


def assert_close(got, expected, share):
    torch.testing.assert_close(got.double(), expected, atol=share * expected.abs().max(), rtol=0)


@every_kind
def test_each_weight_is_decoded_exactly(kind, monkeypatch):
    """A row of 32-weight blocks ends in the middle of a step, and of a word of scales."""
    monkeypatch.setattr(stack, "_CHUNK_WEIGHTS", 2**13)
    torch.manual_seed(0)
    matrix, weight = random_matrix(kind, 40, 288)
    x = torch.eye(weight.shape[1], device=DEVICE)
    assert len(x) > products.MOST_PACKED_ROWS
    out = x.new_empty(len(x), len(weight))
    products.product(x, Stack.of(Projection(matrix), x.dtype, DEVICE), out, False)
    assert_close(out, weight.T, 1e-7)


@every_kind
def test_a_product_is_right_in_sixteen_bits(kind):
    torch.manual_seed(0)
    matrix, weight = random_matrix(kind, 20, 288)
    x, bias = torch.randn(3, weight.shape[1]).to(DEVICE).half(), weight[:, 0].half()
    out = x.new_empty(3, 20, dtype=torch.float32)
    products.product(x, Stack.of(Projection(matrix, bias), x.dtype, DEVICE), out, False, splits=2)
    assert_close(out, x.double() @ weight.T + bias, 2e-3)


@every_kind
def test_a_matrix_takes_about_the_bytes_that_it_has_in_the_file(kind):
    matrix, _ = random_matrix(kind, 8, 1024)
    parts = vars(Stack.of(Projection(matrix), torch.float16, DEVICE)).values()
    assert 1 <= sum(p.nbytes for p in parts if torch.is_tensor(p)) / matrix.data.nbytes < 1.03


@pytest.mark.slow
def test_each_expert_reads_its_own_blocks(caplog):
    torch.manual_seed(0)
    made = [(random_matrix("Q5_K", 64, 256), random_matrix("Q5_0", 256, 32)) for _ in range(3)]
    stored = [(Projection(gate_up), Projection(down)) for (gate_up, _), (down, _) in made]
    layer = experts.read_experts(stored, 3, SILU, TritonLinears(DEVICE, torch.float32))
    assert isinstance(layer, experts.GroupedExperts), caplog.text
    x, chosen = torch.randn(3, 256).to(DEVICE), [2, 0, 1]
    got = layer(x, torch.tensor(chosen, dtype=torch.int32, device=DEVICE)).sum(0)
    for row, result, number in zip(x.double(), got, chosen, strict=True):
        (_, gate_up), (_, down) = made[number]
        assert_close(result, down @ SILU(*(gate_up @ row).chunk(2)), 1e-4)


@pytest.mark.slow
def test_a_file_from_llama_cpp_runs_on_the_packed_kernels(caplog):
    ours, reference = models(fixture("llama-Q4_K_M"))
    batch = Batch.of([TokenSpan([5, 9, 2], 0, [[0]], 3)])
    assert_close(ours.forward(batch), reference.forward(batch).double(), 1e-4)
    assert "failed its check" not in caplog.text


@pytest.mark.parametrize("faulty", [pytest.param(False, marks=pytest.mark.slow), True])
def test_a_layer_gives_way_to_plain_torch_only_if_it_fails_its_check(faulty, monkeypatch, caplog):
    if faulty:
        monkeypatch.setattr(products, "product", lambda x, stack, out, *_, **__: out.zero_())
    (matrix, weight), x = random_matrix("Q4_K", 20, 256), torch.randn(3, 256).to(DEVICE)
    linear = TritonLinears(DEVICE, x.dtype).linear(Projection(matrix))
    assert ("Running Q4_K weights in plain torch" in caplog.text) == faulty
    assert_close(linear(x), x.double() @ weight.T, 1e-5)
