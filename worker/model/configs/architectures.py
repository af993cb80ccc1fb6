"""What a model's config alone tells: whether the worker can run it, and its context length."""

from typing import TYPE_CHECKING, Any

from endstop.contract.errors import StartupError, Unservable
from endstop.worker.model.families import FAMILIES

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

# Qwen3-VL's text model is Qwen3's but for M-RoPE and DeepStack, which `ImageInputs` describes.
_SAME_FOR_TEXT: dict[str, dict[str, Any]] = {
    "qwen3_vl_text": {"model_type": "qwen3"},
    "qwen3_vl_moe_text": {"model_type": "qwen3_moe", "norm_topk_prob": True},
}


def text_model_config(config: "PreTrainedConfig") -> "PreTrainedConfig":
    """Return a multimodal model's text config, or else `config` itself."""
    from transformers import AutoConfig

    if (text := config.get_text_config()) is config:
        return config
    fields = text.to_dict() | _SAME_FOR_TEXT.get(text.model_type, {})
    tied = any(getattr(each, "tie_word_embeddings", False) for each in (config, text))
    fields |= {"tie_word_embeddings": tied, "dtype": text.dtype or config.dtype}
    if text.model_type in _SAME_FOR_TEXT:
        rope = fields["rope_parameters"].items()
        fields["rope_parameters"] = {key: value for key, value in rope if "mrope" not in key}
    return AutoConfig.for_model(fields.pop("model_type"), **fields)


def check_supported(config: "PreTrainedConfig") -> None:
    if text_model_config(config).model_type not in FAMILIES:
        raise Unservable(
            f"the worker can't run the {config.model_type} architecture "
            f"(it runs {', '.join(FAMILIES)})"
        )
    text = config.get_text_config()
    if getattr(text, "use_bidirectional_attention", None) in (True, "all"):
        raise Unservable("this model attends in both directions, so it can't generate text")
    if text.model_type == "granitemoehybrid":
        _check_dense_granite(text)


def _check_dense_granite(config: "PreTrainedConfig") -> None:
    """Granite 4's dense models share one architecture with its Mamba hybrids and mixtures."""
    has_mamba = set(config.layer_types) != {"full_attention"}
    if has_mamba or config.num_local_experts:
        raise Unservable(
            f"this {config.model_type} model has {'Mamba layers' if has_mamba else 'experts'}, and "
            "the worker runs only the dense ones with attention alone, such as granite-4.0-micro"
        )


def check_float16(config: "PreTrainedConfig") -> None:
    if FAMILIES[text_model_config(config).model_type].overflows_float16:
        raise StartupError(
            f"{config.model_type} can't run in float16, since its activations overflow it. "
            "Leave --dtype out, or pass --dtype bfloat16"
        )


def context_length(config: "PreTrainedConfig", max_model_len: int | None) -> int:
    """Return the context length to serve: `max_model_len`, or else the model's maximum."""
    text = config.get_text_config()
    limit: int = text.max_position_embeddings
    reason = "the model's context length"
    rope: dict[str, Any] = getattr(text, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        # Past this length every position's rotation changes, so cached keys would be wrong.
        # Dynamic RoPE does the same, but only past max_position_embeddings.
        limit = rope["original_max_position_embeddings"]
        reason = "beyond which this model's longrope scaling would invalidate the KV cache"
    elif rope.get("rope_type") == "yarn":
        limit = max(
            limit, int(rope["original_max_position_embeddings"] * (rope.get("factor") or 1))
        )
    if max_model_len is not None and max_model_len > limit:
        raise StartupError(
            f"--max-model-len {max_model_len} is more than {limit}, {reason}. Pass {limit} or less."
        )
    return max_model_len or limit
