"""Reads from transformers' modules what each layer caches, and how its experts are routed."""

import math
from dataclasses import replace
from typing import Any

import torch

from endstop.contract.errors import StartupError
from endstop.worker.model.delta_net import delta_shape
from endstop.worker.model.families import FAMILIES
from endstop.worker.model.program import Glu, Routing
from endstop.worker.schedule.layout import NO_WINDOW, KvShape, StateLayout
from endstop.worker.weights.files import Tensors, plain_name

# Where checkpoints keep the KV cache's scales, under a layer's attention. `{0}` is `k` or `v`.
_SCALE_NAMES = (
    *("{0}_scale", "attn.{0}_scale", "{0}_proj.{0}_scale", "qkv_proj.{0}_scale"),
    *("{0}_proj.output_scale", "kv_scale"),
)


def state_layout(module: Any) -> StateLayout:
    kv, owners, last_of_type = {}, {}, dict[str | None, int]()
    layers = by_layer(module, "Attention")
    for index, attention in layers.items():
        kind = getattr(attention, "layer_type", None)
        if not getattr(attention, "is_kv_shared_layer", False):
            kv[index], last_of_type[kind] = _kv_shape(attention, module.config), index
        owners[index] = last_of_type[kind]
    recurrent = {i: delta_shape(net) for i, net in by_layer(module, "GatedDeltaNet").items()}
    scales = {i: layers[i].kv_scales for i in kv if hasattr(layers[i], "kv_scales")}
    return replace(StateLayout.of(kv, recurrent), kv_owners=owners, kv_scales=scales)


def fill_kv_scales(module: Any, tensors: Tensors) -> None:
    """Give each attention module the checkpoint's scales for an FP8 KV cache, or else ones."""
    for name, each in module.named_modules():
        if type(each).__name__.endswith("Attention"):
            each.kv_scales = tuple(
                _kv_scale(tensors, plain_name(f"{name}."), part) for part in "kv"
            )


def _kv_scale(tensors: Tensors, prefix: str, part: str) -> float:
    names = (prefix + each.format(part) for each in _SCALE_NAMES)
    if (name := next((each for each in names if each in tensors), None)) is None:
        return 1.0
    # If each head has a scale, the largest serves them all. FP8's precision is relative, so that
    # costs the other heads only some range near zero.
    scales = tensors[name].float()
    if not 0 < (scale := float(scales.max()) if scales.numel() else 0.0) < math.inf:
        raise StartupError(
            f"{name} is {scale}, and a scale of the KV cache must be positive and finite. "
            "Leave --kv-cache-dtype out."
        )
    return scale


def experts_glu(experts: Any) -> Glu | None:
    """Return gpt-oss's clamped GLU, or None if the experts use the model's own activation."""
    if not hasattr(experts, "limit"):
        return None
    return Glu(slope=experts.alpha, limit=experts.limit, shift=1)


def routing_of(router: Any, experts: int) -> Routing:
    device = next(router.parameters(recurse=False)).device
    scales = torch.full((experts,), getattr(router, "routed_scaling_factor", 1.0), device=device)
    bias = getattr(router, "e_score_correction_bias", None)
    return Routing(
        top_k=getattr(router, "top_k", None) or router.config.top_k_experts,
        scales=scales.float() * getattr(router, "per_expert_scale", 1),
        normalise=getattr(router, "norm_topk_prob", True),
        sigmoid=bias is not None,
        bias=bias,
        groups=getattr(router, "num_group", 1),
        top_groups=getattr(router, "topk_group", 1),
    )


def _kv_shape(attention: Any, config: Any) -> KvShape:
    holder = config if FAMILIES[config.model_type].window_in_config else attention
    return KvShape(
        config.num_attention_heads // getattr(attention, "num_key_value_groups", 1),
        getattr(attention, "head_dim", None) or attention.head_size,
        getattr(holder, "sliding_window", None) or NO_WINDOW,
    )


def by_layer(module: Any, kind: str) -> dict[int, Any]:
    return {each.layer_idx: each for each in module.modules() if type(each).__name__.endswith(kind)}
