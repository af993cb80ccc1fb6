"""Swaps a tower's products and attention for the kernels', and fuses the layers that it knows."""

from typing import Any

import torch
from torch import nn
from transformers.activations import ACT2CLS

from endstop.worker.cpu.tower.jobs import Jobs, LayerNorm, Panels
from endstop.worker.vision.layers import Forward, TowerLayers

_SIGLIP_LAYERS = {"SiglipEncoderLayer", "Idefics3EncoderLayer", "SmolVLMEncoderLayer"}
_QWEN_MLPS = {f"Qwen{name}VisionMLP" for name in ("3VL", "3VLMoe", "3_5", "3_5Moe")}
_GELU = ACT2CLS["gelu_pytorch_tanh"]


class KernelTowerLayers(TowerLayers):
    """Activations are float32, and are rounded to 16-bit integers for each product."""

    def __init__(self, threads: int) -> None:
        super().__init__(torch.device("cpu"), torch.float32)
        self._jobs = Jobs(threads, lambda: self.pause())

    def weight_bytes(self, stored: torch.dtype) -> float:
        """A product's weights take 2 bytes. Position tables take 4, and are at most a tenth."""
        return 2.2

    def attend(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scale: float
    ) -> torch.Tensor:
        return self._jobs.attend(q, k, v, scale)

    def _product(self, weight: torch.Tensor, bias: torch.Tensor | None) -> Forward:
        matrix = self._jobs.pack(weight[None], bias)
        return lambda x: self._jobs.project(x, matrix)

    def _fused(self, module: Any) -> Forward | None:
        name = type(module).__name__
        if name in _SIGLIP_LAYERS and type(module.mlp.activation_fn) is _GELU:
            return self._siglip_layer(module)
        if name in _QWEN_MLPS and type(module.act_fn) is _GELU:
            up, down = self._pack(module.linear_fc1), self._pack(module.linear_fc2)
            return lambda x: self._jobs.project(x, up, down)
        return None

    def _siglip_layer(self, layer: Any) -> Forward:
        jobs, attention = self._jobs, layer.self_attn
        qkv = self._pack(attention.q_proj, attention.k_proj, attention.v_proj)
        out, up, down = map(self._pack, (attention.out_proj, layer.mlp.fc1, layer.mlp.fc2))
        first, second = _layer_norm(layer.layer_norm1), _layer_norm(layer.layer_norm2)
        heads, scale = attention.num_heads, attention.scale

        def forward(x: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
            (rows,) = x
            q, k, v = (
                jobs.project(rows, qkv, norm=first).unflatten(1, (3, heads, -1)).permute(1, 2, 0, 3)
            )
            rows = jobs.project(jobs.attend(q, k, v, scale).flatten(1), out, residual=rows)
            return jobs.project(rows, up, down, second, rows)[None]

        return forward

    def _pack(self, *linears: nn.Linear) -> Panels:
        weight = torch.cat([each.weight for each in linears])
        return self._jobs.pack(weight[None], torch.cat([each.bias for each in linears]))


def _layer_norm(norm: nn.LayerNorm) -> LayerNorm:
    return LayerNorm(torch.cat((norm.weight, norm.bias)).float(), norm.eps)
