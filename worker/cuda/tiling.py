"""How a pass's attention is cut into blocks, each of which is one program for each KV head.

A block is a run of one span's tokens, which share each read of a page, over a range of their
context. A prompt's chunk takes wide blocks, and a token with its draft takes narrow ones. A context
that is long beside the rest is split, so that no program runs long after the others have ended.
"""

from typing import NamedTuple

import numpy as np
import torch
from triton import next_power_of_2

from endstop.worker.model.batch import Batch, Indices
from endstop.worker.schedule.layout import KvShape

BLOCK_FIELDS = 8
"""A block's fields are its first token, token count, first position, span, first and end keys,
first row among the partial results, and number of splits."""
MERGE_FIELDS = 4
"""A merge's fields are a token, its first row of partial results, their count, and padding."""
MOST_SPLITS = 32
_WANTED_PROGRAMS = 1024  # about eight for each SM of a large GPU
_FEWEST_KEYS = 128
_FEWEST_WIDE_TOKENS = 32  # A smaller pass is spared the launch for wide blocks.


class Tiling(NamedTuple):
    """One program's query rows, and how many keys it takes at a time."""

    group: int
    size_p2: int
    rows: int
    keys: int
    warps: int
    stages: int

    @classmethod
    def of(cls, shape: KvShape, heads: int, dtype: torch.dtype, wide: bool) -> "Tiling":
        """Wide heads take smaller tiles, to fit the 99 KiB of shared memory of a small card."""
        group, size_p2 = heads // shape.kv_heads, max(next_power_of_2(shape.head_size), 16)
        keys = max(min(2**14 // (size_p2 * dtype.itemsize), 64), 16)
        # Sixteen rows is the least that a tensor core takes.
        rows = max(next_power_of_2(group), min(2 * keys, 64) if wide else 16)
        if dtype == torch.float32:
            return cls(group, size_p2, max(next_power_of_2(group), 16), 16, 4, 1)
        return cls(group, size_p2, rows, keys, 8 if rows * size_p2 > 2**13 else 4, 2)

    @property
    def block_tokens(self) -> int:
        return self.rows // self.group


class BlockPlanner:
    """Plans the blocks for one KV shape and `size` tokens, within the fixed bounds of a graph."""

    def __init__(
        self, shape: KvShape, heads: int, dtype: torch.dtype, size: int, max_spans: int
    ) -> None:
        widths = (False, size >= _FEWEST_WIDE_TOKENS)
        self.tilings = list(dict.fromkeys(Tiling.of(shape, heads, dtype, each) for each in widths))
        self._window, self._wanted = shape.window, -(-_WANTED_PROGRAMS // shape.kv_heads)
        # Splitting adds fewer than `_wanted` blocks, so fewer than twice that many are splits.
        unsplit = [min(size, size // each.block_tokens + max_spans) for each in self.tilings]
        self.most_blocks = [min(count + self._wanted, count * MOST_SPLITS) for count in unsplit]
        split_tokens = self._wanted * sum(each.block_tokens for each in self.tilings)
        self.most_merges = min(size, split_tokens)
        self.most_parts = min(size * MOST_SPLITS, 2 * split_tokens)

    def plan(self, batch: Batch) -> tuple[list[Indices], Indices]:
        """Return each tiling's blocks, and the tokens whose splits have to be merged."""
        is_wide = np.diff(batch.bounds) > 2 * self.tilings[0].block_tokens
        kinds = is_wide * (len(self.tilings) - 1)
        blocks, merges, parts = [], [], 0
        for kind, tiling in enumerate(self.tilings):
            its_blocks, its_merges = self._blocks(
                batch, np.flatnonzero(kinds == kind), tiling, parts
            )
            blocks.append(its_blocks)
            merges.append(its_merges)
            parts += int(its_merges[:, 2].sum())
        return blocks, np.concatenate(merges)

    def _blocks(
        self, batch: Batch, spans: Indices, tiling: Tiling, first_part: int
    ) -> tuple[Indices, Indices]:
        if not len(spans):
            return np.empty((0, BLOCK_FIELDS), np.int64), np.empty((0, 3), np.int64)
        owners, numbers = _numbered(-(-np.diff(batch.bounds)[spans] // tiling.block_tokens))
        spans = spans[owners]
        tops = batch.bounds[spans] + numbers * tiling.block_tokens
        counts = np.minimum(batch.bounds[spans + 1] - tops, tiling.block_tokens)
        origins = batch.positions[tops]
        firsts, ends = np.maximum(origins + 1 - self._window, 0), origins + counts
        keys = ends - firsts

        fair = max(-(-int(keys.sum()) // self._wanted), _FEWEST_KEYS)
        shares = -(-keys // (np.minimum(-(-keys // fair), MOST_SPLITS) * tiling.keys)) * tiling.keys
        splits = -(-keys // shares)
        rows = np.where(splits > 1, splits * counts, 0)
        parts = first_part + np.cumsum(rows) - rows

        block, split = _numbered(splits)
        blocks = np.stack((tops, counts, origins, spans, firsts, ends, parts, splits), 1)[block]
        blocks[:, 4] += split * shares[block]
        blocks[:, 5] = np.minimum(blocks[:, 4] + shares[block], blocks[:, 5])
        blocks[:, 6] += split
        block, token = _numbered(np.where(splits > 1, counts, 0))
        merges = (tops[block] + token, parts[block] + token * splits[block], splits[block])
        return blocks, np.stack(merges, 1)


def _numbered(counts: Indices) -> tuple[Indices, Indices]:
    """For the counts [2, 3], return [0, 0, 1, 1, 1] and [0, 1, 0, 1, 2]."""
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]
