"""Counts what came next in each context. Drafting keeps nothing else between requests."""

from collections import OrderedDict
from collections.abc import Iterable

COPIED, FORCED, OTHER = -1, -2, -3
"""An outcome is one of these or a layout token, so no token of a caller's value is stored."""

MAX_CONTEXTS = 2**15
_MOST_OUTCOMES = 6
_HALVED_AT = 64  # Counts are halved at this total, so that they follow a change in traffic.


class DraftStatistics:
    """A context is stored only as a hash, which covers the caller's `cache_salt`."""

    def __init__(self) -> None:
        self.counts: OrderedDict[int, dict[int, float]] = OrderedDict()

    def probabilities(self, contexts: Iterable[int], prior: dict[int, float]) -> dict[int, float]:
        """Contexts go from general to specific. Each estimate is a prior for the next."""
        probabilities = prior
        for context in contexts:
            if counts := self.counts.get(context):
                total = sum(counts.values()) + 1
                probabilities = {
                    outcome: (counts.get(outcome, 0) + probabilities.get(outcome, 0)) / total
                    for outcome in probabilities | counts
                }
        return probabilities

    def note(self, contexts: Iterable[int], outcome: int) -> None:
        for context in contexts:
            counts = self.counts.setdefault(context, {})
            self.counts.move_to_end(context)
            if sum(counts.values()) >= _HALVED_AT:
                counts = self.counts[context] = {k: n / 2 for k, n in counts.items() if n >= 1}
            kept = outcome if outcome in counts or len(counts) < _MOST_OUTCOMES else OTHER
            counts[kept] = counts.get(kept, 0) + 1
            if len(self.counts) > MAX_CONTEXTS:
                self.counts.popitem(last=False)
