"""Beam searches in the step loop: rank each beam, then move a search on when all are ranked."""

from collections.abc import Generator
from time import perf_counter
from typing import cast

import torch

from endstop.worker.decode.beam_search import BeamSearch
from endstop.worker.decode.choice import Choice
from endstop.worker.decode.sampler import Sampler
from endstop.worker.step.decoding import ChoiceToSample, Submitted
from endstop.worker.step.jobs import Job, RequestTable
from endstop.worker.step.meter import Meter
from endstop.worker.step.throttle import Throttle

_Children = dict[Choice, list[Choice]]


class BeamDecoding:
    def __init__(
        self, requests: RequestTable, sampler: Sampler, meter: Meter, throttle: Throttle
    ) -> None:
        self._requests = requests
        self._sampler = sampler
        self._meter = meter
        self._throttle = throttle
        self._searches: dict[Job, BeamSearch] = {}
        self._advancing: dict[Job, Generator[None, None, _Children]] = {}
        requests.on_retire.append(self._forget)

    def begin(self, state: Job, first: Choice) -> list[Choice]:
        if state in self._searches:  # The search has gone back to its first token.
            return [first]
        search = self._searches[state] = BeamSearch(first, self._requests.vocabulary)
        return search.choices

    def submit(self, logits: torch.Tensor, items: list[ChoiceToSample]) -> Submitted:
        counts = [self._searches[item.state].candidates for item in items]
        logits = self._sampler.pick(logits, [item.first_row for item in items])
        rankings = self._sampler.rank(logits, [item.rows[0] for item in items], counts)

        def record() -> None:
            for item, ranking in zip(items, rankings, strict=True):
                if not (item.state.failed or item.state in self._advancing):
                    self._searches[item.state].offer(item.choice, ranking)

        return Submitted(items, None, lambda: None, record)

    def end_step(self) -> None:
        for state, search in list(self._searches.items()):
            with self._requests.isolating(state):
                if state in self._advancing or all(map(search.is_ranked, search.choices)):
                    if (children := self._go_on(state, search)) is not None:
                        self._hand_over(state, search, children)
                else:
                    self._make_way(search)

    def _forget(self, state: Job, sequence: Choice) -> None:
        """Beams are retired only together, when their search ends."""
        if sequence not in state.side_sequences:
            self._searches.pop(state, None)
            self._advancing.pop(state, None)

    def _make_way(self, search: BeamSearch) -> None:
        """A beam was preempted. Its ranked siblings must not hold the pages that it waits for."""
        if any(not beam.tables and not search.is_ranked(beam) for beam in search.choices):
            for beam in filter(search.is_ranked, search.choices):
                self._requests.scheduler.remove(beam)

    def _go_on(self, state: Job, search: BeamSearch) -> _Children | None:
        """Work on the search's step for as long as the pacer allows. None if it isn't over."""
        if (deadline := self._throttle.deadline(state)) is None:
            return None
        started = perf_counter()
        work = self._advancing.pop(state, None) or search.advance(started)
        try:
            while perf_counter() < deadline:
                next(work)
        except StopIteration as done:
            return cast(_Children, done.value)
        finally:
            self._throttle.charge(state, perf_counter() - started, len(state.choices) // 4)
        self._advancing[state] = work
        return None

    def _hand_over(self, state: Job, search: BeamSearch, children: _Children) -> None:
        requests = self._requests
        self._meter.generation_tokens += len(children)
        if not search.choices:
            requests.emit(state, search.results())
            for beam in state.choices:
                requests.retire(beam)
            return
        # Beams with no children go first, to free their places in the batch for the others'.
        for parent in sorted(children, key=lambda parent: len(children[parent])):
            requests.scheduler.hand_over(parent, children[parent])
            del requests.live[parent]
        state.choices = search.choices
        for revived in set(state.choices).difference(*children.values()):
            requests.scheduler.add(revived)
        requests.live |= dict.fromkeys(state.choices, state)
