"""A batch as one array, padded to a size that has a graph, so that one copy uploads it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from endstop.worker.cuda.kernels.delta_net import SPAN_FIELDS
from endstop.worker.cuda.shared_prefixes import SharedPrefix
from endstop.worker.cuda.tiling import BLOCK_FIELDS, MERGE_FIELDS, READER_FIELDS, BlockPlanner
from endstop.worker.model.batch import Batch, Indices
from endstop.worker.model.images import ImageInputs
from endstop.worker.schedule.layout import KvShape

BUCKETS = (
    *(1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, 512, 32)),
    *(*range(512, 1024, 64), *range(1024, 2049, 128)),
)
"""There is a graph for each number of tokens, not of sequences, so steps with drafts replay too.

From 128 tokens on, where arithmetic starts to count, padding adds at most an eighth to a pass.
A pass longer than the last size has no graph, and the default limit on tokens allows none.
"""
NO_SLOT = -1


class Limits(NamedTuple):
    """The most that a forward pass can hold."""

    tokens: int
    spans: int
    context: int


class AttentionBlocks(NamedTuple):
    """The work of one shape of attention, as `tiling.py` cuts it. Unused rows are zeros."""

    planner: BlockPlanner
    by_tiling: list[torch.Tensor]
    merges: torch.Tensor
    readers: torch.Tensor


class Inputs(NamedTuple):
    """A batch on the device. Padding is token 0 with no slot, span or block, so nothing sees it."""

    tokens: torch.Tensor
    adapters: torch.Tensor
    outputs: torch.Tensor
    rope_positions: torch.Tensor
    rope_axes: torch.Tensor
    """[1, size], or [3, size] under M-RoPE. The first row is `rope_positions`."""
    slots: torch.Tensor  # [groups, size]
    table_starts: torch.Tensor
    """[groups, size]: the offset of each span's page table in `TritonState.tables`."""
    spans: torch.Tensor
    """[size, SPAN_FIELDS], as `kernels/delta_net.py` reads them. Unused rows have no tokens."""
    blocks: dict[KvShape, AttentionBlocks]
    image_rows: torch.Tensor | None = None
    """Each placeholder's row of `TritonState.embeddings`, counting from 1. Other tokens have 0."""
    last_seen: torch.Tensor | None = None


def padded_size(tokens: int) -> int:
    return next((size for size in BUCKETS if size >= tokens), tokens)


class Packing:
    """Where each part lies in the array of a pass of `size` tokens."""

    def __init__(
        self,
        size: int,
        groups: int,
        planners: Mapping[KvShape, BlockPlanner],
        images: ImageInputs | None,
    ) -> None:
        self._size, self._planners = size, planners
        self._axes = 3 if images and images.mrope_section else 1
        # A model that reads images has `image_rows`, and a bidirectional one has `last_seen` too.
        self._for_images = 0 if not images else 1 if images.bidirectional == "none" else 2
        # Triton compiles a kernel anew for an array that doesn't start on 16 bytes.
        step = -(-size // 4) * 4
        by_token = (3 + self._axes + self._for_images, step)
        self._shapes = [by_token, (groups, step), (groups, step), (size, SPAN_FIELDS.value)]
        for planner in planners.values():
            self._shapes += [(count, BLOCK_FIELDS) for count in planner.most_blocks]
            self._shapes.append((planner.most_merges, MERGE_FIELDS))
            self._shapes.append((planner.most_readers, READER_FIELDS))
        self.length = sum(rows * columns for rows, columns in self._shapes)

    def parts(self, packed: torch.Tensor) -> Inputs:
        parts = iter(self._split(packed))
        by_token, slots, table_starts = (next(parts)[:, : self._size] for _ in range(3))
        rope_axes, for_images = by_token[3:].split((self._axes, self._for_images))
        spans = next(parts)
        blocks = {
            shape: AttentionBlocks(
                planner, [next(parts) for _ in planner.tilings], next(parts), next(parts)
            )
            for shape, planner in self._planners.items()
        }
        tokens, adapters, outputs, rope_positions = by_token[:4]
        return Inputs(
            *(tokens, adapters, outputs, rope_positions, rope_axes),
            *(slots, table_starts, spans, blocks),
            *for_images,
        )

    def pack(
        self, batch: Batch, table_starts: Indices, prefixes: Sequence[SharedPrefix]
    ) -> torch.Tensor:
        """Return the batch as one int32 array on the host."""
        packed, lengths = np.zeros(self.length, np.int32), np.diff(batch.bounds)
        steps = lengths + batch.recurrences[:, 1]
        spans = (batch.bounds[:-1], np.cumsum(steps) - steps, lengths, batch.recurrences)
        values = [batch.slots, table_starts, np.column_stack(spans)]
        for planner in self._planners.values():
            blocks, merges, readers = planner.plan(batch, prefixes)
            values += [*blocks, merges, readers]
        by_token, *parts = self._split(packed)
        parts[0][:] = NO_SLOT
        adapters = np.repeat(batch.adapters, lengths)
        columns = [batch.tokens, adapters, batch.outputs]
        columns += self._image_columns(batch) if self._for_images else [batch.rope_positions]
        for part, value in zip([*by_token, *parts], [*columns, *values], strict=True):
            part[tuple(map(slice, value.shape))] = value
        return torch.from_numpy(packed)

    def _image_columns(self, batch: Batch) -> list[Indices]:
        """Return RoPE's axes, `image_rows` and `last_seen`, as far as the model has them."""
        axes, rows = [batch.rope_positions] * 3, np.zeros_like(batch.tokens)
        if batch.images:
            axes = list(batch.images.rope_positions)
            rows[batch.images.rows] = np.arange(1, len(batch.images.rows) + 1)
        return axes[: self._axes] + [rows, batch.last_seen][: self._for_images]

    def _split(self, packed: Any) -> list[Any]:
        """`packed` may be a tensor or a NumPy array."""
        parts, start = [], 0
        for rows, columns in self._shapes:
            parts.append(packed[start : (start := start + rows * columns)].reshape(rows, columns))
        return parts
