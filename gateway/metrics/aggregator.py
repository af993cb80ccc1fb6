"""Sums the metrics that gateways and workers report, and renders them for Prometheus."""

import time
from collections import OrderedDict, defaultdict
from dataclasses import dataclass, field
from itertools import accumulate
from types import SimpleNamespace
from typing import Any

from prometheus_client import generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)

from endstop.contract.stats import SECONDS_BUCKETS, Durations, WorkerStats
from endstop.gateway.metrics.families import FAMILIES, MetricFamily, Series, Snapshot
from endstop.gateway.protocol.callers import ANYONE, Caller

GAUGE_STALE_SECONDS = 10.0
"""A reporter's gauges are shown for this long after its last report."""
MAX_REPORTERS = 4096

_BOUNDS = (*map(str, SECONDS_BUCKETS), "+Inf")


@dataclass
class _LastReport:
    counted: dict[Series, float] = field(default_factory=dict)
    gauges: dict[str, float] = field(default_factory=dict)
    received_at: float = 0.0
    private_label: str | None = None
    """The label shown in place of the reporter's name to a caller who may read all metrics."""


class Aggregator:
    """Reports hold totals, and only the increase is added, so a lost or repeated one is harmless.

    A reporter's name identifies one process, so a replacement must use a new name. This object can
    be pickled and restored on another machine, which is why it reads the wall clock.
    """

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._totals: defaultdict[Series, float] = defaultdict(float)
        # This is an LRU. A silent reporter is kept while there is room, since it may return.
        self._last_reports: OrderedDict[tuple[str, str], _LastReport] = OrderedDict()

    def report_gateway(self, name: str, snapshot: Snapshot) -> None:
        self._report(("gateway", name), snapshot)

    def report_worker(self, name: str, stats: WorkerStats) -> None:
        self._report(("worker", name), _worker_snapshot(stats))

    def report_upstream(self, number: int, address: str, gauges: dict[str, float]) -> None:
        self._report(reporter := ("upstream", f"upstream-{number}"), Snapshot({}, gauges))
        self._last_reports[reporter].private_label = address

    def render(self, reader: Caller = ANYONE) -> bytes:
        """Render the text format, with only the keys and addresses that `reader` may see."""
        build = {"counter": self._counter, "histogram": self._histogram, "gauge": self._gauge}
        metrics = [build[family.kind](reader, name, family) for name, family in FAMILIES.items()]
        collector: Any = SimpleNamespace(collect=lambda: metrics)
        return generate_latest(collector)

    def _report(self, reporter: tuple[str, str], snapshot: Snapshot) -> None:
        last = self._last_reports.setdefault(reporter, _LastReport())
        self._last_reports.move_to_end(reporter)
        if len(self._last_reports) > MAX_REPORTERS:
            self._last_reports.popitem(last=False)
        last.gauges, last.received_at = snapshot.gauges, time.time()
        for series, total in snapshot.totals.items():
            if (new := total - last.counted.get(series, 0)) > 0:
                last.counted[series] = total
                self._totals[series] += new

    def _counter(self, reader: Caller, name: str, family: MetricFamily) -> Metric:
        metric = CounterMetricFamily(self._prefix + name, family.help, labels=family.labels)
        zeros = [(value,) for value in family.known] if family.labels else [()]
        found = {labels: total for (of, labels, _), total in self._totals.items() if of == name}
        if family.labels[:1] == ("key",) and not reader.reads_all_metrics:
            found = {labels: found[labels] for labels in found if labels[0] == reader.usage_label}
        for labels, total in sorted((dict.fromkeys(zeros, 0.0) | found).items()):
            metric.add_metric(labels, total)
        return metric

    def _histogram(self, reader: Caller, name: str, family: MetricFamily) -> Metric:
        counts = accumulate(self._totals[name, (), bucket] for bucket in range(len(_BOUNDS)))
        return HistogramMetricFamily(
            self._prefix + name,
            family.help,
            buckets=list(zip(_BOUNDS, counts, strict=True)),
            sum_value=self._totals[name, (), None],
        )

    def _gauge(self, reader: Caller, name: str, family: MetricFamily) -> Metric:
        metric = GaugeMetricFamily(self._prefix + name, family.help, labels=["replica"])
        since = time.time() - GAUGE_STALE_SECONDS
        for (_, replica), last in self._last_reports.items():
            if last.received_at > since and name in last.gauges:
                private = last.private_label if reader.reads_all_metrics else None
                metric.add_metric((private or replica,), last.gauges[name])
        return metric


def _worker_snapshot(stats: WorkerStats) -> Snapshot:
    return Snapshot(
        {
            ("prompt_tokens", (), None): stats.prompt_tokens,
            ("generation_tokens", (), None): stats.generation_tokens,
            ("prefix_cache_hits", (), None): stats.prefix_hit_tokens,
            ("prompt_images", (), None): stats.images,
            ("encoded_images", (), None): stats.encoded_images,
            ("spec_decode_num_draft_tokens", (), None): stats.draft_tokens,
            ("spec_decode_num_accepted_tokens", (), None): stats.accepted_draft_tokens,
            ("num_preemptions", (), None): stats.preemptions,
            **_histogram_series("inter_token_latency_seconds", stats.inter_token),
            **_histogram_series("grammar_mask_seconds", stats.mask),
        },
        {
            "num_requests_running": stats.running,
            "num_requests_waiting": stats.waiting,
            "num_sequences_running": stats.sequences,
            "kv_cache_usage_perc": stats.kv_usage,
        },
    )


def _histogram_series(family: str, durations: Durations) -> dict[Series, float]:
    buckets: dict[Series, float] = {
        (family, (), bucket): count for bucket, count in enumerate(durations.counts) if count
    }
    return buckets | {(family, (), None): durations.seconds}
