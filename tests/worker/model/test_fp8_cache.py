"""An FP8 KV cache in plain torch, against transformers with compressed-tensors' own rounding."""

import json
import shutil

import pytest
import torch
from compressed_tensors.quantization import QuantizationArgs, fake_quantize
from safetensors.torch import load_file, save_file
from transformers import DynamicCache

from endstop.contract.errors import StartupError
from endstop.worker.backend import TorchBackend
from endstop.worker.loading import open_weights
from endstop.worker.model.configs.reading import read_config
from endstop.worker.model.inspection import state_layout
from endstop.worker.options import WorkerOptions
from tests.worker.engines import core_for, greedy, run
from tests.worker.model.agreement import random_prompts, reference_model

SCHEME = {"num_bits": 8, "type": "float", "strategy": "tensor", "symmetric": True}
# The first layer's keys saturate, and many of the second layer's values are subnormal.
SCALES = {0: (0.003, 0.02), 1: (0.05, 30.0)}
FP8 = {"kv_cache_dtype": "fp8", "cpu_kernels": "off"}


def with_tensors(folder, target, extra):
    """Copy a checkpoint, add these tensors, and declare a scheme for the KV cache alone."""
    shutil.copytree(folder, target)
    tensors = load_file(folder / "model.safetensors")
    tensors |= {name: torch.tensor(value) for name, value in extra.items()}
    save_file(tensors, target / "model.safetensors")
    declared = {"quant_method": "compressed-tensors", "format": "dense", "kv_cache_scheme": SCHEME}
    config = json.loads((folder / "config.json").read_text()) | {"quantization_config": declared}
    (target / "config.json").write_text(json.dumps(config))
    return target


def with_scales(folder, target, scales=SCALES):
    attention = {"gpt2": "transformer.h.{}.attn"}.get(
        read_config(folder, "auto", None).model_type, "model.layers.{}.self_attn"
    )
    extra = {
        f"{attention.format(layer)}.{part}_scale": [scale]
        for layer, both in scales.items()
        for part, scale in zip("kv", both, strict=True)
    }
    return with_tensors(folder, target, extra)


class RoundingCache(DynamicCache):
    def __init__(self, scales):
        super().__init__()
        self._scales = scales

    def update(self, keys, values, layer, *_, **__):
        return tuple(
            fake_quantize(each, torch.tensor(scale), None, QuantizationArgs(**SCHEME))
            for each, scale in zip((keys, values), self._scales.get(layer, (1.0, 1.0)), strict=True)
        )


@torch.no_grad()
def error_of(core, reference, cache):
    """The median over a prompt's tokens, since a near tie in the cache may round either way."""
    [prompt] = random_prompts(40)
    [scored] = run(core, greedy(prompt, 0, score_prompt=True))
    table = reference(torch.tensor([prompt]), cache=cache).logits[0].log_softmax(1)
    ours = torch.tensor([each.value for each in scored.prompt_scores])
    return float((ours - table[range(39), prompt[1:]]).abs().median())


@pytest.mark.parametrize("kernels", ["on", "off"])
@pytest.mark.parametrize(("name", "scales"), [("llama", SCALES), ("llama", {}), ("gpt2", SCALES)])
def test_logprobs_are_those_of_rounded_keys_and_values(name, scales, kernels, tiny_model, tmp_path):
    folder, reference = tiny_model(name), reference_model(tiny_model(name)).eval()
    options = FP8 | {"cpu_kernels": kernels, "drafts": False}
    core = core_for(with_scales(folder, tmp_path / "scaled", scales), **options)
    assert error_of(core, reference, RoundingCache(scales)) < 1e-4
    assert error_of(core, reference, DynamicCache()) > 1e-3


def test_without_the_flag_the_scales_are_not_read_and_a_page_takes_more(tiny_llama, tmp_path):
    folder = with_scales(tiny_llama, tmp_path / "scaled", {0: (0.0, 1.0)})
    small = {"kv_cache_memory_bytes": 2**20, "drafts": False}
    plain = core_for(folder, cpu_kernels="off", dtype="float32", **small)
    assert error_of(plain, reference_model(tiny_llama), DynamicCache()) < 1e-4
    rounded = core_for(tiny_llama, **small, **FP8)
    assert rounded.scheduler.cache.pool.size // 4 == plain.scheduler.cache.pool.size
    assert 0.99 * 2**20 < rounded.model.state.pages.nbytes <= 2**20


def scales_in(folder):
    backend = TorchBackend(WorkerOptions(**FP8))
    weights = open_weights(folder, read_config(folder, "auto", None), torch.float32, backend)
    layout = state_layout(weights.module)
    return [layout.scales_of(layer) for layer in layout.kv]


@pytest.mark.parametrize(
    ("stored", "scales"),
    [
        ({"k_scale": 0.5, "v_scale": [2.0]}, (0.5, 2.0)),
        ({"attn.k_scale": 0.5, "attn.v_scale": 2.0}, (0.5, 2.0)),
        ({"k_proj.k_scale": 0.5, "v_proj.v_scale": 2.0}, (0.5, 2.0)),
        ({"qkv_proj.k_scale": 0.5, "qkv_proj.v_scale": 2.0}, (0.5, 2.0)),
        ({"k_proj.output_scale": 0.5, "v_proj.output_scale": 2.0}, (0.5, 2.0)),
        ({"kv_scale": 0.5}, (0.5, 0.5)),
        ({"k_scale": [[[0.25]], [[0.5]]], "v_scale": [[[2.0]], [[1.5]]]}, (0.5, 2.0)),
    ],
    ids=lambda value: next(iter(value)) if isinstance(value, dict) else "",
)
def test_each_librarys_scales_are_read(stored, scales, tiny_llama, tmp_path):
    extra = {f"model.layers.1.self_attn.{name}": value for name, value in stored.items()}
    folder = with_tensors(tiny_llama, tmp_path / "scaled", extra)
    assert scales_in(folder) == [(1.0, 1.0), scales]


@pytest.mark.parametrize("scale", [0.0, -1.0, float("nan"), float("inf"), []])
def test_a_scale_that_cannot_be_used_is_refused_by_name(scale, tiny_llama, tmp_path):
    folder = with_scales(tiny_llama, tmp_path / "scaled", {1: (1.0, scale)})
    with pytest.raises(StartupError, match=r"^layers\.1\.self_attn\.v_scale is .* positive"):
        scales_in(folder)
