"""Logit bias, penalties and banned tokens, applied as sparse updates to the logits.

The device keeps each reply's tokens, and is sent only the new ones. So a step costs the host
the same however long the prompt is.
"""

import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch

from endstop.contract.request import Sampling
from endstop.worker.decode.rows import HUGE, SamplingRow
from endstop.worker.model.transfer import DeviceLists, upload, upload_values

_Rule = Callable[[torch.Tensor, torch.Tensor, torch.Tensor], object]
"""A rule takes the flattened logits, indices into them, and an amount for each index."""
_FEW_BIASES = 256


class _Update(NamedTuple):
    """Applies a rule at each (row, token, amount). A logit may repeat, and `rows` broadcasts."""

    rule: _Rule
    rows: torch.Tensor
    tokens: torch.Tensor
    amounts: torch.Tensor


class Adjustments(NamedTuple):
    dense: list[tuple[int, torch.Tensor]]
    """(row, a bias for every token), for rows with more than `_FEW_BIASES` biases."""
    sparse: list[_Update]


def _add_each_time(logits: torch.Tensor, places: torch.Tensor, amounts: torch.Tensor) -> None:
    logits.index_add_(0, places, amounts)


def _add_once(logits: torch.Tensor, places: torch.Tensor, amounts: torch.Tensor) -> None:
    logits.index_copy_(0, places, logits.index_select(0, places) + amounts)


def _shrink_once(logits: torch.Tensor, places: torch.Tensor, factors: torch.Tensor) -> None:
    before = logits.index_select(0, places)
    logits.index_copy_(0, places, torch.where(before > 0, before / factors, before * factors))


def _ban(logits: torch.Tensor, places: torch.Tensor, _: torch.Tensor) -> None:
    logits.index_fill_(0, places, -math.inf)


class Penalties:
    def __init__(self, width: int, device: torch.device) -> None:
        self._width, self._device = width, device
        self._histories = DeviceLists(device)
        self._tables: dict[int, torch.Tensor] = {}

    def prepare(self, rows: Sequence[SamplingRow]) -> Adjustments:
        """List the changes to the rows' logits, in the order that they apply."""
        biases, bans, penalised, dense = [], [], [], []
        suppressing: defaultdict[frozenset[int], list[int]] = defaultdict(list)
        for index, row in enumerate(rows):
            options = row.sampling
            if len(options.logit_bias) > _FEW_BIASES:
                dense.append((index, self._table(options)))
            elif options.logit_bias:
                biases += [(index, token, bias) for token, bias in options.logit_bias]
            if row.banned:
                bans += [(index, token, -math.inf) for token in row.banned]
            if tokens := row.suppressed(self._width):
                suppressing[tokens].append(index)
            if (
                options.repetition_penalty != 1
                or options.presence_penalty
                or options.frequency_penalty
            ):
                penalised.append((index, row))
        sparse = [*self._listed(biases), *self._from_histories(penalised), *self._listed(bans)]
        for tokens, indices in suppressing.items():
            ids = _on_device(tokens, self._width, self._device)  # A ban reads no amounts.
            sparse.append(_Update(_ban, upload_values(indices, self._device)[:, None], ids, ids))
        return Adjustments(dense, sparse)

    def _table(self, options: Sampling) -> torch.Tensor:
        """Return a bias for every token. The table is cached for as long as its request lives."""
        if (key := id(options)) not in self._tables:
            table = np.zeros(self._width, np.float32)
            for token, bias in options.logit_bias:
                if token < self._width:
                    table[token] = bias
            self._tables[key] = upload(torch.from_numpy(table), self._device)
            weakref.finalize(options, self._tables.pop, key)
        return self._tables[key]

    def _listed(self, entries: list[tuple[int, int, float]]) -> list[_Update]:
        if not (entries := [entry for entry in entries if entry[1] < self._width]):
            return []
        rows, tokens, amounts = zip(*entries, strict=True)
        places = upload_values((rows, tokens), self._device)
        added = upload_values(amounts, self._device, np.float32)
        return [_Update(_add_each_time, places[0], places[1], added)]

    def _from_histories(self, penalised: list[tuple[int, SamplingRow]]) -> list[_Update]:
        if not penalised:
            return []
        # The rows of one draft share a history, and the last has the most of the draft.
        lasts = {id(row.history): row for _, row in penalised}
        histories = [row.history for row in lasts.values()]
        drafts = [row.draft for row in lasts.values()]
        sent = self._histories.update(histories, map(len, histories), drafts)
        starts = dict(zip(lasts, sent, strict=True))
        repetition, presence, frequency = [], [], []
        for index, row in penalised:
            options, start = row.sampling, starts[id(row.history)]
            reply, end = start + row.prompt_length, start + len(row.history) + len(row.draft)
            if (factor := options.repetition_penalty) != 1:
                repetition.append((index, start, end, min(max(factor, 1 / HUGE), HUGE)))
            if options.presence_penalty:
                presence.append((index, reply, end, -options.presence_penalty))
            if options.frequency_penalty:
                frequency.append((index, reply, end, -options.frequency_penalty))
        rules = ((_shrink_once, repetition), (_add_once, presence), (_add_each_time, frequency))
        return [self._over_runs(rule, runs) for rule, runs in rules if runs]

    def _over_runs(self, rule: _Rule, runs: list[tuple[int, int, int, float]]) -> _Update:
        """Each run is a row, a range of the histories, and an amount."""
        rows, starts, ends, amounts = map(np.array, zip(*runs, strict=True))
        counts = ends - starts
        table = upload_values((rows, counts, ends - np.cumsum(counts)), self._device)
        by_run = upload_values(amounts, self._device, np.float32)
        return self._expand(rule, table, by_run, int(counts.sum()))

    def _expand(self, rule: _Rule, table: torch.Tensor, by_run: torch.Tensor, size: int) -> _Update:
        """List every token of the runs. The device does this work, and the host doesn't wait."""
        rows, counts, shifts = table
        runs = torch.repeat_interleave(counts, output_size=size)
        tokens = self._histories.values[torch.arange(size, device=table.device) + shifts[runs]]
        return _Update(rule, rows[runs], tokens, by_run[runs])


@lru_cache(maxsize=16)
def _on_device(tokens: frozenset[int], width: int, device: torch.device) -> torch.Tensor:
    return upload_values([token for token in tokens if 0 <= token < width], device)


@contextmanager
def adjusted(logits: torch.Tensor, adjustments: Adjustments) -> Iterator[None]:
    """Change the logits in place, and restore them afterwards, to avoid copying them all."""
    stride, undo = logits.stride(0), []
    flat = logits.as_strided(((len(logits) - 1) * stride + logits.shape[1],), (1,))
    whole = [(row, logits[row].clone()) for row, _ in adjustments.dense]
    try:
        for row, table in adjustments.dense:
            logits[row, : len(table)] += table
        for rule, rows, tokens, amounts in adjustments.sparse:
            places = (rows * stride + tokens).view(-1)
            undo.append((places, flat.index_select(0, places)))
            rule(flat, places, amounts)
        yield
    finally:
        for places, before in reversed(undo):
            flat.index_copy_(0, places, before)
        for row, before in whole:
            logits[row] = before
