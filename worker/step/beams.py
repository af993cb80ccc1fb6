"""Beam searches in the step loop: rank each beam, then move a search on when all are ranked."""

from collections.abc import Generator
from time import perf_counter
from typing import cast

import torch

from endstop.worker.decode.beam_search import BeamSearch
from endstop.worker.decode.choice import Choice
from endstop.worker.decode.sampler import Sampler
from endstop.worker.step.decoding import Draw, Submitted
from endstop.worker.step.jobs import Job, JobTable
from endstop.worker.step.meter import Meter
from endstop.worker.step.pacing import Pacer

_Children = dict[Choice, list[Choice]]


class BeamDecoding:
    def __init__(self, jobs: JobTable, sampler: Sampler, meter: Meter, pacer: Pacer) -> None:
        self._jobs = jobs
        self._sampler = sampler
        self._meter = meter
        self._pacer = pacer
        self._searches: dict[Job, BeamSearch] = {}
        self._advancing: dict[Job, Generator[None, None, _Children]] = {}
        jobs.on_retire.append(self._forget)

    def begin(self, job: Job, first: Choice) -> list[Choice]:
        if job in self._searches:  # The search has gone back to its first token.
            return [first]
        search = self._searches[job] = BeamSearch(first, self._jobs.vocabulary)
        return search.choices

    def submit(self, logits: torch.Tensor, draws: list[Draw]) -> Submitted:
        counts = [self._searches[draw.job].candidates for draw in draws]
        logits = self._sampler.pick(logits, [draw.first_row for draw in draws])
        rankings = self._sampler.rank(logits, [draw.rows[0] for draw in draws], counts)

        def record() -> None:
            for draw, ranking in zip(draws, rankings, strict=True):
                if not (draw.job.failed or draw.job in self._advancing):
                    self._searches[draw.job].offer(draw.choice, ranking)

        return Submitted(draws, None, lambda: None, record)

    def end_step(self) -> None:
        for job, search in list(self._searches.items()):
            with self._jobs.isolating(job):
                if job in self._advancing or all(map(search.is_ranked, search.choices)):
                    if (children := self._go_on(job, search)) is not None:
                        self._hand_over(job, search, children)
                else:
                    self._make_way(search)

    def _forget(self, job: Job, sequence: Choice) -> None:
        """Beams are retired only together, when their search ends."""
        if sequence not in job.side_sequences:
            self._searches.pop(job, None)
            self._advancing.pop(job, None)

    def _make_way(self, search: BeamSearch) -> None:
        """A beam was preempted. Its ranked siblings must not hold the pages that it waits for."""
        if any(not beam.tables and not search.is_ranked(beam) for beam in search.choices):
            for beam in filter(search.is_ranked, search.choices):
                self._jobs.scheduler.remove(beam)

    def _go_on(self, job: Job, search: BeamSearch) -> _Children | None:
        """Work on the search's step for as long as the pacer allows. None if it isn't over."""
        if (deadline := self._pacer.deadline(job)) is None:
            return None
        started = perf_counter()
        work = self._advancing.pop(job, None) or search.advance(started)
        try:
            while perf_counter() < deadline:
                next(work)
        except StopIteration as done:
            return cast(_Children, done.value)
        finally:
            self._pacer.charge(job, perf_counter() - started, len(job.choices) // 4)
        self._advancing[job] = work
        return None

    def _hand_over(self, job: Job, search: BeamSearch, children: _Children) -> None:
        jobs = self._jobs
        self._meter.generation_tokens += len(children)
        if not search.choices:
            jobs.emit(job, search.results())
            for beam in job.choices:
                jobs.retire(beam)
            return
        # Beams with no children go first, to free their places in the batch for the others'.
        for parent in sorted(children, key=lambda parent: len(children[parent])):
            jobs.scheduler.hand_over(parent, children[parent])
            del jobs.live[parent]
        job.choices = search.choices
        for revived in set(job.choices).difference(*children.values()):
            jobs.scheduler.add(revived)
        jobs.live |= dict.fromkeys(job.choices, job)
