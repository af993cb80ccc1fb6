"""One sampler for the batch: bias and penalties, the mask, then temperature and truncation.

This plain torch version runs on a CPU, and is the reference for the sampling kernels.
"""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from operator import neg
from typing import Any

import numpy as np
import torch

from endstop.contract.events import (
    LOWEST_LOGPROB,
    TOP_CONSTRAINED_LOGPROBS,
    ConstrainedLogprob,
    Logprob,
)
from endstop.worker.decode.penalties import Penalties, adjusted
from endstop.worker.decode.rows import FAILED, GREEDY_BELOW, HUGE, SamplingRow
from endstop.worker.model.transfer import Download, upload, upload_values

# A row is searched in two levels, blocks and then one block, as torch is quick to reduce a
# block but slow to scan a vocabulary.
BLOCK = 256
_CANDIDATES = 512  # top_p looks at this many tokens before it sorts them all
_LEAST_MASKED = math.log(1e-4)  # `ConstrainedLogprob.masked` leaves out tokens that are less likely


@dataclass(frozen=True)
class Ranking:
    """One row's tokens as a beam search sees them."""

    best: list[tuple[int, float]]
    """Allowed tokens with their scores, best first."""
    scores: torch.Tensor
    """Log probabilities with the bias and penalties applied."""
    logits: torch.Tensor
    row: SamplingRow
    sampler: "Sampler"

    def score(self, token: int) -> float:
        known = next((score for each, score in self.best if each == token), None)
        return max(float(self.scores[token]), LOWEST_LOGPROB) if known is None else known

    def logprob(self, token: int, alternatives: int) -> Logprob:
        return self.sampler.logprobs(self.logits[None], [token], [alternatives])[0]

    def constrained_logprob(self, token: int) -> Logprob:
        sampler, logits = self.sampler, self.logits[None]
        tables = sampler.constrained_tables(logits, [self.row], logits.new_tensor([token]).long())
        first_rows = (table[0] for table in sampler.download(*tables).wait())
        return constrained_logprob_of(token, self.row, *first_rows)


class Sampler:
    def __init__(self, width: int, unused: Sequence[int], device: torch.device) -> None:
        """Only token ids that are below `width` and not in `unused` are sampled."""
        self._width = width
        self._padded = -(-width // BLOCK) * BLOCK
        self._device = device
        self._penalties = Penalties(width, device)
        unused = [token for token in unused if token < width]
        self._unused = self._tensor(unused)
        usable = np.arange(-(-width // 32) * 32) < width
        usable[unused] = False
        self._usable = np.packbits(usable, bitorder="little").view(np.int32)
        bits = (torch.arange(256)[:, None] >> torch.arange(8)) & 1
        self._byte_to_offsets = torch.where(bits == 1, 0.0, -math.inf).to(device)

    def sample(self, logits: torch.Tensor, rows: Sequence[SamplingRow]) -> torch.Tensor:
        """Sample a token for each row, or `FAILED`. The tokens stay on the device: no sync."""
        scores = self._scores(logits, rows)
        blocks = scores.view(len(rows), -1, BLOCK)
        best, block = blocks.amax(2).max(1)
        tokens = block * BLOCK + blocks[self._tensor(range(len(rows))), block].argmax(1)
        if sampled := [i for i, row in enumerate(rows) if row.sampling.temperature >= GREEDY_BELOW]:
            index = self._tensor(sampled) if len(sampled) < len(rows) else slice(None)
            gaps = scores[index].sub_(best[index, None])
            tokens[index] = self._sample_with_temperature(gaps, [rows[i] for i in sampled])
        return torch.where(best.isfinite(), tokens, FAILED)

    def download(self, *tensors: torch.Tensor) -> Download:
        return Download(*tensors)

    def pick(self, logits: torch.Tensor, indices: list[int]) -> torch.Tensor:
        return logits if indices == list(range(len(logits))) else logits[self._tensor(indices)]

    def rank(
        self, logits: torch.Tensor, rows: Sequence[SamplingRow], counts: Sequence[int]
    ) -> list[Ranking]:
        """Rank each row's best `count` tokens. Temperature and truncation play no part."""
        table = logits.log_softmax(1)
        scores = self._scores(table, rows)
        top = scores.topk(min(max(counts), self._width))
        bests = (
            [pair for pair in zip(ids[:count], values, strict=False) if math.isfinite(pair[1])]
            for count, ids, values in zip(
                counts, top.indices.tolist(), top.values.tolist(), strict=True
            )
        )
        return [Ranking(*each, self) for each in zip(bests, scores, table, rows, strict=True)]

    def logprobs(
        self, logits: torch.Tensor, tokens: Sequence[int], alternatives: Sequence[int]
    ) -> list[Logprob]:
        tables = self.logprob_tables(logits, self._tensor(tokens), max(alternatives))
        entries = zip(tokens, alternatives, *self.download(*tables).wait(), strict=True)
        return [logprob_of(*entry) for entry in entries]

    def logprobs_of(
        self, logits: torch.Tensor, tokens: Sequence[Sequence[int]]
    ) -> list[list[float]]:
        """Return the logprobs of several tokens in each row."""
        rows = self._tensor([row for row, some in enumerate(tokens) for _ in some])
        found = logits.log_softmax(1)[rows, self._tensor([t for some in tokens for t in some])]
        [values] = self.download(_finite(found)).wait()
        rest = iter(values)
        return [list(islice(rest, len(some))) for some in tokens]

    def constrained_tables(
        self, logits: torch.Tensor, rows: Sequence[SamplingRow], tokens: torch.Tensor
    ) -> tuple[torch.Tensor, ...]:
        """Return `masked_tables` with the rows' masks, followed by the same with no masks."""
        masked = self.masked_tables(logits, rows, tokens)
        return *masked, *self.masked_tables(
            logits, [SamplingRow(row.sampling) for row in rows], tokens
        )

    def masked_tables(
        self, logits: torch.Tensor, rows: Sequence[SamplingRow], tokens: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Return `logprob_tables` normalised over the allowed tokens, with no bias or penalty."""
        scores = logits.new_full((len(rows), self._padded), -math.inf)
        scores[:, : self._width] = logits[:, : self._width]
        self._mask(scores, rows)
        return self.logprob_tables(scores, tokens, TOP_CONSTRAINED_LOGPROBS)

    def logprob_tables(
        self, logits: torch.Tensor, tokens: torch.Tensor, alternatives: int
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Return the tokens' logprobs, and each row's top ids and top logprobs, on the device."""
        table = _finite(logits.log_softmax(1))
        top = table[:, : self._width].topk(min(alternatives, self._width))
        return table.gather(1, tokens.clamp(min=0)[:, None])[:, 0], top.indices, top.values

    def _scores(self, logits: torch.Tensor, rows: Sequence[SamplingRow]) -> torch.Tensor:
        scores = logits.new_empty(len(rows), self._padded)
        with adjusted(logits, self._penalties.prepare(rows)):
            scores[:, : self._width] = logits[:, : self._width]
        scores[:, self._width :] = -math.inf
        self._mask(scores, rows)
        return scores

    def _tensor(self, values: Any, dtype: Any = np.int64) -> torch.Tensor:
        return upload_values(values, self._device, dtype)

    def _mask(self, scores: torch.Tensor, rows: Sequence[SamplingRow]) -> None:
        if len(self._unused):
            scores.index_fill_(1, self._unused, -math.inf)
        if all(row.mask is None for row in rows):
            return
        packed = np.full((len(rows), self._padded // 8), 255, np.uint8)
        for row, target in zip(rows, packed, strict=True):
            if row.mask is not None:
                source = row.mask.view(np.uint8)[: len(target)]
                target[: len(source)] = source
        indices = upload(torch.from_numpy(packed), self._device).view(-1).int()
        scores += self._byte_to_offsets.index_select(0, indices).view_as(scores)

    def _sample_with_temperature(
        self, gaps: torch.Tensor, rows: Sequence[SamplingRow]
    ) -> torch.Tensor:
        """`gaps` are the scores minus each row's maximum, so the likeliest token has weight 1."""
        options = [row.sampling for row in rows]
        weights = gaps.div_(self._column([min(s.temperature, HUGE) for s in options])).exp_()
        if any(s.min_p for s in options):
            weights *= weights >= self._column([s.min_p for s in options])
        if cut := [i for i, s in enumerate(options) if 0 < s.top_k < self._width]:
            ks = [options[i].top_k for i in cut]
            kept = weights[index := self._tensor(cut)]
            least = kept.topk(max(ks)).values.gather(1, self._tensor(ks)[:, None] - 1)
            weights[index] = kept * (kept >= least)
        if cut := [i for i, s in enumerate(options) if s.top_p < 1]:
            kept = weights[index := self._tensor(cut)]
            least = self._nucleus_floor(kept, self._column([options[i].top_p for i in cut]))
            weights[index] = kept * (kept >= least)

        blocks = weights.view(len(rows), -1, BLOCK)
        share = self._tensor([row.uniform for row in rows], np.float64)[:, None]
        block, share = _invert(blocks.sum(2), share)
        offset, _ = _invert(blocks[self._tensor(range(len(rows))), block], share)
        return block * BLOCK + offset

    def _column(self, values: list[float]) -> torch.Tensor:
        return self._tensor(values, np.float32)[:, None]

    def _nucleus_floor(self, weights: torch.Tensor, top_p: torch.Tensor) -> torch.Tensor:
        """Return the weight of the least likely token in each row's `top_p` nucleus."""
        wanted = weights.view(len(weights), -1, BLOCK).sum(2).sum(1, keepdim=True) * top_p
        few = min(_CANDIDATES, self._padded)
        top = weights.topk(few).values
        if few < self._padded and (top.cumsum(1)[:, -1:] < wanted).any():
            top = torch.from_numpy(-np.sort(-weights.numpy()))  # NumPy's sort is vectorised
        last = (top.cumsum(1) < wanted).sum(1, keepdim=True).clamp_(max=top.shape[1] - 1)
        return top.gather(1, last)


def logprob_of(
    token: int, alternatives: int, value: float, ids: list[int], values: list[float]
) -> Logprob:
    """Build a `Logprob` from one row of `Sampler.logprob_tables`."""
    return Logprob(token, value, tuple(zip(ids[:alternatives], values, strict=False)))


def constrained_logprob_of(token: int, row: SamplingRow, *tables: Any) -> ConstrainedLogprob:
    """Build a `ConstrainedLogprob` from one row of `Sampler.constrained_tables`."""
    value, ids, values, own_value, own_ids, own_values = tables
    top = tuple(zip(ids[: bisect_left(values, -LOWEST_LOGPROB, key=neg)], values, strict=False))
    count = bisect_left(own_values, -_LEAST_MASKED, key=neg)
    likely = zip(own_ids[:count], own_values, strict=False)
    masked = tuple((each, math.exp(logprob)) for each, logprob in likely if not row.allows(each))
    return ConstrainedLogprob(token, value, top, math.exp(min(own_value - value, 0)), masked)


def _finite(logprobs: torch.Tensor) -> torch.Tensor:
    return logprobs.nan_to_num_(LOWEST_LOGPROB).clamp_(min=LOWEST_LOGPROB)


def _invert(weights: torch.Tensor, share: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Find the entry at `share` of each row's total, and how far into that entry it lies."""
    ends = weights.double().cumsum(1)
    # Stop just short of the total, so that rounding never picks a last entry of weight 0.
    point = share.clamp(0, 1 - 1e-12) * ends[:, -1:]
    index = (ends <= point).sum(1, keepdim=True).clamp_(max=ends.shape[1] - 1)
    weight = weights.gather(1, index)
    return index[:, 0], 1 - (ends.gather(1, index) - point) / weight
