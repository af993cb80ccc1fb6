"""params.json and consolidated weights, against Mistral's forward pass written out in torch."""

import json
import math
from random import Random

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import rms_norm, silu
from transformers import AutoModelForCausalLM

from endstop.contract.errors import StartupError, Unservable
from endstop.worker.loading import load
from endstop.worker.model.configs.reading import read_config
from endstop.worker.options import WorkerOptions
from tests.mistral_files import PARAMS, write_model
from tests.worker.engines import BYTES, core_for, greedy, run, save_random_model, tiny_config

PROMPT = Random(0).choices(range(256), k=40)
YARN = {"original_max_position_embeddings": 128, "factor": 8, "beta": 8, "alpha": 2}
VARIANTS = {
    "dense": {},
    "experts": {"moe": {"num_experts": 4, "num_experts_per_tok": 2}},
    "window": {"sliding_window": 7},
    "windows": {"sliding_window": [None, 64]},
    "tied": {"tied_embeddings": True},
    "yarn": {"yarn": YARN | {"apply_scale": True}},
    "unscaled yarn": {"yarn": YARN | {"apply_scale": False}},
    "vision": {"vision_encoder": {"hidden_size": 8}, "q_lora_rank": None, "causal": True},
}


def turns(params, length):
    """RoPE as complex numbers, one for each position and pair of neighbouring dimensions."""
    size, base, gain = params["head_dim"], params["rope_theta"], 1.0
    pairs = torch.arange(size // 2)
    speeds = base ** (-2 * pairs / size)
    if yarn := params.get("yarn"):
        span = yarn["original_max_position_embeddings"] / (2 * math.pi)
        low, high = (size / 2 * math.log(span / yarn[key], base) for key in ("beta", "alpha"))
        slowed = ((pairs - math.floor(low)) / (math.ceil(high) - math.floor(low))).clamp(0, 1)
        speeds = speeds * (1 - slowed + slowed / yarn["factor"])
        gain = 1 + 0.1 * math.log(yarn["factor"]) * yarn["apply_scale"]
    return gain * torch.exp(1j * torch.outer(torch.arange(length).float(), speeds))


def reference_logits(params, weights, tokens):
    def norm(x, name):
        return rms_norm(x, x.shape[-1:], weights[name], params["norm_eps"])

    def heads(x, name):
        split = (x @ weights[name].T).view(len(x), -1, params["head_dim"]).transpose(0, 1)
        return split.repeat_interleave(params["n_heads"] // len(split), 0)

    def rotated(x):
        pairs = torch.complex(x[..., 0::2], x[..., 1::2])
        return torch.view_as_real(pairs * turns(params, len(tokens))).flatten(2)

    def mlp(x, name):
        gate, down, up = (weights[f"{name}.w{i}"] for i in (1, 2, 3))
        return (silu(x @ gate.T) * (x @ up.T)) @ down.T

    x = weights["tok_embeddings"][tokens]
    back = torch.arange(len(tokens))[:, None] - torch.arange(len(tokens))
    for index in range(params["n_layers"]):
        layer, window = f"layers.{index}", params.get("sliding_window")
        window = (window[index] if isinstance(window, list) else window) or len(tokens)
        h = norm(x, f"{layer}.attention_norm")
        q, k, v = (heads(h, f"{layer}.attention.w{part}") for part in "qkv")
        scores = rotated(q) @ rotated(k).mT / params["head_dim"] ** 0.5
        seen = scores.masked_fill((back < 0) | (back >= window), -math.inf).softmax(-1) @ v
        x = x + seen.transpose(0, 1).flatten(1) @ weights[f"{layer}.attention.wo"].T
        h, name = norm(x, f"{layer}.ffn_norm"), f"{layer}.feed_forward"
        if moe := params.get("moe"):
            best, chosen = (h @ weights[f"{name}.gate"].T).topk(moe["num_experts_per_tok"])
            for expert in range(moe["num_experts"]):
                share = (best.softmax(-1) * (chosen == expert)).sum(-1, keepdim=True)
                x = x + share * mlp(h, f"{name}.experts.{expert}")
        else:
            x = x + mlp(h, name)
    return norm(x, "norm") @ weights.get("output", weights["tok_embeddings"]).T


def scores(folder, **options):
    core = core_for(folder, **{"cpu_kernels": "off", "drafts": False} | options)
    (result,) = run(core, greedy(PROMPT, 1, score_prompt=True))
    return [each.value for each in result.prompt_scores]


def expected(params, weights):
    logprobs = reference_logits(params, weights, PROMPT).log_softmax(-1)
    return pytest.approx(logprobs[range(len(PROMPT) - 1), PROMPT[1:]].tolist(), abs=2e-4)


@pytest.mark.parametrize("entries", VARIANTS.values(), ids=VARIANTS)
def test_logprobs_agree_with_interleaved_rope(tmp_path, entries):
    reference = expected(*write_model(tmp_path, **entries))
    assert scores(tmp_path) == reference


def test_logprobs_agree_with_transformers_on_the_same_model_in_its_layout(tmp_path):
    params, weights = write_model(tmp_path)
    model = AutoModelForCausalLM.from_config(read_config(tmp_path, "mistral", None))
    size = params["head_dim"]
    evens_then_odds = [*range(0, size, 2), *range(1, size, 2)]
    for index, layer in enumerate(model.model.layers):
        attention, mlp = layer.self_attn, layer.mlp
        modules = {
            "attention_norm": layer.input_layernorm,
            "ffn_norm": layer.post_attention_layernorm,
            "feed_forward.w1": mlp.gate_proj,
            "feed_forward.w2": mlp.down_proj,
            "feed_forward.w3": mlp.up_proj,
        } | {f"attention.w{part}": getattr(attention, f"{part}_proj") for part in "qkvo"}
        for name, module in modules.items():
            module.weight.data = weights[f"layers.{index}.{name}"]
        for module in (attention.q_proj, attention.k_proj):
            heads = module.weight.data.unflatten(0, (-1, size))
            module.weight.data = heads[:, evens_then_odds].flatten(0, 1)
    model.model.embed_tokens.weight.data = weights["tok_embeddings"]
    model.model.norm.weight.data, model.lm_head.weight.data = weights["norm"], weights["output"]
    model.save_pretrained(tmp_path)

    logprobs = model(torch.tensor([PROMPT])).logits[0].log_softmax(-1)
    reference = logprobs[range(len(PROMPT) - 1), PROMPT[1:]].tolist()
    native = scores(tmp_path, config_format="mistral", load_format="mistral")
    assert native == pytest.approx(reference, abs=2e-4)
    assert native == scores(tmp_path, config_format="hf", load_format="hf")


def test_the_kernels_keep_sixteen_bit_weights_although_params_json_names_no_type(tmp_path):
    reference = expected(*write_model(tmp_path, torch.bfloat16))
    options = WorkerOptions(device="cpu", cpu_threads=1, cpu_kernels="on", drafts=False)
    assert load(tmp_path, BYTES, options).summary.startswith("bfloat16")
    assert scores(tmp_path, cpu_kernels="on", dtype="float32") == reference


@pytest.mark.parametrize("indexed", [False, True])
def test_shards_are_read_with_or_without_an_index(tmp_path, indexed):
    reference, whole = expected(*write_model(tmp_path)), tmp_path / "consolidated.safetensors"
    tensors = load_file(whole)
    places = {name: f"consolidated-{i % 2}.safetensors" for i, name in enumerate(tensors)}
    for shard in set(places.values()):
        save_file({n: t for n, t in tensors.items() if places[n] == shard}, tmp_path / shard)
    whole.unlink()
    if indexed:
        (tmp_path / f"{whole.name}.index.json").write_text(json.dumps({"weight_map": places}))
    assert scores(tmp_path) == reference


def test_each_format_picks_its_own_files_and_they_can_be_mixed(tmp_path):
    reference = expected(*write_model(tmp_path))
    with pytest.raises(StartupError, match=r"no model\.safetensors for --load-format hf"):
        scores(tmp_path, load_format="hf")
    assert scores(tmp_path, load_format="safetensors") == reference

    sizes = {"hidden_size": 48, "intermediate_size": 80, "num_attention_heads": 4, "head_dim": 16}
    rope = {"rope_type": "default", "rope_theta": PARAMS["rope_theta"]}
    save_random_model(
        tmp_path, tiny_config("mistral", **sizes, rms_norm_eps=1e-5, rope_parameters=rope)
    )
    other = scores(tmp_path)
    assert other != reference
    assert scores(tmp_path, config_format="mistral") == pytest.approx(other)
    assert scores(tmp_path, load_format="mistral") == reference


def config_of(folder, max_model_len=None, **entries):
    (folder / "params.json").write_text(json.dumps(PARAMS | entries), encoding="utf-8-sig")
    return read_config(folder, "mistral", max_model_len)


def test_a_missing_context_is_config_jsons_then_the_flags_then_a_default(tmp_path):
    def context(*flag, **entries):
        entries = {"max_position_embeddings": None} | entries
        return config_of(tmp_path, *flag, **entries).max_position_embeddings

    assert (context(), context(100_000), context(5, max_seq_len=900)) == (32_768, 100_000, 900)
    assert context(sliding_window=[None, 64]) == 64
    (tmp_path / "config.json").write_text('{"text_config": {"max_position_embeddings": 700}}')
    assert context(100_000) == 700


def test_the_first_releases_get_their_rope_base(tmp_path):
    for window, base in [(4096, 1e4), (None, 1e6)]:
        config = config_of(tmp_path, rope_theta=None, sliding_window=window)
        assert (config.rope_parameters["rope_theta"], config.sliding_window) == (base, window)


@pytest.mark.parametrize(
    ("entries", "named"),
    [
        ({"quantization": {"qformat_weight": "fp8_e4m3"}}, "quantization"),
        ({"llama_4_scaling": {"beta": 0.1}, "kv_lora_rank": 8}, "llama_4_scaling, kv_lora_rank"),
        ({"moe": {"num_experts": 2, "num_experts_per_tok": 1, "routed_scale": 2}}, "routed_scale"),
        ({"model_type": "mamba", "hidden_dim": None}, "model_type"),
        ({"causal": False}, "causal"),
        ({"yarn": YARN, "sliding_window": [None, 4]}, "sliding_window"),
    ],
)
def test_an_entry_that_cant_be_followed_is_refused_by_name(tmp_path, entries, named):
    with pytest.raises(Unservable, match=named):
        config_of(tmp_path, **entries)


@pytest.mark.parametrize("value", [None, 0, "wide", [1]])
def test_a_bad_entry_is_named(tmp_path, value):
    with pytest.raises(StartupError, match=r"params\.json, n_heads: "):
        config_of(tmp_path, n_heads=value)
