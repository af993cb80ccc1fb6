"""An embedding table that stays in blocks. Only the rows that are looked up are dequantised."""

from typing import Any

import torch
from torch.nn.functional import embedding

from endstop.worker.weights.blocks import Blocks

EmbeddingTable = torch.Tensor | Blocks


def look_up(table: EmbeddingTable, tokens: torch.Tensor) -> torch.Tensor:
    """Return a row for each of the 1-D `tokens`, in the table's dtype or else in float32."""
    return table[tokens].dequantise() if isinstance(table, Blocks) else embedding(tokens, table)


class PackedEmbedding(torch.nn.Module):
    """Stands in for transformers' embedding, and has the attributes that are read from that."""

    def __init__(self, table: Blocks, original: Any, dtype: torch.dtype) -> None:
        super().__init__()
        self.weight, self._dtype = table, dtype
        self.scalar_embed_scale: float = getattr(original, "scalar_embed_scale", 1)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        rows = look_up(self.weight, tokens.flatten()).mul_(self.scalar_embed_scale)
        return rows.to(self._dtype).view(*tokens.shape, -1)
