"""Whole checkpoints from each format's own library, against that library's logprobs."""

import itertools
import json
import random
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from endstop.contract.errors import StartupError
from endstop.contract.vocabulary import Vocabulary
from endstop.grammar_cache.decode.token_bytes import read_vocabulary
from tests.worker.engines import core_for, hub_model, save_random_model, tiny_config
from tests.worker.model.agreement import PATHS
from tests.worker.model.families import GRANITE4
from tests.worker.weights.formats.checkpoints import (
    DECOMPRESSED,
    our_logprobs,
    save_compressed,
    save_fp8,
    save_mxfp4,
    their_logprobs,
)
from tests.worker.weights.formats.make_fixtures import FIXTURES, RECIPES, TEXT

LETTERS = Vocabulary(tuple(bytes([64 + i]) for i in range(64)), frozenset(), frozenset({2}))
TOKENS = random.Random(0).choices(range(256), k=40)
SHAPE = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4}
MODELS = {
    "qwen2": {},
    "mixtral": {"num_local_experts": 3},
    "qwen3_moe": {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 32},
    "granitemoehybrid": GRANITE4 | {"shared_intermediate_size": 96},
}


def group(*targets, activations=None, **weights):
    return {
        "targets": [*targets] or ["Linear"],
        "weights": weights,
        "input_activations": activations,
    }


BY_TOKEN = {"num_bits": 8, "strategy": "token", "dynamic": True}
FP8 = {"type": "float", "activations": BY_TOKEN | {"type": "float"}}
W4A16 = [group(num_bits=4, group_size=32, actorder="weight")]
W8A8 = [group(strategy="channel", activations=BY_TOKEN)]
FP8_BLOCK = [group(strategy="block", block_structure=[16, 32], **FP8)]
MIXED = [
    group(r"re:.*[qko]_proj", num_bits=4, group_size=16, symmetric=False),
    group(r"re:.*v_proj", num_bits=8, strategy="channel", symmetric=False),
    group(r"re:.*(gate|up)_proj", strategy="tensor", **FP8),
    group("lm_head", "Embedding", num_bits=8, group_size=32),
]
TIED = [group("Linear", "Embedding", num_bits=4, group_size=32, symmetric=False)]


def close(ours, theirs, atol=5e-4):
    torch.testing.assert_close(ours, torch.as_tensor(theirs), atol=atol, rtol=0)


def tiny(model_type, folder):
    return save_random_model(
        folder / "full", tiny_config(model_type, **SHAPE, **MODELS[model_type])
    )


@pytest.mark.parametrize("options", PATHS)
@pytest.mark.parametrize("name", RECIPES)
def test_fixtures_score_a_text_as_the_tools_that_made_them_do(name, options):
    expected = json.loads((FIXTURES / name / "logprobs.json").read_text())
    close(
        our_logprobs(FIXTURES / name, expected["tokens"], LETTERS, **options), expected["logprobs"]
    )


@pytest.mark.parametrize("options", PATHS)
@pytest.mark.parametrize(
    ("model_type", "groups"),
    [
        pytest.param("qwen2", W4A16, id="W4A16"),
        pytest.param("qwen2", W8A8, id="W8A8"),
        pytest.param("qwen2", MIXED, id="mixed"),
        pytest.param("granitemoehybrid", TIED, id="fused-MLP-and-tied-embedding"),
        pytest.param("mixtral", W4A16, id="W4A16-experts"),
        pytest.param("qwen3_moe", FP8_BLOCK, id="FP8-experts"),
    ],
)
def test_compressed_tensors_agree_with_transformers(model_type, groups, options, tmp_path):
    ignore = ["re:.*gate$", "model.layers.1.self_attn.o_proj"]
    folder = save_compressed(tiny(model_type, tmp_path), tmp_path / "packed", groups, ignore)
    # transformers 5.27 can't dequantise mixed schemes, or experts in blocks, by itself.
    reference = folder / DECOMPRESSED if groups in (MIXED, FP8_BLOCK, TIED) else folder
    close(our_logprobs(folder, TOKENS, **options), their_logprobs(reference, TOKENS))


@pytest.mark.parametrize("options", PATHS)
@pytest.mark.parametrize(
    ("model_type", "block", "scale_fmt"),
    [("qwen2", None, "float"), ("qwen2", (1, 32), "ue8m0"), ("qwen3_moe", (16, 32), "float")],
)
def test_fp8_agrees_with_transformers(model_type, block, scale_fmt, options, tmp_path):
    folder = save_fp8(tiny(model_type, tmp_path), tmp_path / "fp8", block, scale_fmt)
    close(our_logprobs(folder, TOKENS, **options), their_logprobs(folder, TOKENS))


@pytest.mark.parametrize("transposed", [False, True])
def test_stacked_fp8_experts_read_as_separate_ones_do(transposed, tmp_path):
    folder = save_fp8(tiny("qwen3_moe", tmp_path), tmp_path / "fp8", (16, 16))
    expected, tensors = their_logprobs(folder, TOKENS), load_file(folder / "model.safetensors")
    stacks = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
    for layer, stack, end in itertools.product(range(2), stacks, ("", "_scale_inv")):
        experts = f"model.layers.{layer}.mlp.experts"
        names = [f"{experts}.{e}.{part}.weight{end}" for e in range(3) for part in stacks[stack]]
        joined = torch.cat([tensors.pop(name) for name in names]).unflatten(0, (3, -1))
        tensors[f"{experts}.{stack}{end}"] = joined.mT.contiguous() if transposed else joined
    save_file(tensors, folder / "model.safetensors")
    close(our_logprobs(folder, TOKENS), expected)


@pytest.mark.parametrize("options", PATHS)
def test_mxfp4_agrees_with_transformers(options, tiny_model, tmp_path):
    folder = save_mxfp4(tiny_model("gpt_oss"), tmp_path / "mxfp4")
    close(our_logprobs(folder, TOKENS, **options), their_logprobs(folder, TOKENS), 2e-3)


@pytest.mark.slow
def test_a_real_model_in_four_bits_agrees_with_transformers(tmp_path):
    source = hub_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    folder = save_compressed(source, tmp_path / "packed", [group(num_bits=4, group_size=64)])
    tokenizer = AutoTokenizer.from_pretrained(source)
    tokens, vocabulary = tokenizer.encode(TEXT), read_vocabulary(tokenizer, frozenset({2}))
    expected = their_logprobs(folder, tokens)
    for kernels in ("on", "off"):
        ours = our_logprobs(folder, tokens, vocabulary, cpu_kernels=kernels, dtype="float32")
        close(ours, expected, 2e-3)


def test_an_old_checkpoint_has_its_settings_in_a_file_of_their_own(tmp_path):
    folder = Path(shutil.copytree(FIXTURES / "gptq-act-order", tmp_path / "old"))
    config = json.loads((folder / "config.json").read_text())
    fields = config.pop("quantization_config")
    (folder / "config.json").write_text(json.dumps(config))
    old = {key: fields[key] for key in ("bits", "group_size", "desc_act", "sym")}
    (folder / "quantize_config.json").write_text(json.dumps(old), encoding="utf-8-sig")
    expected = json.loads((folder / "logprobs.json").read_text())
    close(our_logprobs(folder, expected["tokens"], LETTERS), expected["logprobs"])


@pytest.mark.parametrize("name", ["awq", "gptq-act-order", "compressed-act-order"])
@pytest.mark.parametrize(
    "damage",
    [None, lambda t: t[:-1], lambda t: t[..., :-1], lambda t: t[None], lambda t: t.bool()],
    ids=["missing", "row", "column", "dimension", "dtype"],
)
def test_a_damaged_tensor_is_an_error_that_names_its_layer(name, damage, tmp_path):
    folder = Path(shutil.copytree(FIXTURES / name, tmp_path / name))
    tensors = load_file(FIXTURES / name / "model.safetensors")
    # With no g_idx, the inputs are simply in order.
    for part in [n for n in tensors if "down_proj" in n and (damage or not n.endswith("g_idx"))]:
        damaged = {n: t for n, t in tensors.items() if n != part}
        if damage:
            damaged[part] = damage(tensors[part]).contiguous()
        save_file(damaged, folder / "model.safetensors")
        with pytest.raises(StartupError, match=r"layers\.0\.mlp\.down_proj"):
            our_logprobs(folder, [1, 2], LETTERS, cpu_kernels="off")


def test_random_weights_never_pass_for_quantised_ones():
    with pytest.raises(StartupError, match="dummy can't make 4-bit AWQ"):
        core_for(FIXTURES / "awq", load_format="dummy")
