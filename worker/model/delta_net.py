"""The gated delta net in plain torch, a token at a time: the reference for the tuned kernels."""

from typing import Any

import torch
from torch.nn.functional import silu, softplus

from endstop.worker.model.program import DeltaWeights
from endstop.worker.schedule.layout import DeltaShape
from endstop.worker.schedule.recurrence import NO_STATE, Recurrence

L2_EPSILON = 1e-6


def by_value_head(qkv: torch.Tensor, shape: DeltaShape) -> torch.Tensor:
    """Regroup [rows, all queries, keys and values] as [rows, value heads, query + key + value]."""
    keys_width = shape.key_heads * shape.key_size
    query, key, value = qkv.split((keys_width, keys_width, qkv.shape[1] - 2 * keys_width), 1)
    shared = (
        part.view(len(qkv), shape.key_heads, -1).repeat_interleave(
            shape.value_heads // shape.key_heads, 1
        )
        for part in (query, key)
    )
    return torch.cat((*shared, value.view(len(qkv), shape.value_heads, -1)), 2)


def delta_shape(net: Any) -> DeltaShape:
    return DeltaShape(
        net.num_k_heads, net.num_v_heads, net.head_k_dim, net.head_v_dim, net.conv_kernel_size
    )


def delta_weights(net: Any) -> DeltaWeights:
    conv = by_value_head(net.conv1d.weight[:, 0].T.float(), delta_shape(net))
    rates, biases = net.A_log.float().exp(), net.dt_bias.float()
    return DeltaWeights(conv.transpose(0, 1).contiguous(), rates, biases)


def run_span(
    qkv: torch.Tensor,
    ba: torch.Tensor,
    weights: DeltaWeights,
    shape: DeltaShape,
    slots: torch.Tensor,
    recurrence: Recurrence,
) -> torch.Tensor:
    """`slots` is [slots, value heads, state + log]. Returns [tokens, value heads * value size]."""
    (source, replay, target, draft), (_, heads, key_size, value_size, width) = recurrence, shape
    history, cut = width - 1, key_size * value_size
    old = torch.zeros_like(slots[0]) if source == NO_STATE else slots[source].clone()
    state = old[:, :cut].view(heads, key_size, value_size)
    logged = old[:, cut:].view(heads, shape.log_rows, shape.log_width)[:, : history + replay]
    new = torch.cat((by_value_head(qkv, shape), ba.view(-1, 2, heads).transpose(1, 2)), 2)
    inputs = torch.cat((logged, new.transpose(0, 1).float()), 1)

    steps = replay + len(qkv)
    taps = (inputs[:, tap : tap + steps, :-2] * weights.conv[:, tap, None] for tap in range(width))
    query, key, value = silu(torch.stack(list(taps)).sum(0)).split(
        (key_size, key_size, value_size), 2
    )
    query, key = (x * (x.square().sum(2, True) + L2_EPSILON).rsqrt() for x in (query, key))
    b, a = inputs[:, history:, -2:].unbind(2)
    decay = (-weights.decay_rates[:, None] * softplus(a + weights.decay_biases[:, None])).exp()
    beta, outputs, kept = b.sigmoid(), [], state
    for step in range(steps):
        state = state * decay[:, step, None, None]
        error = value[:, step, None] - key[:, step, None] @ state
        state = state + key[:, step, :, None] * error * beta[:, step, None, None]
        outputs.append((query[:, step, None] @ state).flatten())
        if step < steps - draft:
            kept = state
    log = inputs[:, steps - draft :].flatten(1)
    slots[target, :, :cut] = kept.flatten(1)
    slots[target, :, cut : cut + log.shape[1]] = log
    return torch.stack(outputs[replay:]).mul(key_size**-0.5).to(qkv.dtype)
