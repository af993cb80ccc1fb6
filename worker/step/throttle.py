"""Shares the step thread's time, so that a slow grammar or search holds up only its own request.

Each request has a credit of seconds for work on the host. When the credit runs out, its choices
keep their logits and are sampled in a later step. That changes the timing of a reply, not its text.
"""

from collections.abc import Generator
from dataclasses import dataclass
from time import perf_counter
from typing import TypeVar

import torch

from endstop.worker.decode.choice import Choice
from endstop.worker.decode.rows import SamplingRow
from endstop.worker.step.request_table import ChoiceToSample, RequestState, RequestTable

T = TypeVar("T")

FREE_SECONDS = 0.0005
"""A request is charged only for the time that a mask or token takes beyond this, which is rare."""
MOST_CREDIT = 0.03
STEP_SECONDS = 0.05
"""The most that all requests together may spend in one step."""
SHARE = 0.5
"""Throttled requests together earn back this fraction of the time that other work takes."""


@dataclass
class _Account:
    credit: float = MOST_CREDIT
    token_cost: float = 0.0
    """What the request was charged for advancing its guide by the last token."""
    promised: float = 0.0
    """The expected charge for the tokens that the request is about to sample in this step."""


class Throttle:
    def __init__(self, requests: RequestTable) -> None:
        self.mask_seconds = 0.0
        """The time spent on grammars in this step, which the core reports and resets."""
        self._requests = requests
        self._accounts: dict[RequestState, _Account] = {}
        """A request has an account only after it has been charged."""
        self._deferred: dict[Choice, torch.Tensor] = {}
        self._spent = 0.0
        self._began = perf_counter()
        self._was_used = False
        """Whether this step has run a pass, or given any request time on the host."""
        requests.on_retire.append(lambda choice: self._deferred.pop(choice, None))

    def begin_step(self) -> None:
        now, accounts = perf_counter(), self._accounts
        earned = SHARE * (now - self._began - self._spent) / max(len(accounts), 1)
        self._began, self._spent = now, 0.0
        was_used, self._was_used = self._was_used, False
        if accounts:
            live = set(self._requests.live.values())
            debts = [
                -each.credit
                for state, each in accounts.items()
                if state in live and each.credit <= 0
            ]
            # Forgive the smallest debt if waiting helps no one. After an unused step, the other
            # requests are waiting for a batch place or memory that a throttled request holds.
            if debts and (len(debts) == len(live) or not was_used):
                earned = MOST_CREDIT + min(debts)
            for state, account in list(accounts.items()):
                account.credit, account.promised = min(account.credit + earned, MOST_CREDIT), 0.0
                if state not in live or (account.credit == MOST_CREDIT and not account.token_cost):
                    del accounts[state]

    def note_pass(self) -> None:
        self._was_used = True

    def deadline(self, state: RequestState) -> float | None:
        """Return the `perf_counter` time until which the request may work, or None if it waits."""
        account = self._accounts.get(state)
        if account and account.credit <= account.promised:
            return None
        self._was_used = True
        credit = account.credit if account else MOST_CREDIT
        return perf_counter() + FREE_SECONDS + max(min(credit, STEP_SECONDS - self._spent), 0)

    def is_slow(self, choice: Choice) -> bool:
        account = self._accounts.get(self._requests.live[choice]) if self._accounts else None
        return account is not None and account.credit < MOST_CREDIT / 2

    def charge(self, state: RequestState, seconds: float, items: int = 1) -> float:
        if (excess := seconds - items * FREE_SECONDS) <= 0:
            return 0.0
        self._accounts.setdefault(state, _Account()).credit -= excess
        self._spent += excess
        return excess

    def charge_tokens(self, state: RequestState, seconds: float, count: int) -> None:
        cost = self.charge(state, seconds, count)
        if account := self._accounts.get(state):
            account.token_cost = cost

    def rows(self, choice: Choice, draft: list[int]) -> list[SamplingRow]:
        """Return the choice's sampling rows, or an empty list if it must wait."""
        state = self._requests.live[choice]
        # The first token's mask is free, because it was made when the grammar was compiled.
        if not (state.grammar and choice.generated):
            return choice.rows(draft)
        if (deadline := self.deadline(state)) is None:
            return []
        started = perf_counter()
        rows = choice.rows(draft, deadline)
        self.charge(state, perf_counter() - started, len(rows))
        if rows and (account := self._accounts.get(state)):
            account.promised += account.token_cost
        return rows

    def defer(self, choice: Choice, logits: torch.Tensor) -> None:
        self._deferred[choice] = logits.clone()

    def resume(self) -> tuple[list[ChoiceToSample], torch.Tensor] | None:
        """Return the deferred choices that can be sampled now, and their logits."""
        items, logits = list[ChoiceToSample](), []
        for choice in list(self._deferred):
            # A preempted choice will compute its logits again, and a beam may have been replaced.
            if choice.pending or choice not in self._requests.live:
                self._deferred.pop(choice, None)
                continue
            with self._requests.isolating(state := self._requests.live[choice]):
                if rows := self.rows(choice, []):
                    items.append(ChoiceToSample(state, choice, len(items), [], rows))
                    logits.append(self._deferred.pop(choice))
        return (items, torch.stack(logits)) if items else None


def run_until(work: Generator[None, None, T], deadline: float) -> tuple[T] | None:
    """Return the generator's result in a tuple, or None if the deadline comes first."""
    try:
        while perf_counter() < deadline:
            next(work)
    except StopIteration as done:
        return (done.value,)
    return None
