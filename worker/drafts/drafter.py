"""Decides which proposed tokens are worth verifying in the next forward pass."""

import heapq
import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from time import perf_counter

from endstop.worker.decode.choice import Choice
from endstop.worker.drafts.proposer import Proposal, Proposer

log = logging.getLogger(__name__)

LONGEST_DRAFT = 24
_MIN_PROBABILITY = 0.08  # Without a floor, noisy timings can make an extra token look free.
_HOST_SECONDS = 60e-6  # The host's time to mask, sample and record one token.
_WASTED_SHARE = 0.015
"""Drafting pauses once it has cost this share of the passes' time more than it has saved."""
_MOST_CREDIT = 4  # Credit is capped at this many passes, so savings don't outlast a workload.


@dataclass
class _Run:
    choice: Choice
    source: Iterator[Proposal]
    proposals: list[Proposal] = field(default_factory=list)
    """The last proposal isn't in the draft, but the proposer still learns from its outcome."""
    draft: list[int] = field(default_factory=list)
    probability: float = 1.0
    """The probability that every proposal so far is right."""


class Drafter:
    def __init__(self, proposer: Proposer, costs: Sequence[float]) -> None:
        """`costs[n]` is the seconds of a pass over n tokens, up to the largest pass allowed."""
        self.proposer = proposer
        self._costs = costs
        self._runs: dict[Choice, _Run] = {}
        self._credit = _MOST_CREDIT * costs[1]
        self._token_seconds = 0.0
        self._turn = 0
        self._own_seconds = 0.0

    def propose(
        self,
        choices: Sequence[Choice],
        tokens: int,
        room: int,
        reserve: Callable[[Choice, int], bool],
    ) -> dict[Choice, list[int]]:
        """Add at most `room` draft tokens to a pass of `tokens`, for as long as each saves time.

        `reserve` finds pages for a draft of some length.
        """
        costs, started, self._runs = self._costs, perf_counter(), {}
        if not choices:
            return {}
        self._token_seconds = costs[len(choices)] / len(choices)
        self.earn(tokens)
        queue: list[tuple[float, int, _Run]] = []
        # When the credit is short, the replies take turns.
        while len(self._runs) < len(choices) and perf_counter() - started < self._credit:
            self._turn = (self._turn + 1) % len(choices)
            choice = choices[self._turn]
            run = self._runs[choice] = _Run(choice, self.proposer.proposals(choice))
            self._extend(run, len(self._runs), queue)
        size = tokens
        while queue and size + 1 < len(costs) and size - tokens < room:
            _, order, run = heapq.heappop(queue)
            saved = run.probability * (self._token_seconds + _HOST_SECONDS)
            if saved <= costs[size + 1] - costs[size] + _HOST_SECONDS:
                break
            token = run.proposals[-1].token
            if token is not None and reserve(run.choice, len(run.draft) + 1):
                run.draft.append(token)
                size += 1
                self._extend(run, order, queue)
        self._credit -= self._spent_since(started) + costs[size] - costs[tokens]
        return {choice: run.draft for choice, run in self._runs.items() if run.draft}

    def learn(self, choice: Choice, new_tokens: Sequence[int]) -> None:
        """Learn from a choice's new tokens. All but the last are accepted draft tokens."""
        if run := self._runs.pop(choice, None):
            started = perf_counter()
            for proposal, token in zip(run.proposals, new_tokens, strict=False):
                self.proposer.learn(proposal, token)
            self._credit += (len(new_tokens) - 1) * self._token_seconds - self._spent_since(started)

    def earn(self, tokens: int) -> None:
        """Credit the drafter with the share of a pass's time that it may risk on drafts."""
        seconds = self._costs[tokens]
        self._credit = min(self._credit + _WASTED_SHARE * seconds, _MOST_CREDIT * seconds)

    def is_worth_a_stall(self, tokens: int) -> bool:
        """Whether the credit covers making the device wait while the host reads its tokens."""
        return self._credit > self._costs[tokens]

    def charge_stall(self, tokens: int, before: float, masking: float) -> None:
        """Charge the device's idle seconds: `before` a pass, and any `masking` that outlasts it."""
        self._credit -= max(before - self._own_seconds, 0) + max(masking - self._costs[tokens], 0)
        self._own_seconds = 0.0

    def _spent_since(self, started: float) -> float:
        self._own_seconds += (seconds := perf_counter() - started)
        return seconds

    def _extend(self, run: _Run, order: int, queue: list[tuple[float, int, _Run]]) -> None:
        try:
            proposal = next(run.source)
        except Exception as error:
            log.debug("Could not propose a draft for request %r: %r", run.choice.request.id, error)
            return
        run.proposals.append(proposal)
        run.probability *= proposal.probability
        left = run.choice.request.max_tokens - run.choice.generated
        if run.probability >= _MIN_PROBABILITY and len(run.draft) < min(LONGEST_DRAFT, left - 1):
            heapq.heappush(queue, (-run.probability, order, run))
