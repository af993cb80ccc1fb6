"""The input of one forward pass, and what a model must do with it."""

from collections.abc import Mapping, Sequence
from itertools import chain, pairwise
from types import MappingProxyType
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from endstop.worker.model.transfer import upload_values
from endstop.worker.schedule.layout import StateLayout
from endstop.worker.schedule.pages import PAGE, pages_for
from endstop.worker.schedule.recurrence import NO_RECURRENCE, Recurrence

Indices = NDArray[np.int64]


class SpanImages(NamedTuple):
    """What differs from text in a span, or a whole batch, that has tokens of an image."""

    rows: Indices
    """The placeholders' offsets in the span, in order."""
    embeddings: torch.Tensor
    """[rows, `ImageInputs.depth`, hidden size], on the host."""
    rope_positions: Indices
    """[3, tokens]: time, height and width. They differ only under M-RoPE."""
    last_seen: Indices
    """[tokens]: the last position that each token attends to, in the bidirectional layers.
    It never decreases along a span. A batch cuts it back to the span's last position."""


class TokenSpan(NamedTuple):
    """One sequence's new tokens in a forward pass."""

    tokens: Sequence[int]
    start: int
    """The position of the first token. All earlier tokens are already in the KV cache."""
    tables: Sequence[Sequence[int]]
    """A page table (vLLM's block table) for each group of layers.

    Entries for pages that no token of the span can see are never read. A device may cache a
    table, so the entries before `start`'s page must not have changed since its last forward pass.
    Spans with the same page at the same place before their starts have the same tokens up to there.
    """
    outputs: int
    """How many of the last tokens need logits."""
    adapter: int = 0
    """The LoRA adapter's number, counting from 1. The base model is 0."""
    recurrence: Recurrence = NO_RECURRENCE
    rope_shift: int = 0
    """RoPE adds this to each position, since under M-RoPE an image has more tokens than positions.
    It is unused if the span has `images`."""
    images: SpanImages | None = None


class PendingTokens(NamedTuple):
    """Tokens that the device has sampled, or soon will, and that the host hasn't seen."""

    samples: torch.Tensor
    rows: Sequence[int]
    """Indices into `samples`."""
    spans: Sequence[int]
    """For each row, the index of the span whose first token that sample becomes."""


class Batch(NamedTuple):
    """A ragged batch: the spans are laid end to end, with no padding."""

    tokens: Indices  # [tokens]
    positions: Indices  # [tokens]: each token's index in its sequence, for the causal mask
    rope_positions: Indices  # [tokens]: transformers' `position_ids`, or M-RoPE's first axis
    slots: Indices  # [groups, tokens]: page * PAGE + the offset in the page
    bounds: Indices  # [spans + 1]: span i is tokens[bounds[i]:bounds[i + 1]]
    tables: Sequence[Sequence[Sequence[int]]]  # each span's own, not copied
    outputs: Indices  # the tokens that need logits
    adapters: Indices  # [spans]
    recurrences: Indices  # [spans, the fields of Recurrence]
    pending: PendingTokens | None = None
    masks: Mapping[int, NDArray[np.int32]] = MappingProxyType({})
    """Token bitmasks by output row. Logits that a mask rules out need only be finite."""
    images: SpanImages | None = None
    """Every span's images, joined. The arrays by token cover the spans of text too."""

    @classmethod
    def of(cls, spans: Sequence[TokenSpan], pending: PendingTokens | None = None) -> "Batch":
        fields = zip(*spans, strict=True)
        tokens, starts, tables, outputs, adapters, recurrences, shifts, parts = fields
        origins, lengths = _array(starts), _array(list(map(len, tokens)))
        bounds = np.concatenate(([0], np.cumsum(lengths)))
        owners, index = np.repeat(np.arange(len(spans)), lengths), np.arange(bounds[-1])
        positions = index + (origins - bounds[:-1])[owners]
        # Only the pages that the spans write are looked up, so a long context costs no more.
        firsts, ends = origins // PAGE, (origins + lengths + PAGE - 1) // PAGE
        written = list(map(slice, firsts.tolist(), ends.tolist()))
        pages = [
            [page for table, part in zip(group, written, strict=True) for page in table[part]]
            for group in zip(*tables, strict=True)
        ]
        page_index = positions // PAGE + (np.cumsum(ends - firsts) - ends)[owners]
        shifted = positions + _array(shifts)[owners] if any(shifts) else positions
        images = _join_images(parts, bounds, positions, shifted) if any(parts) else None
        return cls(
            _array(list(chain.from_iterable(tokens))),
            positions,
            images.rope_positions[0] if images else shifted,
            _array(pages).take(page_index, 1) * PAGE + positions % PAGE,
            bounds,
            tables,
            np.flatnonzero(index >= (bounds[1:] - outputs)[owners]),
            _array(adapters),
            _array(list(chain.from_iterable(recurrences))).reshape(len(spans), -1),
            pending,
            images=images,
        )

    @classmethod
    def dummy(cls, tokens: int, groups: int = 1, outputs: int | None = None) -> "Batch":
        """Make a one-sequence warm-up batch. Its groups of layers share their pages."""
        tables = [range(pages_for(tokens)) for _ in range(groups)]
        return cls.of([TokenSpan([0] * tokens, 0, tables, min(outputs or tokens, tokens))])

    @property
    def last_seen(self) -> Indices:
        """The last position that each token attends to, in the bidirectional layers."""
        return self.images.last_seen if self.images else self.positions

    @property
    def rope_axes(self) -> Indices:
        """RoPE's positions as [3, tokens], or as [1, tokens] if the batch has no image."""
        return self.images.rope_positions if self.images else self.rope_positions[None]

    def padded_tables(self) -> Indices:
        """Return the page tables as [groups, spans, the longest table's length]."""
        longest = max(len(table) for tables in self.tables for table in tables)
        padded = np.zeros((len(self.slots), len(self.tables), longest), np.int64)
        for span, tables in enumerate(self.tables):
            for group, table in enumerate(tables):
                padded[group, span, : len(table)] = table
        return padded

    def fill_pending(self, tokens: torch.Tensor) -> torch.Tensor:
        """Write the pending tokens into `tokens`, the device's copy of the batch's."""
        if self.pending:
            samples, rows, spans = self.pending
            sources, places = upload_values((rows, self.bounds.take(spans)), tokens.device)
            # A row that failed to sample holds -1. Any token will do, since its span is dropped.
            tokens.index_copy_(0, places, samples[sources].clamp_(min=0).to(tokens.dtype))
        return tokens


def _join_images(
    parts: Sequence[SpanImages | None], bounds: Indices, positions: Indices, shifted: Indices
) -> SpanImages:
    rope_positions, last_seen = np.tile(shifted, (3, 1)), positions.copy()
    rows, embeddings = [], []
    for part, (start, end) in zip(parts, pairwise(bounds.tolist()), strict=True):
        if part:
            # The kernels check no bounds, and the keys after the span aren't written yet.
            if part.last_seen.max() > positions[end - 1]:
                raise ValueError("a span ends inside an image that attends in both directions")
            rope_positions[:, start:end], last_seen[start:end] = part.rope_positions, part.last_seen
            rows.append(part.rows + start)
            embeddings.append(part.embeddings)
    joined = torch.cat(embeddings) if len(embeddings) > 1 else embeddings[0]
    return SpanImages(np.concatenate(rows), joined, rope_positions, last_seen)


def _array(values: Sequence[int] | list[list[int]]) -> Indices:
    return np.array(values, np.int64)


class StateStore(Protocol):
    """A model's KV cache pages and recurrent slots."""

    layout: StateLayout

    def copy_page(self, source: int, target: int) -> None: ...

    def begin(self, batch: Batch) -> Any:
        """Return the `PagedAttention` with which transformers' modules run the batch."""


class Model(Protocol):
    @property
    def state(self) -> StateStore: ...

    def forward(self, batch: Batch) -> torch.Tensor:
        """Store the batch's state, and return float32 logits: [outputs, vocabulary]."""
