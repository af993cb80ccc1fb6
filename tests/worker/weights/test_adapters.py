"""Adapters that peft saved, mixed in one batch with the base model, against peft."""

import json
import random
from functools import cache

import pytest
import torch
from safetensors.torch import load_file, save_file

from endstop.contract.errors import StartupError, Unservable
from endstop.contract.request import BeamOptions
from endstop.worker.cpu.program import ProgramModel
from endstop.worker.drafts.drafter import Drafter
from endstop.worker.drafts.proposer import Proposer
from endstop.worker.schedule import sequence
from endstop.worker.schedule.pages import PagePool, root_digest
from endstop.worker.weights.adapters import CONFIG_FILE, WEIGHTS_FILE
from endstop.worker.weights.rounding import ROUNDINGS, round_int8
from tests.worker.engines import BYTES, core_for, greedy, run, save_random_model, tiny_config
from tests.worker.model.families import BY_LAYER, TINY
from tests.worker.peft_adapters import Reference, load_base, save_adapter

# Two layers of each architecture. Llama's are parts of products that the worker joins.
TARGETS = {
    "llama": ["v_proj", "up_proj"],
    "qwen3": ["k_proj", "down_proj"],
    "phi3": ["qkv_proj", "down_proj"],
    "gpt2": ["c_attn", "c_fc"],
    "gemma": ["q_proj", "gate_proj"],
    "gemma3": ["q_proj", "o_proj"],
    "gpt_neox": ["query_key_value", "dense"],
    "mixtral": ["q_proj", "v_proj"],
    "glm4": ["q_proj", "gate_up_proj"],
    "qwen3_5": ["in_proj_z", "q_proj"],
    "granite4": ["k_proj", "input_linear"],
}
SLOW = ("qwen3", "gemma3", "gpt_neox", "mixtral", "glm4", "gemma", "granite4")
PROMPT = random.Random(0).choices(range(256), k=37)
KERNELS = pytest.mark.parametrize("kernels", ["on", "off"])


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @cache
    def saved(name):
        folder = tmp_path_factory.mktemp(name)
        base = save_random_model(folder / "base", TINY[name]())
        first, second = targets = TARGETS[name]
        configs = {
            "wide": {"r": 17, "lora_alpha": 20},
            "one": {"r": 1, "lora_alpha": 2, "target_modules": [second]},
            "rs": {"r": 8, "lora_alpha": 4, "use_rslora": True, "target_modules": targets},
            "patterns": {
                "target_modules": targets,
                "rank_pattern": {first: 3, rf"1\.\w+\.{second}": 6},
                "alpha_pattern": {rf"0\.\w+\.{first}": 12, second: 3},
            },
        }
        if name == "mixtral":  # `all-linear` would take in the experts, which are refused.
            configs["wide"]["target_modules"] = ["k_proj", "o_proj"]
        return base, {key: save_adapter(base, folder / key, **configs[key]) for key in configs}

    return saved


def serving(base, adapters, **options):
    options = {"max_num_batched_tokens": 48, "drafts": False, "cpu_kernels": "off"} | options
    return core_for(base, adapters=tuple(adapters.items()), **options)


def mixed(adapters, tokens=12, **fields):
    """The same prompt for all, so that a page that was shared would show."""
    return [greedy(PROMPT, tokens, adapter=name, **fields) for name in (*adapters, "")]


def errors(reference, requests, results):
    """For each request, how far its logprobs are from peft's, over all its choices."""
    found = []
    for request, result in zip(requests, results, strict=True):
        # Beams that spell the same text count as one.
        assert len(result.choices) >= min(2, len(request.choices)), result.error
        gaps = [
            reference.logprobs(request.adapter, request.prompt, choice.tokens)
            - torch.tensor([entry.value for entry in choice.logprobs])
            for choice in result.choices.values()
        ]
        found.append(torch.cat(gaps).abs().max().item())
    return found


def worst(reference, core, requests):
    return max(errors(reference, requests, run(core, *requests)))


@KERNELS
@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name in TARGETS]
)
def test_mixed_adapters_agree_with_peft(saved, name, kernels):
    base, adapters = saved(name)
    reference = Reference(load_base(base), adapters)
    core = serving(base, adapters, cpu_kernels=kernels)
    assert isinstance(core.model, ProgramModel) == (kernels == "on" and name not in BY_LAYER)
    tables = [reference.table(name, PROMPT) for name in ("", *adapters)]
    assert all((table - tables[0]).abs().max() > 0.02 for table in tables[1:])

    assert worst(reference, core, mixed(adapters)) < 3e-4
    assert worst(reference, core, mixed(adapters)[::-1]) < 3e-4  # from the prefix cache


@KERNELS
def test_they_agree_under_preemption_beams_and_drafts(saved, kernels):
    base, adapters = saved("llama")
    reference = Reference(load_base(base), adapters)
    core = serving(base, adapters, cpu_kernels=kernels)
    beams = mixed(adapters, 6, choices=(0, 1, 2), beam_search=BeamOptions())
    assert worst(reference, core, beams) < 3e-4

    core.scheduler.cache.pool = PagePool(8)
    plain = run(core, *(requests := mixed(adapters, 30)))
    assert core.scheduler.preemptions
    assert max(errors(reference, requests, plain)) < 3e-4

    # Each prompt now holds its own reply, and passes cost the same at any size.
    core.scheduler.cache.pool = PagePool(64)
    core.sampling.drafter = Drafter(Proposer(BYTES), [1.0] * 49)
    requests = [
        greedy([*PROMPT, *result.choices[0].tokens, *PROMPT], 30, adapter=request.adapter)
        for request, result in zip(requests, plain, strict=True)
    ]
    assert worst(reference, core, requests) < 3e-4
    assert 0 < core.stats.accepted_draft_tokens < core.stats.draft_tokens


@KERNELS
@pytest.mark.parametrize("quantization", ["int8", "int4"])
def test_over_rounded_weights_they_agree_with_peft_over_the_same(saved, quantization, kernels):
    base, adapters = saved("llama")
    model, rounding = load_base(base), ROUNDINGS[quantization]
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear):
            rounded = round_int8 if layer is model.lm_head else rounding.layers
            layer.weight.data = rounded(layer.weight.data).dequantise()
    core = serving(base, adapters, cpu_kernels=kernels, quantization=quantization)
    requests = mixed(adapters)
    results, reference = run(core, *requests), Reference(model, adapters)
    found = errors(reference, requests, results)
    # The kernels round each product's inputs too, most coarsely for int4.
    assert max(found) < ({"int8": 2e-3, "int4": 0.1}[quantization] if kernels == "on" else 3e-4)
    unadapted = errors(reference, [requests[-1]] * 4, results[:4])
    assert all(near < far / 2 for near, far in zip(found, unadapted, strict=False))


def test_a_page_is_reused_by_its_own_adapter_alone_and_sharing_one_would_show(saved, monkeypatch):
    base, adapters = saved("llama")
    reference, core = Reference(load_base(base), adapters), serving(base, adapters)

    def one_by_one():
        results = [run(core, request)[0] for request in mixed(adapters)]
        cached = [result.choices[0].end.cached_tokens for result in results]
        return cached, errors(reference, mixed(adapters), results)

    for expected in (0, 32):
        cached, found = one_by_one()
        assert (cached, max(found) < 3e-4) == ([expected] * 5, True)

    core.scheduler.cache.pool = PagePool(64)
    monkeypatch.setattr(sequence, "root_digest", lambda salt, adapter: root_digest(salt))
    cached, found = one_by_one()
    assert (cached, min(found[1:]) > 0.01) == ([0, 32, 32, 32, 32], True)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"target_modules": ["q_proj", "embed_tokens"]}, "embed_tokens"),
        ({"target_modules": ["lm_head"]}, "lm_head"),
        ({"trainable_token_indices": [3]}, "trainable_token_indices"),
        ({"bias": "all"}, "bias all"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights pissa"),
    ],
)
def test_more_than_plain_lora_is_refused_by_name(tiny_llama, tmp_path, config, cause):
    with pytest.raises(Unservable, match=f"the adapter odd .*{cause}"):
        serving(tiny_llama, {"odd": save_adapter(tiny_llama, tmp_path, **config)})


@pytest.mark.parametrize("other", [{"hidden_size": 48}, {"num_hidden_layers": 3}])
def test_an_adapter_of_another_model_is_refused_with_that_models_name(tiny_llama, tmp_path, other):
    base = save_random_model(tmp_path / "other", tiny_config("llama", **other))
    with pytest.raises(StartupError, match=f"the adapter odd .*trained on {base}"):
        serving(tiny_llama, {"odd": save_adapter(base, tmp_path / "odd")})


def test_a_damaged_adapter_is_named_and_one_that_an_editor_saved_is_read(tiny_llama, tmp_path):
    def refusal():
        with pytest.raises(StartupError, match="the adapter odd") as raised:
            serving(tiny_llama, {"odd": tmp_path})
        return raised.value.message

    save_adapter(tiny_llama, tmp_path)
    config_file, weights_file = tmp_path / CONFIG_FILE, tmp_path / WEIGHTS_FILE
    config, tensors = json.loads(config_file.read_bytes()), load_file(weights_file)
    for fault in ({"lora_alpha": None}, {"lora_alpha": "nan"}, {"alpha_pattern": {"(": 1}}):
        config_file.write_text(json.dumps(config | fault))
        assert "lora_alpha or alpha_pattern" in refusal()
    config_file.write_text(json.dumps(config, indent=1), "utf-8-sig", newline="\r\n")
    assert "odd" in serving(tiny_llama, {"odd": tmp_path}).adapters

    save_file({key: each.clone() for key, each in list(tensors.items())[1:]}, weights_file)
    assert "lacks a matching" in refusal()
    weights_file.write_bytes(b"version https://git-lfs.github.com/spec/v1")
    assert "can't read" in refusal()
    weights_file.rename(tmp_path / "adapter_model.bin")
    assert "must be safetensors" in refusal()
