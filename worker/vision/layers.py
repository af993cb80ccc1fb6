"""The products and the attention of a vision tower, in slices between which streams can run."""

from collections.abc import Callable
from typing import Any

import torch
from transformers import AttentionInterface
from transformers.masking_utils import AttentionMaskInterface, sdpa_mask

TOWER_ATTENTION = "endstop_tower"
_ROWS = {"cpu": 256, "cuda": 16_384}


class TowerLayers:
    """The plain path, which runs on any device."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self.pause: Callable[[], None] = lambda: None
        """This is called after each slice of work. It may run the text model, or raise."""
        self._rows = _ROWS[device.type]

    def weight_bytes(self, stored: torch.dtype) -> float:
        """Return the bytes that `adopt` keeps for each weight that was stored in this dtype."""
        return self.dtype.itemsize

    def adopt(self, tower: torch.nn.Module) -> None:
        """Take over transformers' modules, whose tensors are on the device, as they were stored."""
        tower.to(self.dtype)
        for module in tower.modules():
            module.tower_layers = self  # type: ignore[assignment]
            if isinstance(module, torch.nn.Linear):
                module.register_forward_hook(lambda *_: self.pause())

    def attend(
        self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: Any, scale: float | None
    ) -> torch.Tensor:
        """Tensors are [images, heads, patches, head size], but the result has patches first."""
        parts = []
        for top in range(0, q.shape[2], self._rows):
            rows = slice(top, top + self._rows)
            seen = mask if mask is None else mask[:, :, rows]
            parts.append(
                torch.nn.functional.scaled_dot_product_attention(
                    q[:, :, rows], k, v, seen, scale=scale, enable_gqa=True
                ).transpose(1, 2)
            )
            self.pause()
        return torch.cat(parts, 1)


def _attention(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    scaling: float | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    return module.tower_layers.attend(query, key, value, attention_mask, scaling), None


AttentionInterface.register(TOWER_ATTENTION, _attention)
AttentionMaskInterface.register(TOWER_ATTENTION, sdpa_mask)
