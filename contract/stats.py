"""A worker's statistics. The counters are totals since it started, and never decrease."""

from bisect import bisect_left
from dataclasses import dataclass, field

SECONDS_BUCKETS = (
    *(0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.075),
    *(0.1, 0.25, 0.5, 0.75, 1.0, 2.5, 5.0, 10.0, 20.0, 40.0, 80.0, 160.0, 640.0),
)


@dataclass
class Durations:
    """A histogram of durations."""

    counts: list[int] = field(default_factory=lambda: [0] * (len(SECONDS_BUCKETS) + 1))
    """The count in each of `SECONDS_BUCKETS`, not cumulative. The last is for longer durations."""
    seconds: float = 0.0

    def add(self, seconds: float, among: int = 1) -> None:
        """Count `among` observations that took `seconds` together."""
        self.counts[bisect_left(SECONDS_BUCKETS, seconds / among)] += among
        self.seconds += seconds


@dataclass
class WorkerStats:
    running: int = 0
    """The number of requests that have a sequence in the batch."""
    waiting: int = 0
    sequences: int = 0
    """The size of the batch."""
    kv_usage: float = 0.0
    """The share of pages that sequences hold. Pages kept only for their prefix are free."""

    prompt_tokens: int = 0
    """This count includes the tokens that came from the prefix cache."""
    prefix_hit_tokens: int = 0
    generation_tokens: int = 0
    draft_tokens: int = 0
    accepted_draft_tokens: int = 0
    preemptions: int = 0
    images: int = 0
    """This count includes the images that were already encoded."""
    encoded_images: int = 0
    inter_token: Durations = field(default_factory=Durations)
    mask: Durations = field(default_factory=Durations)
    """The time spent on grammars in each step that had one."""
