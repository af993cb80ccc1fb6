"""Builds a batch from the scheduler's plan, and launches its forward pass."""

from collections.abc import Mapping
from time import perf_counter
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from endstop.worker.backend import TorchBackend
from endstop.worker.decode.choice import Choice
from endstop.worker.decode.rows import SamplingRow
from endstop.worker.model.batch import Batch, Model, PendingTokens, TokenSpan
from endstop.worker.step.adapter_table import AdapterTable
from endstop.worker.step.request_table import RequestTable
from endstop.worker.step.throttle import Throttle

Work = list[tuple[Choice, int]]
"""How many tokens each choice computes. 0 stands for one token that is still on the device."""
Drafts = Mapping[Choice, list[int]]

_PLACEHOLDER = [0]  # The device overwrites this token with the one that it sampled.


class Sampled(NamedTuple):
    """Sampled tokens that are still on the device, and each choice's index among them."""

    samples: torch.Tensor
    rows: Mapping[Choice, int]


class ForwardPass(NamedTuple):
    work: Work
    drafts: Drafts
    spans: list[TokenSpan]
    logits: torch.Tensor | Exception
    """On a GPU, the logits may still be being computed."""
    rows: Mapping[Choice, list[SamplingRow]]
    """The sampling rows that were made before the launch, if masks come first."""

    @property
    def tokens(self) -> int:
        return sum(len(span.tokens) for span in self.spans)


class ModelRunner:
    def __init__(
        self, model: Model, requests: RequestTable, throttle: Throttle, backend: TorchBackend
    ) -> None:
        self._throttle = throttle
        self._masks_first = not backend.asynchronous
        """If the host would wait for the pass anyway, masks come first and let it skip logits."""
        self.adapters = AdapterTable(backend)
        self._model, self._live, self._cache = model, requests.live, requests.scheduler.cache

    def launch(self, work: Work, drafts: Drafts, sampled: Sampled | None = None) -> ForwardPass:
        if len(self.adapters) > 1:
            # Adjacent rows with the same adapter share one read of its weights.
            work = sorted(work, key=lambda item: item[0].request.adapter)
        spans = [self._span(choice, count, drafts.get(choice, [])) for choice, count in work]
        for index, (choice, _) in enumerate(work):
            if choice.images and (images := self._live[choice].images):
                spans[index] = images.placed_in(spans[index])
        pending = None
        if sampled and (on_device := [index for index, (_, count) in enumerate(work) if not count]):
            pending = PendingTokens(
                sampled.samples, [sampled.rows[work[index][0]] for index in on_device], on_device
            )
        rows: dict[Choice, list[SamplingRow]] = {}
        try:
            batch = Batch.of(spans, pending)
            if self._masks_first:
                started = perf_counter()
                rows, masks = self._masks(work, drafts, spans)
                batch = batch._replace(masks=masks)
                self._throttle.mask_seconds += perf_counter() - started
            return ForwardPass(work, drafts, spans, self._model.forward(batch), rows)
        except Exception as error:
            return ForwardPass(work, drafts, spans, error, rows)

    def _span(self, choice: Choice, count: int, draft: list[int]) -> TokenSpan:
        start, adapter = choice.computed, self.adapters[choice.request.adapter]
        if not count:  # A closing may yet overrule the token, so it is computed as a draft.
            return TokenSpan(
                _PLACEHOLDER, start, choice.tables, 1, adapter, self._cache.recurrence(choice, 1)
            )
        outputs = choice.scored(count) if choice.scores_prompt else int(count == choice.pending)
        return TokenSpan(
            choice.tokens[start : start + count] + draft,
            start,
            choice.tables,
            outputs + len(draft),
            adapter,
            self._cache.recurrence(choice, len(draft)),
        )

    def _masks(
        self, work: Work, drafts: Drafts, spans: list[TokenSpan]
    ) -> tuple[dict[Choice, list[SamplingRow]], dict[int, NDArray[np.int32]]]:
        """Return the rows that can be made before the pass, and their masks by row of logits."""
        made, masks, first = {}, dict[int, NDArray[np.int32]](), 0
        for (choice, count), span in zip(work, spans, strict=True):
            masked = choice.request.plan and not self._live[choice].needs_all_logits
            if masked and choice.generated and count == choice.pending == 1:
                made[choice] = rows = self._throttle.rows(choice, drafts.get(choice, []))
                masks |= {i: row.mask for i, row in enumerate(rows, first) if row.mask is not None}
            first += span.outputs
        return made, masks
