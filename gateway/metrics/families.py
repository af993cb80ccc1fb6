"""The metric families, and one gateway's counts. `aggregator` sums those of all replicas."""

from bisect import bisect_left
from collections import defaultdict
from dataclasses import dataclass
from typing import Literal

from endstop.contract.stats import SECONDS_BUCKETS


@dataclass(frozen=True)
class MetricFamily:
    kind: Literal["counter", "histogram", "gauge"]
    help: str
    labels: tuple[str, ...] = ()
    """A counter's label names. A gauge always has `replica`, and a histogram has none."""
    known: tuple[str, ...] = ()
    """Label values that are exported as 0 from the start, so that rate() sees the first event."""


# The names are vLLM's where it has one. They omit the prefix and a counter's "_total".
FAMILIES = {
    "prompt_tokens": MetricFamily("counter", "Prompt tokens, cached ones included."),
    "generation_tokens": MetricFamily("counter", "Generated tokens."),
    "prefix_cache_hits": MetricFamily("counter", "Prompt tokens that came from the prefix cache."),
    "prompt_images": MetricFamily("counter", "Images in prompts, cached ones included."),
    "encoded_images": MetricFamily("counter", "Images that the vision tower has encoded."),
    "spec_decode_num_draft_tokens": MetricFamily("counter", "Draft tokens that were verified."),
    "spec_decode_num_accepted_tokens": MetricFamily("counter", "Draft tokens that were accepted."),
    "num_preemptions": MetricFamily("counter", "Sequences preempted for lack of KV pages."),
    "inter_token_latency_seconds": MetricFamily("histogram", "The time between a choice's tokens."),
    "grammar_mask_seconds": MetricFamily("histogram", "A constrained step's time on grammars."),
    "num_requests_running": MetricFamily("gauge", "Requests in a worker's batch."),
    "num_requests_waiting": MetricFamily("gauge", "Requests in a worker's queue."),
    "num_sequences_running": MetricFamily("gauge", "The size of a worker's batch."),
    "kv_cache_usage_perc": MetricFamily("gauge", "The fraction of KV pages in use, 0 to 1."),
    "num_requests_in_flight": MetricFamily("gauge", "Requests open at a gateway."),
    "upstream_up": MetricFamily("gauge", "Whether a sidecar uses this upstream."),
    "http_requests": MetricFamily("counter", "Requests that have ended.", ("route", "status")),
    "request_success": MetricFamily(
        "counter", "Choices that finished.", ("finished_reason",), ("stop", "length")
    ),
    "refusals": MetricFamily(
        "counter",
        "Requests refused.",
        ("status",),
        ("400", "401", "404", "405", "408", "413", "422", "429"),
    ),
    "time_to_first_token_seconds": MetricFamily("histogram", "From arrival to the first token."),
    "e2e_request_latency_seconds": MetricFamily("histogram", "From arrival to a finished reply."),
    "grammar_cache_requests": MetricFamily(
        "counter", "Where grammars came from.", ("tier",), ("memory", "redis", "compiled")
    ),
    "grammar_compile_seconds": MetricFamily("histogram", "The time to plan and compile a grammar."),
    "early_closes": MetricFamily("counter", "Choices that were closed to fit their budget."),
    "constrained_cutoffs": MetricFamily("counter", "Constrained choices that were cut off."),
    "redraws": MetricFamily("counter", "Choices resampled after they failed the final check."),
    "key_requests": MetricFamily("counter", "Requests that have ended, by key.", ("key", "status")),
    "key_prompt_tokens": MetricFamily("counter", "Prompt tokens in `usage`, by key.", ("key",)),
    "key_generation_tokens": MetricFamily("counter", "Output tokens in `usage`, by key.", ("key",)),
}

Series = tuple[str, tuple[str, ...], int | None]
"""(family, label values, bucket). The bucket is None for a counter and for a histogram's sum."""


@dataclass(frozen=True)
class Snapshot:
    totals: dict[Series, float]
    """The totals since the reporter started."""
    gauges: dict[str, float]


class Metrics:
    """One gateway's counts. They have no lock, so only its event loop may update them."""

    def __init__(self) -> None:
        self.in_flight = 0
        self._totals: defaultdict[Series, float] = defaultdict(float)

    def count(self, family: str, *labels: str, amount: int = 1) -> None:
        self._totals[family, labels, None] += amount

    def observe(self, family: str, seconds: float) -> None:
        self._totals[family, (), bisect_left(SECONDS_BUCKETS, seconds)] += 1
        self._totals[family, (), None] += seconds

    def snapshot(self) -> Snapshot:
        return Snapshot(dict(self._totals), {"num_requests_in_flight": self.in_flight})
