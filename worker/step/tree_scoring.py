"""Walks a tree of options, with a sequence for each branch that is being computed.

A sequence that has computed its branch is *parked*: it keeps its pages while its children fork from
it, a few in each step, and then goes on as its last child.
"""

from dataclasses import dataclass, field, replace
from itertools import islice

import torch

from endstop.worker.decode.choice import Choice
from endstop.worker.decode.option_tree import Branch, Term
from endstop.worker.step.decoding import Decoding
from endstop.worker.step.request_table import RequestState


@dataclass(eq=False)
class _Visit:
    branch: Branch
    scores: list[float]
    rows_read: int = 0
    """A preempted sequence computes its rows again, but each must count once."""


@dataclass(eq=False)
class TreeScoring(Decoding):
    _visits: dict[RequestState, dict[Choice, _Visit]] = field(default_factory=dict)

    def end_step(self) -> None:
        if not self._visits:
            return
        scheduler = self._requests.scheduler
        # More forks than a pass can compute would only take pages, and other requests' turns.
        share = scheduler.cache.max_tokens / max(len({each.group for each in scheduler.running}), 1)
        for state in list(self._visits):
            with self._requests.isolating(state):
                self._start_children(state, share)

    def forget(self, state: RequestState, sequence: Choice) -> None:
        if (visits := self._visits.get(state)) and visits.pop(sequence, None) and not visits:
            del self._visits[state]

    def _walk(
        self,
        state: RequestState,
        start: Choice,
        logits: torch.Tensor,
        root: Branch,
        scores: list[float],
    ) -> None:
        """Add each option's logprob after `start` to `scores`. `logits` has start's last row."""
        self._add(root.rows, logits, scores)
        if root.children:
            self._visit(state, fork := start.fork(), _Visit(replace(root, rows=[]), scores))
            self._requests.scheduler.fork(start, fork)

    def _start_children(self, state: RequestState, share: float) -> None:
        """Start children of the deepest parked sequences first, which free their places soonest."""
        scheduler, visits = self._requests.scheduler, self._visits[state]
        backlog = sum(each.pending for each in visits if each.tables)
        is_short_of_room = not all(each.tables for each in visits)
        parked = [each for each in visits if not each.pending]
        for parent in sorted(parked, key=lambda each: -len(each.tokens)):
            visit = visits[parent]
            children = visit.branch.children
            while backlog < share and not parent.pending:
                branch, places = children[-1](), scheduler.max_sequences
                if branch.children and backlog:
                    places -= places // 4  # If every place were parked, no child could start.
                if len(children) == 1:
                    sequence = parent
                elif len(scheduler.running) < places and not is_short_of_room:
                    scheduler.fork(parent, sequence := parent.fork())
                elif not backlog:
                    # Parked sequences may hold the only room that there is. So this one goes on,
                    # and a copy of it waits with the other children, to start from the cache.
                    self._visit(state, waiting := parent.fork(), visit)
                    scheduler.add(waiting)
                    sequence = parent
                else:
                    break
                children.pop()
                sequence.tokens += branch.tokens
                self._visit(state, sequence, _Visit(branch, visit.scores))
                self._stats.prompt_tokens += len(branch.tokens)
                backlog += len(branch.tokens)

    def _visit(self, state: RequestState, sequence: Choice, visit: _Visit) -> None:
        self._visits.setdefault(state, {})[sequence] = visit
        sequence.is_branch = True
        unread = len(visit.branch.rows) - visit.rows_read
        self._requests.start_scoring(state, sequence, len(sequence.tokens) - unread, self._read)

    def _read(self, state: RequestState, sequence: Choice, logits: torch.Tensor) -> None:
        visit = self._visits[state][sequence]
        end = len(visit.branch.rows) - sequence.pending
        if end > visit.rows_read:
            rows = visit.branch.rows[visit.rows_read : end]
            self._add(rows, logits[-len(rows) :], visit.scores)
            visit.rows_read = end
        if not sequence.pending and not visit.branch.children:
            self._requests.retire(sequence)
            self._requests.end_scoring(state, sequence)

    def _add(self, rows: list[list[Term]], logits: torch.Tensor, scores: list[float]) -> None:
        wanted = [[token for term in terms for token in term.tokens] for terms in rows]
        if not any(wanted):
            return
        for terms, found in zip(rows, self._sampler.logprobs_of(logits, wanted), strict=True):
            logprobs = iter(found)
            for term in terms:
                value = term.value(list(islice(logprobs, len(term.tokens))))
                for option in term.options:
                    scores[option] += value
