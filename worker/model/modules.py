"""A forward pass through transformers' own modules, with paged attention in place of theirs."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from transformers import AttentionInterface

from endstop.contract.errors import Unservable
from endstop.worker.model.batch import Batch, StateStore
from endstop.worker.model.delta_net import delta_weights
from endstop.worker.model.image_hooks import BIDIRECTIONAL, ImageHooks
from endstop.worker.model.images import place_images
from endstop.worker.model.linears import TorchLinears
from endstop.worker.model.state import AttentionParams, PagedAttention
from endstop.worker.model.transfer import upload
from endstop.worker.schedule.layout import NO_WINDOW
from endstop.worker.weights.reader import WeightReader

ATTENTION = "endstop"
# Models forward these arguments to every attention call, and they don't change its result.
_HARMLESS = frozenset({"position_ids", "use_cache", "output_router_logits", "logits_to_keep"})


def _paged_attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    *,
    endstop_pass: PagedAttention,
    scaling: float,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    **others: Any,
) -> tuple[torch.Tensor, None]:
    pages, layout = endstop_pass, endstop_pass.state.layout
    layer = layout.kv_owners[module.layer_idx]
    unknown = [name for name in others.keys() - _HARMLESS if _is_set(others[name])]
    if attention_mask is not None:
        unknown.append("attention_mask")
    if (sliding_window or NO_WINDOW) != layout.kv[layer].window:
        unknown.append("sliding_window")
    if unknown:  # The warm-up pass gets here, so this is an error at load.
        raise Unservable(f"this model's attention uses {min(unknown)}, which the worker lacks")
    # The batch is one row, so each tensor is [1, heads, tokens, head size].
    q, k, v = (part[0].transpose(0, 1) for part in (query, key, value))
    if layer == module.layer_idx:
        pages.write(layer, k, v)
    params = AttentionParams(scaling, softcap or 0.0, s_aux, hasattr(module, BIDIRECTIONAL))
    return pages.attend(layer, q, params)[None], None


def _is_set(value: Any) -> bool:
    return isinstance(value, torch.Tensor) or bool(value)


AttentionInterface.register(ATTENTION, _paged_attention)


class _DeltaNet(torch.nn.Module):
    """Wraps transformers' projections and norm around a recurrent state that is kept in slots."""

    def __init__(self, net: Any) -> None:
        super().__init__()
        self.net = net
        self._weights = delta_weights(net)

    def forward(self, hidden_states: torch.Tensor, endstop_pass: Any, **_: Any) -> Any:
        net, x = self.net, hidden_states[0]
        ba = torch.cat((net.in_proj_b(x), net.in_proj_a(x)), 1)
        mixed = endstop_pass.delta_net(net.layer_idx, net.in_proj_qkv(x), ba, self._weights)
        gated = net.norm(*(part.view(-1, net.head_v_dim) for part in (mixed, net.in_proj_z(x))))
        return net.out_proj(gated.view(1, len(x), -1))


def read_modules(weights: WeightReader, linears: TorchLinears) -> Any:
    """Return transformers' model, with our linear layers and experts in place of its own."""
    module = weights.module
    # The LM head goes first, since it is the largest and packing briefly doubles its memory.
    for name, layer in reversed(weights.linear_layers()):
        module.set_submodule(name, linears.linear(weights.projection(layer)))
    for name, layer in weights.expert_layers():
        module.set_submodule(name, linears.experts(weights.experts(layer), layer))
    for parent in list(module.modules()):
        if hasattr(parent, "linear_attn"):
            parent.linear_attn = _DeltaNet(parent.linear_attn)
    return module.eval()


@dataclass(eq=False)
class ModuleModel:
    _module: Any
    _linears: TorchLinears
    state: StateStore
    _hooks: ImageHooks | None = None

    def forward(self, batch: Batch) -> torch.Tensor:
        if not batch.images:
            return self._logits(batch)
        assert self._hooks, "this model was read without images"
        place = partial(place_images, batch.images)
        with self._hooks.giving(place, torch.from_numpy(batch.rope_axes)):
            return self._logits(batch)

    def _logits(self, batch: Batch) -> torch.Tensor:
        self._linears.begin(batch)
        tokens, positions, outputs = (
            upload(torch.from_numpy(array), self._linears.device)
            for array in (batch.tokens, batch.rope_positions, batch.outputs)
        )
        logits: torch.Tensor = self._module(
            input_ids=batch.fill_pending(tokens)[None],
            position_ids=positions[None],
            use_cache=False,
            logits_to_keep=outputs,
            endstop_pass=self.state.begin(batch),
        ).logits
        return logits[0].float()
