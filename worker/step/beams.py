"""Beam search in the step loop: rank each beam's candidates, and advance once all are ranked."""

from collections.abc import Generator
from dataclasses import dataclass, field
from time import perf_counter

import torch

from endstop.contract.request import Request
from endstop.worker.decode.beam_search import BeamSearch, Children
from endstop.worker.decode.choice import Choice
from endstop.worker.step.decoding import Decoding, Submitted
from endstop.worker.step.request_table import ChoiceToSample, RequestState
from endstop.worker.step.throttle import run_until


@dataclass(eq=False)
class BeamDecoding(Decoding):
    _searches: dict[RequestState, BeamSearch] = field(default_factory=dict)
    _advancing: dict[RequestState, Generator[None, None, Children]] = field(default_factory=dict)
    """The searches that the throttle has paused in the middle of a step."""

    def serves(self, request: Request) -> bool:
        return request.beam_search is not None

    def after_prompt(self, state: RequestState, first: Choice) -> list[Choice]:
        if state in self._searches:  # The search has revived a beam that has only the prompt.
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

        return Submitted(items, record=record)

    def end_step(self) -> None:
        for state, search in list(self._searches.items()):
            with self._requests.isolating(state):
                if state in self._advancing or all(map(search.is_ranked, search.choices)):
                    self._advance(state, search)
                else:
                    self._make_way(search)

    def forget(self, state: RequestState, sequence: Choice) -> None:
        """Beams are only retired together, so the first to go ends the search."""
        if sequence not in state.scorers:
            self._searches.pop(state, None)
            self._advancing.pop(state, None)

    def _make_way(self, search: BeamSearch) -> None:
        """If a beam was preempted, its ranked siblings give up the pages that it is waiting for."""
        if any(not beam.tables and not search.is_ranked(beam) for beam in search.choices):
            for beam in filter(search.is_ranked, search.choices):
                self._requests.scheduler.remove(beam)

    def _advance(self, state: RequestState, search: BeamSearch) -> None:
        """Work on the search's step for as long as the throttle allows."""
        if (deadline := self._throttle.deadline(state)) is None:
            return
        started = perf_counter()
        work = self._advancing.pop(state, None) or search.advance(started)
        done = run_until(work, deadline)
        self._throttle.charge(state, perf_counter() - started, len(state.choices) // 4)
        if done:
            self._hand_over(state, search, *done)
        else:
            self._advancing[state] = work

    def _hand_over(self, state: RequestState, search: BeamSearch, children: Children) -> None:
        requests = self._requests
        self._stats.generation_tokens += len(children)
        if not search.choices:
            requests.emit(state, search.results())
            for beam in state.choices:
                requests.retire(beam)
            return
        # Beams with no children go first, to free their places in the batch for new beams.
        for parent in sorted(children, key=lambda parent: len(children[parent])):
            requests.scheduler.hand_over(parent, children[parent])
            del requests.live[parent]
        state.choices = search.choices
        for revived in set(state.choices).difference(*children.values()):
            requests.scheduler.add(revived)
        requests.live |= dict.fromkeys(state.choices, state)
