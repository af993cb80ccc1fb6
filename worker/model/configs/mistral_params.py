"""Mistral's params.json, as the fields of a transformers config."""

from typing import Any, Literal

from pydantic import BaseModel, PositiveFloat, PositiveInt, ValidationError

from endstop.contract.errors import StartupError, Unservable

# The shortest context of any model that Mistral has published in this format.
DEFAULT_CONTEXT = 32_768
# These entries don't change what the model computes from text.
_IGNORED = ("max_batch_size", "vision_encoder")


class _Section(BaseModel, extra="forbid", allow_inf_nan=False):
    """Unknown entries are refused, since they may change what the model computes."""


class _Experts(_Section):
    num_experts: PositiveInt
    num_experts_per_tok: PositiveInt


class _Yarn(_Section):
    original_max_position_embeddings: PositiveInt
    factor: PositiveFloat
    beta: PositiveFloat = 32
    alpha: PositiveFloat = 1
    apply_scale: bool = True

    def rope_parameters(self) -> dict[str, Any]:
        return {
            "rope_type": "yarn",
            "original_max_position_embeddings": self.original_max_position_embeddings,
            "factor": self.factor,
            "beta_fast": float(self.beta),
            "beta_slow": float(self.alpha),
        } | ({} if self.apply_scale else {"attention_factor": 1.0})


class _Params(_Section):
    model_type: Literal["transformer"] = "transformer"
    activation: Literal["silu"] = "silu"
    causal: Literal[True] = True
    use_biases: Literal[False] = False
    dim: PositiveInt
    n_layers: PositiveInt
    head_dim: PositiveInt | None = None
    hidden_dim: PositiveInt
    n_heads: PositiveInt
    n_kv_heads: PositiveInt
    norm_eps: PositiveFloat
    vocab_size: PositiveInt
    rope_theta: PositiveFloat | None = None
    sliding_window: PositiveInt | list[PositiveInt | None] | None = None
    tied_embeddings: bool = False
    max_position_embeddings: PositiveInt | None = None
    max_seq_len: PositiveInt | None = None
    moe: _Experts | None = None
    yarn: _Yarn | None = None


def config_fields(entries: dict[str, Any], unstated_context: int) -> dict[str, Any]:
    """`unstated_context` is the context length to use if the entries give none."""
    params = _validated(entries)
    context = params.max_position_embeddings or params.max_seq_len or unstated_context
    given = params.sliding_window
    windows = set(given if isinstance(given, list) else [given])
    if len(windows) > 1:
        if params.yarn:
            raise Unservable(
                "params.json has both yarn and a sliding_window that differs by layer, "
                "which the worker can't run"
            )
        # The modules take one window for all layers. Up to the shortest, windows have no effect.
        context = min(context, *filter(None, windows))
    window = windows.pop() if len(windows) == 1 else None
    # The first Mistral 7B (which has a window) and Mixtral (which has none) omit rope_theta.
    rope = {"rope_type": "default", "rope_theta": params.rope_theta or (1e4 if window else 1e6)}
    fields = {
        "model_type": "mistral",
        "hidden_size": params.dim,
        "num_hidden_layers": params.n_layers,
        "head_dim": params.head_dim or params.dim // params.n_heads,
        "intermediate_size": params.hidden_dim,
        "num_attention_heads": params.n_heads,
        "num_key_value_heads": params.n_kv_heads,
        "rms_norm_eps": params.norm_eps,
        "vocab_size": params.vocab_size,
        "rope_parameters": rope | (params.yarn.rope_parameters() if params.yarn else {}),
        "sliding_window": window,
        "tie_word_embeddings": params.tied_embeddings,
        "max_position_embeddings": context,
    }
    if params.moe:
        fields |= {
            "model_type": "mixtral",
            "num_local_experts": params.moe.num_experts,
            "num_experts_per_tok": params.moe.num_experts_per_tok,
        }
    return fields


def _validated(entries: dict[str, Any]) -> _Params:
    given = {key: each for key, each in entries.items() if each is not None and key not in _IGNORED}
    try:
        return _Params(**given)
    except ValidationError as invalid:
        errors = {".".join(map(str, error["loc"])): error for error in invalid.errors()}
    kinds = ("extra_forbidden", "literal_error")
    if unknown := [key for key, error in errors.items() if error["type"] in kinds]:
        raise Unservable(f"params.json sets {', '.join(unknown)}, which the worker can't run")
    key, error = next(iter(errors.items()))
    raise StartupError(f"params.json, {key}: {error['msg']}.")
