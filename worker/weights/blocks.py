"""A matrix in one of GGUF's block types, kept as the file's own bytes until a device packs it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import torch


class BlockFields(NamedTuple):
    """`weight = scales * sub_scales * (values - zero) - min_scales * mins`

    A block has one entry of `scales` and `min_scales`, and a group one of `sub_scales` and `mins`.
    """

    values: torch.Tensor  # uint8 [outputs, inputs]
    scales: torch.Tensor  # float16 [outputs, blocks]
    sub_scales: torch.Tensor | None = None
    """int8 [outputs, groups]. None if a block is a single group."""
    min_scales: torch.Tensor | None = None  # float16 [outputs, blocks]
    mins: torch.Tensor | None = None  # int8 [outputs, groups]


class BlockType(NamedTuple):
    bits: int
    """The width of a value."""
    zero: int
    group: int
    block: int
    """The weights in a block."""
    block_bytes: int
    split: Callable[[torch.Tensor], tuple[torch.Tensor, ...]]
    """Turns uint8 [blocks, block_bytes] into the fields, each with a row for each block."""


def _half(blocks: torch.Tensor, start: int) -> torch.Tensor:
    return blocks[:, start : start + 2].contiguous().view(torch.float16)


def _planes(data: torch.Tensor, run: int, bits: int) -> torch.Tensor:
    """Unpack runs of `run` bytes. The lowest bits of a run's bytes are its first values."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=data.device)[:, None]
    planes: torch.Tensor = data.unflatten(1, (-1, 1, run)) >> shifts
    return planes.bitwise_and_(2**bits - 1).flatten(1)


def _k_scales(blocks: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Read the header of Q4_K and Q5_K, whose 12 bytes hold 8 scales and 8 mins of 6 bits."""
    scales, mins, rest = blocks[:, 4:16].split(4, 1)
    scales = torch.cat((scales & 63, rest & 15 | scales >> 6 << 4), 1)
    mins = torch.cat((mins & 63, rest >> 4 | mins >> 6 << 4), 1)
    return _half(blocks, 0), scales.view(torch.int8), _half(blocks, 2), mins.view(torch.int8)


def _q8_0(blocks: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return blocks[:, 2:] ^ 128, _half(blocks, 0)


def _q4_0(blocks: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return _planes(blocks[:, 2:], 16, 4), _half(blocks, 0)


def _q5_0(blocks: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return _planes(blocks[:, 6:], 16, 4) | _planes(blocks[:, 2:6], 1, 1) << 4, _half(blocks, 0)


def _q4_k(blocks: torch.Tensor) -> tuple[torch.Tensor, ...]:
    return _planes(blocks[:, 16:], 32, 4), *_k_scales(blocks)


def _q5_k(blocks: torch.Tensor) -> tuple[torch.Tensor, ...]:
    values = _planes(blocks[:, 48:], 32, 4) | _planes(blocks[:, 16:48], 32, 1) << 4
    return values, *_k_scales(blocks)


def _q6_k(blocks: torch.Tensor) -> tuple[torch.Tensor, ...]:
    values = _planes(blocks[:, :128], 64, 4) | _planes(blocks[:, 128:192], 32, 2) << 4
    return values, _half(blocks, 208), blocks[:, 192:208].view(torch.int8)


BLOCK_TYPES = {
    "Q8_0": BlockType(8, 128, 32, 32, 34, _q8_0),
    "Q4_0": BlockType(4, 8, 32, 32, 18, _q4_0),
    "Q5_0": BlockType(5, 16, 32, 32, 22, _q5_0),
    "Q4_K": BlockType(4, 0, 32, 256, 144, _q4_k),
    "Q5_K": BlockType(5, 0, 32, 256, 176, _q5_k),
    "Q6_K": BlockType(6, 32, 16, 256, 210, _q6_k),
}


@dataclass(frozen=True)
class Blocks:
    kind: str
    """A key of `BLOCK_TYPES`."""
    data: torch.Tensor  # uint8 [outputs, the bytes of a row's blocks]

    @property
    def type(self) -> BlockType:
        return BLOCK_TYPES[self.kind]

    @property
    def shape(self) -> tuple[int, int]:
        outputs, width = self.data.shape
        return outputs, width // self.type.block_bytes * self.type.block

    def __getitem__(self, rows: slice | torch.Tensor) -> Self:
        return replace(self, data=self.data[rows])

    def fields(self) -> BlockFields:
        parts = self.type.split(self.data.reshape(-1, self.type.block_bytes))
        return BlockFields(*(part.reshape(len(self.data), -1) for part in parts))

    def dequantise(self) -> torch.Tensor:
        """Return the float32 matrix."""
        values, scales, sub_scales, min_scales, mins = self.fields()
        weight = values.reshape(len(values), -1, self.type.group).float().sub_(self.type.zero)
        weight.mul_(_by_group(scales, sub_scales))
        if min_scales is not None:
            weight.sub_(_by_group(min_scales, mins))
        return weight.flatten(1)


def _by_group(scales: torch.Tensor, factors: torch.Tensor | None) -> torch.Tensor:
    """Return each group's whole scale as float32 [outputs, groups, 1]."""
    whole = scales.float()[..., None]
    if factors is not None:
        whole = whole * factors.unflatten(1, (scales.shape[1], -1))
    return whole.flatten(1)[..., None]
