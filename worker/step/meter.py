"""The step thread's running totals, which any thread may read."""

from bisect import bisect_left
from dataclasses import dataclass, field

from endstop.contract.stats import SECONDS_BUCKETS, Durations


class Histogram:
    def __init__(self) -> None:
        self._counts = [0] * (len(SECONDS_BUCKETS) + 1)
        self._seconds = 0.0

    def add(self, seconds: float, among: int = 1) -> None:
        """Count `among` observations that took `seconds` together."""
        self._counts[bisect_left(SECONDS_BUCKETS, seconds / among)] += among
        self._seconds += seconds

    def read(self) -> Durations:
        return Durations(tuple(self._counts), self._seconds)


@dataclass
class Meter:
    prompt_tokens: int = 0
    prefix_hit_tokens: int = 0
    generation_tokens: int = 0
    draft_tokens: int = 0
    accepted_draft_tokens: int = 0
    inter_token: Histogram = field(default_factory=Histogram)
    mask: Histogram = field(default_factory=Histogram)
    mask_seconds: float = 0.0
    """The time spent on grammars so far in this step."""

    def end_step(self, constrained: bool) -> None:
        if constrained:
            self.mask.add(self.mask_seconds)
        self.mask_seconds = 0.0
