"""Products in FP8: the rounding of inputs, which checkpoints get it, and the ways back."""

import json
from dataclasses import replace

import pytest
import torch

from endstop.worker.cuda.kernels.elementwise import round_to_fp8
from endstop.worker.cuda.matmul import checks, fp8
from endstop.worker.cuda.matmul.linears import TritonLinears
from endstop.worker.model.batch import Batch, TokenSpan
from endstop.worker.weights.matrix import Projection
from loadtest.gpu import products
from tests.worker.cuda.models import DEVICE, GPU, INTERPRETED, models
from tests.worker.cuda.scaled_mm import act_as_hopper
from tests.worker.weights.formats.checkpoints import save_compressed, save_fp8
from tests.worker.weights.formats.test_logprobs import tiny

pytestmark = INTERPRETED
E4M3 = torch.float8_e4m3fn
every_scaling = pytest.mark.parametrize("group", [512, 128], ids=["rows", "blocks"])


@pytest.fixture
def calls(monkeypatch):
    if not GPU:
        monkeypatch.setattr(checks, "_FP8_ROWS", (1, 4))  # The interpreter is slow with many rows.
        return act_as_hopper(monkeypatch)
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("only Hopper has every kind of scaling")
    calls, real = [], torch._scaled_mm
    monkeypatch.setattr(torch, "_scaled_mm", lambda *a, **k: calls.append(a[1]) or real(*a, **k))
    return calls


def random_matrix(group, outputs=256, inputs=512):
    torch.manual_seed(0)
    return products.random_fp8(outputs, inputs, group, DEVICE)


def rounded(x, group):
    runs = x.float().unflatten(1, (-1, group))
    scales = runs.abs().amax(2, keepdim=True) / 448
    return ((runs / scales).to(E4M3).float() * scales).flatten(1)


def test_every_float16_in_range_is_rounded_as_torch_rounds_it():
    x = torch.arange(2**16, dtype=torch.int32).to(torch.int16).view(torch.float16).to(DEVICE)
    x = x[x.abs() <= 448].view(2, -1)  # Each row has 448 or -448, and so a scale of 1.
    out, scales = torch.empty_like(x, dtype=torch.uint8), torch.empty(2, 1, device=DEVICE)
    round_to_fp8(x, out, scales)
    assert scales.tolist() == [[1], [1]]
    assert torch.equal(out, x.to(E4M3).view(torch.uint8))


@every_scaling
@pytest.mark.parametrize(("rows", "add"), [(1, False), (4, False), (6, True)])
def test_a_layer_multiplies_rounded_inputs_by_the_checkpoints_own_bytes(group, rows, add, calls):
    matrix, bias = random_matrix(group), torch.randn(256).to(DEVICE).half()
    layer = TritonLinears(DEVICE, torch.float16).linear(Projection(matrix, bias))
    x = (torch.randn(rows, 520) ** 3).to(DEVICE).half()[:, :512]
    product = rounded(x, group) @ matrix.dequantise().T + bias
    for out_type, margin in ((torch.float32, 3), (torch.bfloat16, 0)):
        before = torch.randn(rows, 256 + margin).to(DEVICE, out_type)
        layer.write(x, (out := before.clone())[:, :256], add)
        expected = product + before[:, :256] * add
        assert (out[:, :256] - expected).abs().max() < 0.015 * expected.abs().max()
        assert torch.equal(out[:, 256:], before[:, 256:])
    assert {each.data_ptr() for each in calls} == {matrix.values.data_ptr()}


@every_scaling
def test_a_token_is_unmoved_by_the_others_and_a_nan_is_kept(group, calls):
    matrix = fp8.Fp8Matrix.of(Projection(random_matrix(group)))
    x, (alone, among) = torch.randn(4, 512).to(DEVICE).half(), torch.empty(2, 4, 256).to(DEVICE)
    fp8.product(x, matrix, alone, False)
    x[1], x[2, 7], x[3, 7] = 0, torch.nan, torch.inf
    fp8.product(x, matrix, among, False)
    assert torch.equal(among[0], alone[0])
    assert not among[1].any()
    assert among[2:].isnan().all()


@pytest.mark.parametrize(
    ("card", "dtype", "shape", "in_fp8"),
    [
        ((8, 6), torch.bfloat16, (512, 256, 512), False),
        ((8, 9), torch.bfloat16, (48, 16, 48), True),
        ((8, 9), torch.bfloat16, (128, 256, 512), False),
        ((9, 0), torch.bfloat16, (128, 256, 512), True),
        ((9, 0), torch.float32, (128, 256, 512), False),
        ((9, 0), torch.bfloat16, (128, 256, 640), False),
        ((9, 0), torch.bfloat16, (128, 192, 512), False),
        ((9, 0), torch.bfloat16, (64, 256, 512), False),
        ((9, 0), torch.bfloat16, (512, 24, 512), False),
        ((10, 0), torch.bfloat16, (128, 256, 512), False),
        ((10, 0), torch.float16, (512, 256, 512), True),
    ],
)
def test_torch_is_given_only_what_the_card_can_multiply(card, dtype, shape, in_fp8, monkeypatch):
    monkeypatch.setattr(fp8, "capability", lambda _: card)
    matrix = random_matrix(*shape)
    assert fp8.torch_multiplies(matrix, dtype, DEVICE) == in_fp8
    assert not fp8.torch_multiplies(replace(matrix, fp8_inputs=False), dtype, DEVICE)


@pytest.mark.usefixtures("calls")
def test_groups_that_are_not_blocks_keep_their_own_scales():
    matrix = random_matrix(128)
    matrix.scales[200, 1] *= 2
    assert not fp8.torch_multiplies(matrix, torch.bfloat16, DEVICE)


def refuse(*_, **__):
    raise RuntimeError("CUBLAS_STATUS_NOT_SUPPORTED")


@pytest.mark.usefixtures("calls")
@pytest.mark.parametrize("fault", ["refuses", "misreads the scales"])
def test_a_product_that_fails_its_check_gives_way_to_16_bit_inputs(fault, monkeypatch, caplog):
    def misread(a, b, scale_a, scale_b, real=torch._scaled_mm, **named):
        return real(a, b, scale_a[:1].repeat(len(a), 1), scale_b, **named)

    monkeypatch.setattr(torch, "_scaled_mm", refuse if fault == "refuses" else misread)
    matrix, x = random_matrix(64, 16, 64), torch.randn(3, 64).to(DEVICE).half()
    layer = TritonLinears(DEVICE, torch.float16).linear(Projection(matrix))
    assert "Running fp8 weights with 16-bit inputs" in caplog.text
    expected = x.float() @ matrix.dequantise().T
    assert (layer(x) - expected).abs().max() < 0.002 * expected.abs().max()


def save(source, folder, method, inputs):
    if method == "fp8":
        path = save_fp8(source, folder, None) / "config.json"
        config = json.loads(path.read_text())
        config["quantization_config"]["activation_scheme"] = "dynamic" if inputs else "none"
        path.write_text(json.dumps(config))
        return folder
    floats = {"type": "float", "num_bits": 8}
    by_token = floats | {"strategy": "token", "dynamic": True} if inputs else None
    weights = floats | {"strategy": "channel"}
    group = {"targets": ["Linear"], "weights": weights, "input_activations": by_token}
    with torch.inference_mode(False):
        return save_compressed(source, folder, [group])


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fp8", "compressed-tensors"])
@pytest.mark.parametrize("inputs", [True, False], ids=["W8A8", "W8A16"])
def test_only_a_checkpoint_that_declares_fp8_inputs_gets_them(
    method, inputs, calls, tmp_path, caplog
):
    folder = save(tiny("qwen2", tmp_path), tmp_path / "fp8", method, inputs)
    ours, reference = models(folder, torch.float16)
    calls.clear()
    batch = Batch.of([TokenSpan([5, 9, 2], 0, [[0]], 3)])
    got, expected = ours.forward(batch), reference.forward(batch)
    assert (bool(calls), "failed its check" in caplog.text) == (inputs, False)
    assert (got - expected).norm() < (0.15 if inputs else 0.01) * expected.norm()


@pytest.mark.usefixtures("calls")
@pytest.mark.parametrize("case", products.FP8_CASES, ids=lambda case: str(case.group))
def test_the_trial_at_full_size_passes_at_a_small_one(case):
    small = case._replace(shapes=((128, 512),), rows=(2,), repeats=1, dtype=torch.float16)
    outcome = products.try_products(small._replace(device=DEVICE.type))
    assert outcome.launches == 2
    assert products.is_right(outcome, torch.bfloat16)
