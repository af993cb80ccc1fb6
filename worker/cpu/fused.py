"""The whole forward pass in one compiled call, for models whose layers have Llama's shape.

Transformers' modules still load and define the model. This reads their weights and rotations,
and spares a step a thousand small torch calls, each of which would also contend for the GIL.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch

from worker.batch import Batch
from worker.cpu.attention import CpuPages, attend, remember
from worker.cpu.jit import Floats, aligned_zeros, at, kernel, routine, variable
from worker.cpu.linear import (
    ADD,
    GATE,
    SET,
    Packed,
    interleave,
    inverse_rms,
    linear,
    pack,
    padded,
    room_for,
)
from worker.support import NO_WINDOW

_ARCHITECTURES = ("llama", "mistral", "phi3", "qwen2", "qwen3")


def can_fuse(config: Any) -> bool:
    return (
        config.model_type in _ARCHITECTURES
        and config.hidden_act == "silu"
        and not getattr(config, "attention_bias", False)
        and not getattr(config, "mlp_bias", False)
    )


class Layers(NamedTuple):
    """Each array's first axis is the layer. What a model lacks has a second axis of length 0."""

    attention_norm: Floats
    qkv: Packed
    qkv_bias: Floats
    qk_norm: Floats  # the queries' gains, then the keys'
    output: Packed
    mlp_norm: Floats
    gate_up: Packed
    down: Packed
    windows: Any
    rotations: Floats  # [positions, 2, rotated pairs]: cosines and sines, the same in every layer
    heads: int
    scale: float
    epsilon: float


@routine
def _finish_qkv(
    qkv: Floats, positions: Any, w: Layers, layer: int, kv_heads: int, size: int
) -> None:
    biases, pairs = w.qkv_bias.shape[1], w.rotations.shape[2]
    bias = at(w.qkv_bias, layer * biases)
    for token in range(len(positions)):
        row = at(qkv, token * qkv.shape[1])
        for index in range(biases):
            row[index] += bias[index]
        turn = at(w.rotations, positions[token] * 2 * pairs)
        for head in range(w.heads + kv_heads):
            x = at(row, head * size)
            if w.qk_norm.shape[1]:
                gains = at(w.qk_norm, (2 * layer + (head >= w.heads)) * size)
                scale = inverse_rms(x, size, w.epsilon)
                for index in range(size):
                    x[index] *= scale * gains[index]
            for index in range(pairs):
                a, b, cos, sin = x[index], x[pairs + index], turn[index], turn[pairs + index]
                x[index] = a * cos - b * sin
                x[pairs + index] = b * cos + a * sin


@kernel()
def _run_layers(
    w: Layers,
    batch: Batch,
    keys: Floats,
    values: Floats,
    buffers: tuple[Floats, Floats, Floats, Floats],
    work: Floats,
) -> None:
    hidden, qkv, attended, gated = buffers
    no_norm = (w.mlp_norm[0, :0], 0.0)
    assign, add, gate = variable(SET), variable(ADD), variable(GATE)
    for layer in range(len(keys)):
        linear(hidden, (w.attention_norm[layer], w.epsilon), w.qkv[layer], qkv, assign, work)
        _finish_qkv(qkv, batch.positions, w, layer, keys.shape[2], keys.shape[3])
        remember(qkv, w.heads, batch.slots, keys[layer], values[layer])
        attend(
            qkv,
            w.heads,
            batch.positions,
            batch.bounds,
            batch.tables,
            keys[layer],
            values[layer],
            w.scale,
            w.windows[layer],
            attended,
            work,
        )
        linear(attended, no_norm, w.output[layer], hidden, add, work)
        linear(hidden, (w.mlp_norm[layer], w.epsilon), w.gate_up[layer], gated, gate, work)
        linear(gated, no_norm, w.down[layer], hidden, add, work)


def _qkv(attention: Any) -> list[Any]:
    if hasattr(attention, "qkv_proj"):
        return [attention.qkv_proj]
    return [attention.q_proj, attention.k_proj, attention.v_proj]


def _gate_up(mlp: Any) -> torch.Tensor:
    if hasattr(mlp, "gate_up_proj"):
        return interleave(*mlp.gate_up_proj.weight.chunk(2))
    return interleave(mlp.gate_proj.weight, mlp.up_proj.weight)


def _read_layers(decoder: Any, max_len: int) -> Layers:
    config, layers = decoder.config, decoder.layers

    def matrices(weight_of: Callable[[Any], torch.Tensor]) -> Packed:
        room = room_for(weight_of(layers[0]), len(layers))
        for layer, into in zip(layers, room, strict=True):
            pack(weight_of(layer), into)
        return room

    def vectors(parts_of: Callable[[Any], list[torch.Tensor]]) -> Floats:
        rows = [torch.cat([torch.empty(0), *parts_of(layer)]) for layer in layers]
        return torch.stack(rows).float().numpy()

    def qk_norms(attention: Any) -> list[Any]:
        return [attention.q_norm, attention.k_norm] if hasattr(attention, "q_norm") else []

    def window(attention: Any) -> int:
        if config.model_type == "llama":  # whose modules ignore a window in the config
            return NO_WINDOW
        return getattr(attention, "sliding_window", config.sliding_window) or NO_WINDOW

    cos, sin = decoder.rotary_emb(torch.empty(0), torch.arange(max_len)[None])
    return Layers(
        attention_norm=vectors(lambda x: [x.input_layernorm.weight]),
        qkv=matrices(lambda x: torch.cat([part.weight for part in _qkv(x.self_attn)])),
        qkv_bias=vectors(lambda x: [p.bias for p in _qkv(x.self_attn) if p.bias is not None]),
        qk_norm=vectors(lambda x: [norm.weight for norm in qk_norms(x.self_attn)]),
        output=matrices(lambda x: x.self_attn.o_proj.weight),
        mlp_norm=vectors(lambda x: [x.post_attention_layernorm.weight]),
        gate_up=matrices(lambda x: _gate_up(x.mlp)),
        down=matrices(lambda x: x.mlp.down_proj.weight),
        windows=np.array([window(layer.self_attn) for layer in layers], np.int64),
        rotations=torch.stack([part[0].chunk(2, -1)[0] for part in (cos, sin)], 1).numpy(),
        heads=config.num_attention_heads,
        scale=float(layers[0].self_attn.scaling),
        epsilon=float(config.rms_norm_eps),
    )


class FusedModel:
    """Holds nothing of `module`, whose memory can then be freed."""

    def __init__(
        self, module: Any, kv: CpuPages, work: Floats, max_len: int, max_tokens: int
    ) -> None:
        decoder, config = module.model, module.config
        self.kv = kv
        self._work = work
        self._layers = _read_layers(decoder, max_len)
        self._embeddings = decoder.embed_tokens.weight.clone()
        self._norm = (decoder.norm.weight.float().clone().numpy(), self._layers.epsilon)
        self._head = pack(module.lm_head.weight)
        self._vocabulary = len(module.lm_head.weight)
        kv_heads, size = kv.keys.shape[2:4]
        widths = (
            config.hidden_size,
            (config.num_attention_heads + 2 * kv_heads) * size,
            config.num_attention_heads * size,
            config.intermediate_size,
        )
        self._buffers = [aligned_zeros((max_tokens, padded(w)), np.float32) for w in widths]

    def forward(self, batch: Batch) -> torch.Tensor:
        hidden, qkv, attended, gated = (buffer[: len(batch.tokens)] for buffer in self._buffers)
        embedded = self._embeddings[torch.from_numpy(batch.tokens)]
        torch.from_numpy(hidden)[:, : embedded.shape[1]] = embedded
        buffers = (hidden, qkv, attended, gated)
        _run_layers(self._layers, batch, self.kv.keys, self.kv.values, buffers, self._work)
        logits = torch.empty(len(batch.outputs), padded(self._vocabulary))
        linear(hidden[batch.outputs], self._norm, self._head, logits.numpy(), SET, self._work)
        return logits[:, : self._vocabulary]
