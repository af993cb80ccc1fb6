"""Which worker should take a request: the one with its prefix and grammar, unless it is busier."""

import random
from collections import OrderedDict, defaultdict
from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass
from typing import Generic, Self, TypeVar

from contract.request import Request

Worker = TypeVar("Worker", bound=Hashable)

TOKENS_PER_REQUEST = 256
"""Reading this many prompt tokens again is taken to cost as much as sharing with one request."""
GRAMMAR_TOKENS = 256
"""What loading a grammar is taken to cost, in prompt tokens."""
MARKS_PER_WORKER = 4096


@dataclass(frozen=True)
class Footprint:
    """What a request leaves in a worker's caches."""

    prefixes: tuple[tuple[int, int], ...]
    """(tokens, mark), shortest first. Each is half as long again, so a long prompt has few."""
    grammar: int | None

    @classmethod
    def of(cls, request: Request) -> Self:
        prefixes, mark, start, end = [], hash(request.cache_salt), 0, 16
        while end <= len(request.prompt):
            mark = hash((mark, request.prompt[start:end]))
            prefixes.append((end, mark))
            start, end = end, end + max(16, end // 32 * 16)
        return cls(tuple(prefixes), hash(request.plan.key) if request.plan else None)


class Affinity(Generic[Worker]):
    """What one gateway has sent to each worker lately, which is its guess at what they cache."""

    def __init__(self) -> None:
        self._marks: defaultdict[Worker, OrderedDict[int, None]] = defaultdict(OrderedDict)

    def choose(self, footprint: Footprint, loads: Mapping[Worker, int]) -> Worker:
        """`loads` has the candidates, each with its requests in flight."""
        # However much a worker holds, it can't draw a crowd while others idle.
        most_excused = 4 + min(loads.values()) / 4

        def cost(worker: Worker) -> float:
            excused = self._tokens_saved(footprint, worker) / TOKENS_PER_REQUEST
            return loads[worker] - min(excused, most_excused)

        costs = {worker: cost(worker) for worker in loads}
        least = min(costs.values())
        # At random, or every gateway would pick the same one.
        chosen = random.choice([worker for worker in costs if costs[worker] == least])
        self._remember(footprint, chosen)
        return chosen

    def keep_only(self, workers: Collection[Worker]) -> None:
        for gone in self._marks.keys() - workers:
            del self._marks[gone]

    def _tokens_saved(self, footprint: Footprint, worker: Worker) -> int:
        marks, saved = self._marks[worker], 0
        for tokens, mark in footprint.prefixes:
            if mark not in marks:
                break
            saved = tokens
        return saved + GRAMMAR_TOKENS * (footprint.grammar in marks)

    def _remember(self, footprint: Footprint, worker: Worker) -> None:
        marks = self._marks[worker]
        # Longest first, so that a prompt is forgotten from its end.
        for mark in (*(mark for _, mark in reversed(footprint.prefixes)), footprint.grammar):
            if mark is not None:
                marks[mark] = None
                marks.move_to_end(mark)
        while len(marks) > MARKS_PER_WORKER:
            marks.popitem(last=False)
