"""GGUF's block types, in which a layer's one tensor is named for its type."""

from collections.abc import Container

import torch

from endstop.worker.weights.blocks import BLOCK_TYPES, Blocks
from endstop.worker.weights.formats.declared import Fields
from endstop.worker.weights.formats.unpacking import StoredLayer


class Gguf:
    def __init__(self, fields: Fields) -> None:
        self.name = f"GGUF {fields['file_type']}"

    def bits(self, names: Container[str], layer: str) -> float | None:
        found = (each for kind, each in BLOCK_TYPES.items() if f"{layer}.{kind}" in names)
        return next((8 * each.block_bytes / each.block for each in found), None)

    def needs(self, names: Container[str], layer: str) -> list[str]:
        return []

    def read(self, layer: StoredLayer) -> Blocks:
        kind = next(kind for kind in BLOCK_TYPES if f".{kind}" in layer)
        return Blocks(kind, layer.matrix(f".{kind}", torch.uint8))
