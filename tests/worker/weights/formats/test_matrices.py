"""Single matrices of any shape, against each format's library or its plain definition."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import LlamaConfig

from endstop.worker.weights.formats import format_of
from endstop.worker.weights.formats.unpacking import StoredLayer
from tests.worker.weights.formats.checkpoints import compress_layers, round_to_fp8

seeded = settings(max_examples=40, derandomize=True, deadline=None, database=None)
seeds = st.integers(0, 2**31)


def format_for(**fields):
    return format_of(LlamaConfig(quantization_config=fields), None)


def read(fields, parts):
    tensors = {f"layer.{part}": tensor for part, tensor in parts.items()}
    stored = format_for(**fields)
    matrix = stored.read(StoredLayer(tensors, "layer"))
    # Keys with no values show that `bits` reads nothing.
    assert stored.bits(dict.fromkeys(tensors), "layer") >= (4 if matrix.kind == "int4" else 8)
    assert stored.bits(dict.fromkeys([*tensors, "other.weight"]), "other") is None
    assert matrix.values.dtype == matrix.zeros.dtype == torch.uint8
    assert all(each.is_contiguous() for each in (matrix.values, matrix.scales, matrix.zeros))
    return matrix.dequantise()


def words(levels, bits, order=None):
    """Each row's levels in int32 words, lowest bits first, by plain arithmetic."""
    runs = levels.unflatten(1, (-1, 32 // bits))[..., order or slice(None)]
    return (runs * (2**bits) ** torch.arange(32 // bits)).sum(2).int()


def random_layer(outputs, inputs, group, bits):
    """Levels, zero points and scales, with the inputs first, and each input's group."""
    groups = torch.arange(inputs) // (inputs if group == -1 else group)
    count = int(groups[-1]) + 1
    levels, zeros = (torch.randint(2**bits, (rows, outputs)) for rows in (inputs, count))
    return levels, zeros, torch.randn(count, outputs).half(), groups


@seeded
@given(seeds, st.integers(1, 9), st.integers(1, 40), st.sampled_from([-1, 16, 48, 128]))
def test_awq_reads_any_shape(seed, eights_out, eights_in, group):
    torch.manual_seed(seed)
    levels, zeros, scales, groups = random_layer(8 * eights_out, 8 * eights_in, group, 4)
    qweight, qzeros = (words(each, 4, [0, 2, 4, 6, 1, 3, 5, 7]) for each in (levels, zeros))
    parts = {"qweight": qweight, "qzeros": qzeros, "scales": scales}
    found = read({"quant_method": "awq", "group_size": group}, parts)
    assert torch.equal(found.T, (levels - zeros[groups]) * scales[groups].float())


@seeded
@given(
    seeds,
    st.integers(1, 9),
    st.integers(1, 40),
    st.sampled_from([-1, 16, 48, 128]),
    st.sampled_from([4, 8]),
    st.sampled_from(["gptq", "gptq_v2"]),
    st.sampled_from(["shuffled", "sorted", "zeros", "absent"]),
)
def test_gptq_reads_any_shape_and_order(seed, eights_out, eights_in, group, bits, layout, order):
    torch.manual_seed(seed)
    levels, zeros, scales, groups = random_layer(8 * eights_out, 8 * eights_in, group, bits)
    if order == "shuffled":
        groups = groups[torch.randperm(len(groups))]
    qzeros = words(zeros - int(layout == "gptq"), bits)
    parts = {"qweight": words(levels.T, bits).T.contiguous(), "qzeros": qzeros, "scales": scales}
    if order != "absent":
        parts["g_idx"] = groups.int() * (order != "zeros")
    fields = {"quant_method": "gptq", "bits": bits, "group_size": group}
    found = read(fields | {"checkpoint_format": layout}, parts)
    assert torch.equal(found.T, (levels - zeros[groups]) * scales[groups].float())


@pytest.mark.parametrize("strategy", ["tensor", "channel", "group", "block"])
@settings(seeded, max_examples=25)
@given(
    seeds,
    st.integers(1, 40),
    st.integers(1, 40),
    st.sampled_from(["W4A16", "W8A16", "W4A8", "W8A8", "FP8"]),
    st.booleans(),
)
def test_compressed_tensors_read_as_the_library_decompresses(
    strategy, seed, outputs, width, scheme, symmetric
):
    torch.manual_seed(seed)
    weights = {"strategy": strategy, "num_bits": 4 if "W4" in scheme else 8, "symmetric": symmetric}
    weights |= {"type": "float", "symmetric": True} if scheme == "FP8" else {}
    weights |= {"group": {"group_size": 16}, "block": {"block_structure": [8, 32]}}.get(
        strategy, {}
    )
    group = {"targets": ["Linear"], "weights": weights}
    if not scheme.endswith("A16"):
        by_token = {"strategy": "token", "dynamic": True, "type": weights.get("type", "int")}
        group["input_activations"] = by_token
    inputs = width * (16 if strategy == "group" else 2)
    model = torch.nn.Sequential(torch.nn.Linear(inputs, outputs, bias=False))
    compressor = compress_layers(model, [group])
    found = read(compressor.quantization_config.model_dump(mode="json"), model[0].state_dict())
    compressor.decompress_model(model)
    torch.testing.assert_close(found, model[0].weight, atol=1e-7, rtol=0)


@pytest.mark.parametrize("name", ["weight_scale", "weight_scale_inv"])
@pytest.mark.parametrize(
    ("tile", "shape"),
    [((32, 48), []), ((32, 48), [1]), ((1, 48), [32]), ((1, 48), [32, 1]), ((8, 16), [4, 3])],
)
def test_fp8_scales_come_in_several_shapes_and_under_two_names(name, tile, shape):
    torch.manual_seed(0)
    weight = torch.randn(32, 48) * torch.logspace(-2, 2, 32)[:, None]
    values, scales = round_to_fp8("layer.weight", weight, tile).values()
    fields = {"quant_method": "fp8", "weight_block_size": [8, 16] if tile == (8, 16) else None}
    found = read(fields, {"weight": values, name: scales.reshape(shape)})
    torch.testing.assert_close(found, weight, atol=float(scales.max()) / 512, rtol=1 / 16)


@seeded
@given(seeds, st.integers(1, 300), st.integers(1, 300))
def test_fp8_blocks_may_be_cut_short_at_the_edges(seed, outputs, inputs):
    torch.manual_seed(seed)
    values = torch.randn(outputs, inputs).to(torch.float8_e4m3fn)
    scales = torch.rand(-(-outputs // 128), -(-inputs // 128)).bfloat16()
    fields = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    found = read(fields, {"weight": values, "weight_scale_inv": scales})
    spread = torch.kron(scales.float(), torch.ones(128, 128))[:outputs, :inputs]
    assert torch.equal(found, values.float() * spread)
