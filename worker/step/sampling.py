"""Sampling in the step loop, with speculative decoding: drafts are proposed, then verified.

Each position of a draft is sampled as if it were the only one, and the draft is kept for as long
as it agrees with the samples. So a reply is the same with drafts and without.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import takewhile
from operator import eq
from time import perf_counter

import torch

from endstop.contract.errors import EndstopError
from endstop.contract.events import Event, Logprob
from endstop.contract.request import Request
from endstop.worker.decode.choice import Choice
from endstop.worker.decode.rows import FAILED, SamplingRow
from endstop.worker.decode.sampler import constrained_logprob_of, logprob_of
from endstop.worker.drafts.drafter import Drafter
from endstop.worker.step.decoding import Decoding, Submitted
from endstop.worker.step.request_table import ChoiceToSample, RequestState


@dataclass(eq=False)
class SampledDecoding(Decoding):
    drafter: Drafter | None

    allows_drafts = True

    def needs_all_logits(self, request: Request) -> bool:
        return request.logprobs is not None or request.field_report

    def drafter_for(self, work: list[tuple[Choice, int]]) -> Drafter | None:
        """Drafts depend on timing, so a seeded request that runs alone on a GPU gets none."""
        return None if len(work) == 1 and work[0][0].repeatable else self.drafter

    def propose(self, work: list[tuple[Choice, int]]) -> dict[Choice, list[int]]:
        """Return the drafts to add to the forward pass that computes `work`."""
        if not (drafter := self.drafter_for(work)):
            return {}
        live, scheduler = self._requests.live, self._requests.scheduler
        choices = [
            choice
            for choice, _ in work
            if choice.generated and choice.pending == 1 and live[choice].allows_drafts
            if not self._throttle.is_slow(choice)
        ]
        tokens = sum(count for _, count in work)
        room = scheduler.max_outputs - sum(each.scored(count) or 1 for each, count in work)
        drafts = drafter.propose(choices, tokens, room, scheduler.reserve)
        self._stats.draft_tokens += sum(map(len, drafts.values()))
        return drafts

    def after_prompt(self, state: RequestState, first: Choice) -> list[Choice]:
        for index in reversed(state.request.choices[1:]):
            self._requests.scheduler.fork(first, self._requests.start(state, index))
        for choice in state.choices:
            self._report(state, choice, choice.end_if_spent())
        return [choice for choice in state.choices if not choice.finished]

    def submit(self, logits: torch.Tensor, items: list[ChoiceToSample]) -> Submitted:
        sampler, indices, rows = self._sampler, list[int](), list[SamplingRow]()
        reported, constrained = list[int](), list[int]()
        for item in items:
            places = range(len(rows), len(rows) + len(item.rows))
            if item.state.request.logprobs is not None:
                reported += places
            if item.state.request.field_report:
                constrained += places
            indices += range(item.first_row, item.first_row + len(item.rows))
            rows += item.rows
        tensors = [samples := sampler.sample(sampler.pick(logits, indices), rows)]
        if reported:
            most = max(item.state.request.logprobs or 0 for item in items)
            picked = sampler.pick(logits, [indices[row] for row in reported])
            tensors += sampler.logprob_tables(picked, sampler.pick(samples, reported), most)
        if constrained:
            picked = sampler.pick(logits, [indices[row] for row in constrained])
            chosen = sampler.pick(samples, constrained)
            tensors += sampler.constrained_tables(
                picked, [rows[row] for row in constrained], chosen
            )
        results = cache(sampler.download(*tensors).wait)

        def record() -> None:
            (tokens, *tables), now, start = results(), perf_counter(), 0
            entries = dict(zip(reported, zip(*tables[:3], strict=True), strict=False))
            by_row = dict(zip(constrained, zip(*tables[-6:], strict=True), strict=False))
            for item in items:
                kept, logprobs, under_masks = tokens[start : start + len(item.rows)], [], []
                if item.draft:
                    kept = _verified(kept, item.draft)
                if (count := item.state.request.logprobs) is not None:
                    logprobs = [
                        logprob_of(t, count, *entries[i]) for i, t in enumerate(kept, start)
                    ]
                if item.state.request.field_report:
                    under_masks = [
                        constrained_logprob_of(t, rows[i], *by_row[i])
                        for i, t in enumerate(kept, start)
                    ]
                start += len(item.rows)
                try:
                    if not item.state.failed:
                        self._record(logits, item, kept, logprobs, under_masks, now)
                except Exception as error:
                    self._requests.fail(item.state, error)

        return Submitted(items, samples, results, record)

    def _record(
        self,
        logits: torch.Tensor,
        item: ChoiceToSample,
        tokens: list[int],
        logprobs: list[Logprob],
        under_masks: Sequence[Logprob],
        now: float,
    ) -> None:
        choice, stats, events = item.choice, self._stats, list[Event]()
        gap, before, began = choice.output.clock(now), len(choice.tokens), perf_counter()
        for offset, sampled in enumerate(tokens):
            if offset:  # The previous token was in the draft, so the pass has computed it.
                self._requests.scheduler.cache.accept_draft_token(choice)
            if sampled == FAILED:
                raise _why_no_token(item.rows[offset])
            started = perf_counter()
            token = choice.accept(sampled)
            self._throttle.mask_seconds += perf_counter() - started
            choice.overruled = token != sampled
            logprob = logprobs[offset] if logprobs else None
            if logprob and token is not None and choice.overruled:
                row = logits[item.first_row + offset, None]
                [logprob] = self._sampler.logprobs(row, [token], [len(logprob.top)])
            events += choice.record(token, logprob, under_masks[offset] if under_masks else None)
            if choice.overruled or choice.finished:
                break
        if new_tokens := choice.tokens[before:]:
            stats.generation_tokens += len(new_tokens)
            if item.draft:
                stats.accepted_draft_tokens += sum(map(eq, new_tokens, item.draft))
            if gap is not None:
                stats.inter_token.add(gap, among=len(new_tokens))
            if self.drafter:
                self.drafter.learn(choice, new_tokens)
        self._throttle.charge_tokens(item.state, perf_counter() - began, len(tokens))
        self._report(item.state, choice, events + choice.stream_deltas())

    def _report(self, state: RequestState, choice: Choice, events: list[Event]) -> None:
        self._requests.emit(state, events)
        if choice.finished:
            self._requests.retire(choice)

    def forget(self, state: RequestState, sequence: Choice) -> None:
        if self.drafter:
            self.drafter.proposer.forget(sequence)


def _verified(samples: list[int], draft: list[int]) -> list[int]:
    """Return the samples that agree with the draft, and the one after them."""
    return samples[: sum(takewhile(bool, map(eq, samples, draft))) + 1]


def _why_no_token(row: SamplingRow) -> EndstopError:
    if row.mask is not None and not row.mask.any():
        return EndstopError("The model has no token that the constraint allows at this point.")
    return EndstopError("The model's logits are NaN or infinite for the tokens that may come next.")
