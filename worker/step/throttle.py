"""Shares the step thread's time, so that a slow grammar or search holds up only its own request.

A job has credit for work on the host. When that runs out, its choices keep their logits, and draw
from them in a later step. Their replies are the same.
"""

from collections.abc import Generator
from dataclasses import dataclass
from time import perf_counter
from typing import TypeVar

import torch

from endstop.worker.decode.choice import Choice
from endstop.worker.decode.rows import Row
from endstop.worker.step.jobs import ChoiceToSample, Job, RequestTable

T = TypeVar("T")

FREE_SECONDS = 0.0005
"""Of each mask and each token. Nearly all take less."""
MOST_CREDIT = 0.03
STEP_SECONDS = 0.05
"""The most that all jobs together may spend in one step."""
SHARE = 0.5
"""Jobs in debt together earn this much of the time that goes to others."""


@dataclass
class _Account:
    credit: float = MOST_CREDIT
    token_cost: float = 0.0
    """What following its last token cost."""
    promised: float = 0.0
    """The likely cost of the tokens that it draws in this step."""


class Throttle:
    def __init__(self, requests: RequestTable) -> None:
        self._requests = requests
        self._accounts: dict[Job, _Account] = {}
        """Only of the jobs that have spent some."""
        self._deferred: dict[Choice, torch.Tensor] = {}
        self._spent = 0.0
        self._began = perf_counter()
        self._was_used = False
        """Whether this step has run a pass, or given any job time on the host."""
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
            # A debt only makes room for others. After an unused step they have nothing to run:
            # they wait for a place in the batch, or for memory, that a job in debt holds.
            if debts and (len(debts) == len(live) or not was_used):
                earned = MOST_CREDIT + min(debts)
            for state, account in list(accounts.items()):
                account.credit, account.promised = min(account.credit + earned, MOST_CREDIT), 0.0
                if state not in live or (account.credit == MOST_CREDIT and not account.token_cost):
                    del accounts[state]

    def note_pass(self) -> None:
        self._was_used = True

    def deadline(self, state: Job) -> float | None:
        """Until when the job may work now, by `perf_counter`. None if it must wait."""
        account = self._accounts.get(state)
        if account and account.credit <= account.promised:
            return None
        self._was_used = True
        credit = account.credit if account else MOST_CREDIT
        return perf_counter() + FREE_SECONDS + max(min(credit, STEP_SECONDS - self._spent), 0)

    def is_slow(self, choice: Choice) -> bool:
        account = self._accounts.get(self._requests.live[choice]) if self._accounts else None
        return account is not None and account.credit < MOST_CREDIT / 2

    def charge(self, state: Job, seconds: float, items: int = 1) -> float:
        if (excess := seconds - items * FREE_SECONDS) <= 0:
            return 0.0
        self._accounts.setdefault(state, _Account()).credit -= excess
        self._spent += excess
        return excess

    def charge_tokens(self, state: Job, seconds: float, count: int) -> None:
        cost = self.charge(state, seconds, count)
        if account := self._accounts.get(state):
            account.token_cost = cost

    def rows(self, choice: Choice, draft: list[int]) -> list[Row]:
        """None at all if the choice must wait. A first token's mask was made with the grammar."""
        state = self._requests.live[choice]
        if not (state.grammar and choice.drawn):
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
        """The draws that were put off and can now be made, with their logits."""
        items, logits = list[ChoiceToSample](), []
        for choice in list(self._deferred):
            # One that was preempted gets its logits again, and a beam may since have been replaced.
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
