"""A tiny config for each family. Windows, caps and groups are small enough to change results."""

import pytest
from transformers import AutoConfig

from tests.worker.engines import tiny_config

WINDOWS = {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
MROPE = {"mrope_section": [2, 1, 1], "mrope_interleaved": True}
HYBRID = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
}
GEMMA4 = {
    "num_hidden_layers": 4,
    "layer_types": 2 * WINDOWS["layer_types"],
    "sliding_window": 20,
    "head_dim": 16,
    "global_head_dim": 32,
    "final_logit_softcapping": 9.0,
}
GRANITE = {
    "attention_multiplier": 0.2,
    "logits_scaling": 2.0,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.5,
}
GRANITE4 = GRANITE | {
    "layer_types": ["attention", "attention"],
    "num_local_experts": 0,
    "num_experts_per_tok": 0,
    "shared_intermediate_size": 88,
    "mamba_n_heads": 8,
    "tie_word_embeddings": True,
}
KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
SIGLIP = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "image_size": 32}
SIGLIP |= {"num_attention_heads": 1}
QWEN_VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1}
QWEN_VISION |= {"out_hidden_size": 72, "num_position_embeddings": 4, "deepstack_visual_indexes": []}


def rope(kind, **fields):
    scaled = {} if kind == "default" else {"original_max_position_embeddings": 128}
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 1e4} | scaled | fields}


def tiny(model_type, **fields):
    return lambda: tiny_config(model_type, **fields)


def wrapped(model_type, text, vision, **fields):
    def make():
        parts = {"text_config": text().to_dict(), "vision_config": vision and dict(vision)}
        return AutoConfig.for_model(model_type, **parts, **fields)

    return make


ministral3 = tiny(
    "ministral3",
    head_dim=16,
    **rope("yarn", factor=64.0, original_max_position_embeddings=16, llama_4_scaling_beta=0.5),
)
hybrid_rope = rope("default", partial_rotary_factor=0.25, **MROPE)

TINY = {
    "llama": tiny("llama", **rope("llama3", **LLAMA3)),
    "llama-biased": tiny("llama", attention_bias=True, mlp_bias=True),
    "mistral": tiny("mistral", sliding_window=20, head_dim=40),
    "ministral": tiny("ministral", head_dim=16, **WINDOWS),
    "ministral3": wrapped("mistral3", ministral3, SIGLIP | {"head_dim": 8}),
    "mistral-small3": wrapped(
        "mistral3",
        tiny("mistral", sliding_window=None, head_dim=16),
        SIGLIP | {"head_dim": 8},
        tie_word_embeddings=False,
    ),
    "mixtral": tiny("mixtral", num_local_experts=4, sliding_window=20),
    "qwen2": tiny("qwen2", use_sliding_window=True, **WINDOWS),
    "qwen3": tiny("qwen3", head_dim=32, **rope("yarn", factor=8.0)),
    "qwen3_moe": tiny("qwen3_moe", **EXPERTS),
    "qwen3_vl": wrapped(
        "qwen3_vl",
        tiny("qwen3_vl_text", head_dim=8, **rope("default", **MROPE)),
        QWEN_VISION,
        tie_word_embeddings=True,
    ),
    "qwen3_vl_moe": wrapped(
        "qwen3_vl_moe",
        tiny("qwen3_vl_moe_text", head_dim=8, **EXPERTS, **rope("default", **MROPE)),
        QWEN_VISION,
    ),
    "qwen3_5": wrapped("qwen3_5", tiny("qwen3_5_text", **HYBRID, **hybrid_rope), QWEN_VISION),
    "qwen3_5_moe": wrapped(
        "qwen3_5_moe",
        tiny(
            "qwen3_5_moe_text",
            shared_expert_intermediate_size=40,
            **HYBRID | EXPERTS | hybrid_rope,
        ),
        QWEN_VISION,
    ),
    "gemma": tiny("gemma", head_dim=16),
    "gemma2": tiny(
        "gemma2", head_dim=16, query_pre_attn_scalar=12, attn_logit_softcapping=2.0, **WINDOWS
    ),
    "gemma3_text": tiny("gemma3_text", head_dim=16, final_logit_softcapping=9.0, **WINDOWS),
    "gemma3": wrapped(
        "gemma3", tiny("gemma3_text", head_dim=16, **WINDOWS), SIGLIP, mm_tokens_per_image=4
    ),
    "gemma4-small": wrapped(
        "gemma4",
        tiny(
            "gemma4_text",
            vocab_size_per_layer_input=275,
            hidden_size_per_layer_input=12,
            num_kv_shared_layers=2,
            pad_token_id=0,
            use_double_wide_mlp=True,
            **GEMMA4,
        ),
        None,
    ),
    "gemma4-moe": tiny(
        "gemma4_text",
        hidden_size_per_layer_input=0,
        enable_moe_block=True,
        num_experts=4,
        top_k_experts=2,
        moe_intermediate_size=32,
        **GEMMA4 | KEYS_AS_VALUES,
    ),
    "gemma4_unified": tiny("gemma4_unified_text", **GEMMA4 | KEYS_AS_VALUES),
    "gpt_oss": tiny(
        "gpt_oss",
        hidden_size=64,
        intermediate_size=64,
        head_dim=16,
        num_local_experts=4,
        num_experts_per_tok=2,
        swiglu_limit=1.0,
        **rope("yarn", factor=8.0, truncate=False) | WINDOWS,
    ),
    "glm": tiny("glm", head_dim=16),
    "glm4": tiny("glm4", head_dim=16),
    "glm4_moe": tiny(
        "glm4_moe",
        head_dim=16,
        attention_bias=True,
        use_qk_norm=True,
        n_routed_experts=12,
        n_group=3,
        topk_group=2,
        num_experts_per_tok=3,
        moe_intermediate_size=32,
        routed_scaling_factor=2.5,
    ),
    "olmo2": tiny("olmo2"),
    "olmo3": tiny("olmo3", **WINDOWS),
    "phi": tiny("phi"),
    "phi3": tiny("phi3", sliding_window=20),
    "phi3-longrope": tiny(
        "phi3",
        original_max_position_embeddings=128,
        **rope(
            "longrope", partial_rotary_factor=0.5, short_factor=[1.5] * 3, long_factor=[4.0] * 3
        ),
    ),
    "gpt2": tiny("gpt2", num_key_value_heads=None, scale_attn_by_inverse_layer_idx=True),
    "gpt_neox": tiny("gpt_neox", num_key_value_heads=None, hidden_size=96),
    "granite": tiny("granite", **GRANITE),
    "granite4": tiny("granitemoehybrid", position_embedding_type="rope", **GRANITE4),
    "granite4-nope": tiny("granitemoehybrid", position_embedding_type="nope", **GRANITE4),
    "smolvlm": wrapped("idefics3", tiny("llama"), SIGLIP, tie_word_embeddings=False),
    "smollm3": tiny("smollm3", no_rope_layers=[1, 0]),
}
BY_LAYER = {"gpt2", "gpt_neox", "phi"}
ONE_OF_EACH_KIND = ["llama", "qwen3_5_moe", "gemma4-small", "gemma4-moe", "gpt_oss", "glm4", "gpt2"]


def mostly_slow(names=TINY, quick=ONE_OF_EACH_KIND):
    """Names as a test's parameters."""
    return [pytest.param(name, marks=[pytest.mark.slow] * (name not in quick)) for name in names]
