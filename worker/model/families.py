"""The model families that the worker runs, and what their layers are made of.

Names in quotes are those of transformers' submodules, and every default is Llama's.
"""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple


class Attention(NamedTuple):
    qkv: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    qk_norm: Literal["per_head", "all_heads"] | None = None
    value_norm: bool = False
    keys_as_values: bool = False
    interleaved_rope: bool = False
    """RoPE pairs neighbouring dimensions (GPT-J style), and not one from each half."""
    gated_queries: bool = False
    """`q_proj` also gives a gate for each head's output."""
    softcap: bool = False
    sinks: bool = False


class GatedDeltaNet(NamedTuple):
    """Qwen3.5's linear attention, in the submodule "linear_attn"."""


class Mlp(NamedTuple):
    module: str = "mlp"
    gate_up: tuple[str, ...] = ("gate_proj", "up_proj")
    down: str = "down_proj"


class Moe(NamedTuple):
    router: str = "gate"
    shared_expert: Mlp | None = None
    shared_expert_gate: bool = False


class MlpBesideMoe(NamedTuple):
    """Gemma 4's block, in which the dense MLP, the router and the experts have their own norms."""


class NormNames(NamedTuple):
    before_mixer: str | None = "input_layernorm"
    after_mixer: str | None = None
    before_mlp: str | None = "post_attention_layernorm"
    after_mlp: str | None = None


Mixer = Attention | GatedDeltaNet
FeedForward = Mlp | Moe | MlpBesideMoe


class Family(NamedTuple):
    """Where layers differ, `mixer` or `mlp` is a function of the config and the layer's index."""

    mixer: Mixer | Callable[[Any, int], Mixer] = Attention()
    mlp: FeedForward | Callable[[Any, int], FeedForward] = Mlp()
    norms: NormNames = NormNames()
    translated: bool = True
    """If False, transformers' own modules run the model, and the fields above are unused."""
    gain_offset: float = 0.0
    """An RMS norm adds this to its stored weights."""
    per_layer_embeddings: bool = False
    window_in_config: bool = False
    """Every layer has the config's `sliding_window`. Otherwise each module has its own."""
    overflows_float16: bool = False


def _gemma4_mixer(config: Any, index: int) -> Mixer:
    if config.attention_k_eq_v and config.layer_types[index] != "sliding_attention":
        return Attention(("q_proj", "k_proj"), "per_head", value_norm=True, keys_as_values=True)
    return Attention(qk_norm="per_head", value_norm=True)


def _qwen3_5_mixer(config: Any, index: int) -> Mixer:
    if config.layer_types[index] == "linear_attention":
        return GatedDeltaNet()
    return Attention(qk_norm="per_head", gated_queries=True)


def _qwen3_moe_mlp(config: Any, index: int) -> FeedForward:
    sparse = config.num_experts and (index + 1) % config.decoder_sparse_step == 0
    return Moe() if sparse and index not in config.mlp_only_layers else Mlp()


def _glm4_moe_mlp(config: Any, index: int) -> FeedForward:
    sparse = index >= config.first_k_dense_replace
    return Moe(shared_expert=Mlp("shared_experts")) if sparse else Mlp()


_QK_NORM = Attention(qk_norm="per_head")
_FUSED_MLP = Mlp(gate_up=("gate_up_proj",))
_NORMS_AFTER = NormNames(None, "post_attention_layernorm", None, "post_feedforward_layernorm")
_SANDWICH = _NORMS_AFTER._replace(
    before_mixer="input_layernorm", before_mlp="pre_feedforward_layernorm"
)
_GLM4_NORMS = NormNames(after_mixer="post_self_attn_layernorm", after_mlp="post_mlp_layernorm")
_GEMMA = Family(norms=_SANDWICH, overflows_float16=True)

FAMILIES = {
    "gemma": Family(gain_offset=1),
    "gemma2": _GEMMA._replace(mixer=Attention(softcap=True), gain_offset=1),
    "gemma3_text": _GEMMA._replace(mixer=_QK_NORM, gain_offset=1),
    "gemma4_text": _GEMMA._replace(
        mixer=_gemma4_mixer,
        mlp=lambda config, _: MlpBesideMoe() if config.enable_moe_block else Mlp(),
        per_layer_embeddings=True,
    ),
    "gemma4_unified_text": _GEMMA._replace(mixer=_gemma4_mixer),
    "glm": Family(Attention(interleaved_rope=True), _FUSED_MLP),
    "glm4": Family(Attention(interleaved_rope=True), _FUSED_MLP, _GLM4_NORMS),
    "glm4_moe": Family(
        lambda config, _: _QK_NORM if config.use_qk_norm else Attention(), _glm4_moe_mlp
    ),
    "gpt2": Family(translated=False),
    "gpt_neox": Family(translated=False),
    "gpt_oss": Family(Attention(sinks=True), Moe("router")),
    "granite": Family(),
    "granitemoehybrid": Family(
        mlp=Mlp("shared_mlp", ("input_linear",), "output_linear"), overflows_float16=True
    ),
    "llama": Family(),
    "ministral": Family(),
    "ministral3": Family(window_in_config=True),
    "mistral": Family(window_in_config=True),
    "mixtral": Family(mlp=Moe(), window_in_config=True),
    "olmo2": Family(Attention(qk_norm="all_heads"), norms=_NORMS_AFTER),
    "olmo3": Family(Attention(qk_norm="all_heads"), norms=_NORMS_AFTER),
    "phi": Family(translated=False),
    "phi3": Family(Attention(("qkv_proj",)), _FUSED_MLP, window_in_config=True),
    "qwen2": Family(),
    "qwen3": Family(_QK_NORM),
    "qwen3_5_moe_text": Family(
        _qwen3_5_mixer, Moe("gate", Mlp("shared_expert"), shared_expert_gate=True), gain_offset=1
    ),
    "qwen3_5_text": Family(_qwen3_5_mixer, gain_offset=1),
    "qwen3_moe": Family(_QK_NORM, _qwen3_moe_mlp),
    "smollm3": Family(),
}
"""The keys are the text model's `model_type`. Each family is tested against transformers."""
