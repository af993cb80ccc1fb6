"""Reads from transformers' modules what each layer must remember."""

from typing import Any

from endstop.worker.model.delta_net import delta_shape
from endstop.worker.model.families import FAMILIES
from endstop.worker.schedule.layout import NO_WINDOW, KvShape, StateLayout


def attention_modules(module: Any) -> dict[int, Any]:
    return _by_layer(module, "Attention")


def delta_net_modules(module: Any) -> dict[int, Any]:
    return _by_layer(module, "GatedDeltaNet")


def kv_owners(module: Any) -> dict[int, int]:
    """For each attention layer, the layer whose keys and values it reads. Most read their own."""
    owners, last_of_type = {}, dict[str | None, int]()
    for index, attention in attention_modules(module).items():
        kind = getattr(attention, "layer_type", None)
        if not getattr(attention, "is_kv_shared_layer", False):
            last_of_type[kind] = index
        owners[index] = last_of_type[kind]
    return owners


def state_layout(module: Any) -> StateLayout:
    attentions = attention_modules(module)
    kv = {i: _kv_shape(attentions[i], module.config) for i in sorted({*kv_owners(module).values()})}
    recurrent = {index: delta_shape(net) for index, net in delta_net_modules(module).items()}
    return StateLayout.of(kv, recurrent)


def _kv_shape(attention: Any, config: Any) -> KvShape:
    holder = config if FAMILIES[config.model_type].window_in_config else attention
    return KvShape(
        config.num_attention_heads // getattr(attention, "num_key_value_groups", 1),
        getattr(attention, "head_dim", None) or attention.head_size,
        getattr(holder, "sliding_window", None) or NO_WINDOW,
    )


def _by_layer(module: Any, kind: str) -> dict[int, Any]:
    return {each.layer_idx: each for each in module.modules() if type(each).__name__.endswith(kind)}
