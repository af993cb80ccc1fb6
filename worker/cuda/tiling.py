"""How a pass's attention is cut into blocks, each of which is one program for each KV head.

A block is a run of one span's tokens, which share each read of a page, over a range of their
context. A prompt's chunk takes wide blocks, and a token with its draft takes narrow ones. A context
that is long beside the rest is split, so that no program runs long after the others have ended.

A shared block is a run of tokens from several spans, over a prefix that they share (cascade
attention). It is one more split of each token's context, whose own blocks start after that prefix.
"""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from triton import next_power_of_2

from endstop.worker.cuda.shared_prefixes import MOST_LEVELS, SharedPrefix
from endstop.worker.model.batch import Batch, Indices
from endstop.worker.schedule.layout import KvShape

BLOCK_FIELDS = 8
"""A block's fields are its first token, token count, first position, span, first and end keys,
first row among the partial results, and number of splits, shared ones included.

A shared block has 0 splits. Its first field indexes the readers, its span is the one whose page
table is used, and its row of partial results counts from each reader's."""
READER_FIELDS = 4
"""A reader's fields are a token, its position, its first row of partial results, and padding."""
MERGE_FIELDS = 4
"""A merge's fields are a token, its first row of partial results, their count, and padding."""
MOST_SPLITS = 32
_WANTED_PROGRAMS = 1024  # about eight for each SM of a large GPU
_FEWEST_KEYS = 128
_SPARE_READERS = 1024  # for drafts and nested prefixes, beyond one reader for each span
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


class BlockPlan(NamedTuple):
    by_tiling: list[Indices]
    merges: Indices
    """The tokens whose splits have to be merged."""
    readers: Indices


class _Shared(NamedTuple):
    """The shared blocks of a pass. The readers' rows still count from their tokens' first."""

    blocks: Indices
    readers: Indices
    ends: Indices  # [spans]: the first key that is left to the span's own blocks
    splits: Indices  # [spans]: how many shared blocks each of the span's tokens is in


class _Chosen(NamedTuple):
    """A range of keys that these spans read together, through the first one's page table."""

    spans: list[int]
    begin: int
    end: int
    tokens: int
    longest: int
    """The longest of the spans' contexts."""


class BlockPlanner:
    """Plans the blocks for one KV shape and `size` tokens, within the fixed bounds of a graph.

    Shared blocks take idle programs of the last tiling's launch, so they cost no other pass time.
    """

    def __init__(
        self,
        shape: KvShape,
        heads: int,
        dtype: torch.dtype,
        size: int,
        max_spans: int,
        bidirectional: bool = False,
    ) -> None:
        self.bidirectional = bidirectional
        widths = (False, size >= _FEWEST_WIDE_TOKENS)
        self.tilings = list(dict.fromkeys(Tiling.of(shape, heads, dtype, each) for each in widths))
        self._window, self._wanted = shape.window, -(-_WANTED_PROGRAMS // shape.kv_heads)
        # Splitting adds fewer than `_wanted` blocks, so fewer than twice that many are splits.
        self._unsplit = [min(size, size // each.block_tokens + max_spans) for each in self.tilings]
        self.most_blocks = [min(each + self._wanted, size * MOST_SPLITS) for each in self._unsplit]
        self.most_readers = min(MOST_LEVELS * size, max_spans + _SPARE_READERS)
        split_tokens = self._wanted * sum(each.block_tokens for each in self.tilings)
        self.most_merges = min(size, split_tokens + self.most_readers)
        self.most_parts = min(size * MOST_SPLITS, 2 * (split_tokens + self.most_readers))

    def plan(self, batch: Batch, prefixes: Sequence[SharedPrefix]) -> BlockPlan:
        lengths, last = np.diff(batch.bounds), len(self.tilings) - 1
        kinds = (lengths > 2 * self.tilings[0].block_tokens) * last
        shared = self._shared(batch, lengths, kinds == last, prefixes) if prefixes else None
        blocks, merges, parts = [], [], 0
        for kind, tiling in enumerate(self.tilings):
            wanted = self._wanted - (self._wanted // 2 if shared and kind == last else 0)
            spans = np.flatnonzero(kinds == kind)
            its_blocks, its_merges = self._blocks(batch, spans, tiling, parts, wanted, shared)
            blocks.append(its_blocks)
            merges.append(its_merges)
            parts += int(its_merges[:, 2].sum())
        merged = np.concatenate(merges)
        if not shared:
            return BlockPlan(blocks, merged, np.empty((0, 3), np.int64))
        first_parts = np.empty_like(batch.tokens)
        first_parts[merged[:, 0]] = merged[:, 1]
        shared.readers[:, 2] += first_parts[shared.readers[:, 0]]
        blocks[last] = np.concatenate((shared.blocks, blocks[last]))
        return BlockPlan(blocks, merged, shared.readers)

    def _blocks(
        self,
        batch: Batch,
        spans: Indices,
        tiling: Tiling,
        first_part: int,
        wanted: int,
        shared: _Shared | None,
    ) -> tuple[Indices, Indices]:
        if not len(spans):
            return np.empty((0, BLOCK_FIELDS), np.int64), np.empty((0, 3), np.int64)
        owners, numbers = _numbered(-(-np.diff(batch.bounds)[spans] // tiling.block_tokens))
        spans = spans[owners]
        tops = batch.bounds[spans] + numbers * tiling.block_tokens
        counts = np.minimum(batch.bounds[spans + 1] - tops, tiling.block_tokens)
        origins = batch.positions[tops]
        shared_ends, shared_splits = (
            (shared.ends[spans], shared.splits[spans]) if shared else (0, 0)
        )
        firsts = np.maximum(origins + 1 - self._window, shared_ends)
        ends = batch.last_seen[tops + counts - 1] + 1 if self.bidirectional else origins + counts

        keys = ends - firsts
        shares, own = _split(keys, int(keys.sum()), wanted, MOST_SPLITS - shared_splits, tiling)
        splits = own + shared_splits
        rows = np.where(splits > 1, splits * counts, 0)
        parts = first_part + np.cumsum(rows) - rows
        fields = (tops, counts, origins, spans, firsts, ends, parts + shared_splits, splits)
        block, token = _numbered(np.where(splits > 1, counts, 0))
        merges = (tops[block] + token, parts[block] + token * splits[block], splits[block])
        return _each_split(np.stack(fields, 1), own, shares), np.stack(merges, 1)

    def _shared(
        self, batch: Batch, lengths: Indices, in_launch: Indices, prefixes: Sequence[SharedPrefix]
    ) -> _Shared | None:
        """`in_launch` marks the spans whose own blocks have the last tiling."""
        tiling, half = self.tilings[-1], self._wanted // 2
        room = self._unsplit[-1] + half - int((-(-lengths[in_launch] // tiling.block_tokens)).sum())
        chosen, shared_ends = self._choose(batch, lengths.tolist(), prefixes, room)
        if not chosen:
            return None
        spans, *numbers = zip(*chosen, strict=True)
        begins, ends, tokens, longest = np.array(numbers)
        unsplit, keys = -(-tokens // tiling.block_tokens), ends - begins
        # Each range gets its share of a token's splits, which leaves at least one for its own keys.
        seen = np.minimum(longest, MOST_LEVELS * self._window)
        most = (MOST_SPLITS - 1 - MOST_LEVELS) * keys // seen + 1
        wanted = max(min(half, room - int(unsplit.sum())), 1)
        shares, splits = _split(keys, int(keys @ unsplit), wanted, most, tiling)

        span_splits, earlier = [0] * len(lengths), []
        for its_spans, count in zip(spans, splits.tolist(), strict=True):
            for span in its_spans:
                earlier.append(span_splits[span])
                span_splits[span] += count
        members = np.array(list(chain.from_iterable(spans)))
        member, step = _numbered(lengths[members])
        token = batch.bounds[members[member]] + step
        readers = np.stack((token, batch.positions[token], np.array(earlier)[member]), 1)

        owner, number = _numbered(unsplit)
        done, zeros = number * tiling.block_tokens, np.zeros_like(owner)
        tops = (np.cumsum(tokens) - tokens)[owner] + done
        counts = np.minimum(tokens[owner] - done, tiling.block_tokens)
        tables = np.array([each[0] for each in spans])[owner]
        fields = (tops, counts, zeros, tables, begins[owner], ends[owner], zeros, zeros)
        blocks = _each_split(np.stack(fields, 1), splits[owner], shares[owner])
        return _Shared(blocks, readers, np.array(shared_ends), np.array(span_splits))

    def _choose(
        self, batch: Batch, lengths: list[int], prefixes: Sequence[SharedPrefix], room: int
    ) -> tuple[list[_Chosen], list[int]]:
        """Return the ranges that save reads and fit in `room` blocks, and `_Shared.ends`."""
        positions, width = batch.positions[batch.bounds[:-1]], self.tilings[-1].block_tokens
        starts, firsts = positions.tolist(), np.maximum(positions + 1 - self._window, 0).tolist()
        chosen, readers = [], self.most_readers
        for spans, end in prefixes:
            # The earliest span has the earliest window, so only it holds every page of the range.
            spans = [span for span in spans if lengths[span] < width and firsts[span] < end]
            spans.sort(key=starts.__getitem__)
            tokens = sum(map(lengths.__getitem__, spans))
            if (
                (blocks := -(-tokens // width)) < len(spans)
                and blocks <= room
                and tokens <= readers
            ):
                chosen.append(_Chosen(spans, firsts[spans[0]], end, tokens, starts[spans[-1]]))
                room, readers = room - blocks, readers - tokens
                for span in spans:
                    firsts[span] = end
        return chosen, firsts


def _split(
    keys: Indices, total: int, wanted: int, most: Indices | int, tiling: Tiling
) -> tuple[Indices, Indices]:
    """Return each range's keys in a split, and its splits. `total` keys gain under `wanted`."""
    fair = max(-(-total // wanted), _FEWEST_KEYS)
    shares = -(-keys // (np.minimum(-(-keys // fair), most) * tiling.keys)) * tiling.keys
    return shares, -(-keys // shares)


def _each_split(blocks: Indices, splits: Indices, shares: Indices) -> Indices:
    block, split = _numbered(splits)
    blocks = blocks[block]
    blocks[:, 4] += split * shares[block]
    blocks[:, 5] = np.minimum(blocks[:, 4] + shares[block], blocks[:, 5])
    blocks[:, 6] += split
    return blocks


def _numbered(counts: Indices) -> tuple[Indices, Indices]:
    """For the counts [2, 3], return [0, 0, 1, 1, 1] and [0, 1, 0, 1, 2]."""
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) - (np.cumsum(counts) - counts)[owners]
