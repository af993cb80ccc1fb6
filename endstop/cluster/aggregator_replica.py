"""The `Ledger` deployment, which holds a cluster's metrics and leases, and the calls to it."""

import asyncio
import contextvars
import pickle
from collections.abc import Awaitable, Callable
from contextlib import suppress
from importlib.metadata import version
from typing import Any

from grpc import RpcError
from ray import serve
from ray.exceptions import RayError
from ray.experimental import internal_kv
from ray.serve.exceptions import RayServeException

from endstop.cluster.key_leases import Leases
from endstop.cluster.replica import start_replica
from endstop.config.settings import ServeSettings
from endstop.contract.errors import Unavailable
from endstop.contract.stats import WorkerStats
from endstop.gateway.metrics.aggregator import Aggregator
from endstop.gateway.metrics.families import Snapshot
from endstop.gateway.metrics.tracing import flush_traces
from endstop.gateway.protocol.callers import Caller

REPORT_SECONDS = 1.0
ANSWER_SECONDS = 3.0


class AggregatorReplica:
    """Each scrape saves the totals in Ray's key-value store, so a replacement starts from them."""

    def __init__(self, settings: ServeSettings) -> None:
        start_replica(settings)
        self._leases = Leases()
        app = serve.get_replica_context().app_name
        # Totals that another release pickled may not load, so an upgrade resets the counters.
        code = f"{version('endstop')}/{Aggregator.__module__}"
        self._key = f"endstop/{code}/{app}/{settings.metrics_prefix}"
        kept = internal_kv._internal_kv_get(self._key)
        self._aggregator: Aggregator = (
            pickle.loads(kept) if kept else Aggregator(settings.metrics_prefix)
        )

    async def report_gateway(self, name: str, snapshot: Snapshot) -> None:
        self._aggregator.report_gateway(name, snapshot)

    async def report_worker(self, name: str, stats: WorkerStats) -> None:
        self._aggregator.report_worker(name, stats)

    async def leases(self, method: str, *arguments: Any) -> Any:
        return getattr(self._leases, method)(*arguments)

    async def scrape(self, name: str, snapshot: Snapshot, reader: Caller) -> bytes:
        self._aggregator.report_gateway(name, snapshot)
        internal_kv._internal_kv_put(self._key, pickle.dumps(self._aggregator))
        return self._aggregator.render(reader)


async def call_aggregator(method: Any, *arguments: Any) -> Any:
    answer = contextvars.Context().run(method.remote, *arguments)
    try:
        async with asyncio.timeout(ANSWER_SECONDS):
            return await answer
    except (TimeoutError, RayError, RayServeException, RpcError):
        answer.cancel()
        raise Unavailable(
            "The replica that holds the metrics is restarting. Retry shortly."
        ) from None


class ReportingReplica:
    """The base of gateways and workers. Each report holds totals, so a failed one loses nothing."""

    def start_reporting(self, method: Any, name: str, read: Callable[[], object]) -> None:
        self._report: Callable[[], Awaitable[None]] = lambda: call_aggregator(method, name, read())
        self._reporting = asyncio.create_task(self._keep_reporting())

    async def _keep_reporting(self) -> None:
        while True:
            with suppress(Unavailable):
                await self._report()
            await asyncio.sleep(REPORT_SECONDS)

    async def __del__(self) -> None:
        """Serve calls this after the last request or a failed start, and then ends the process."""
        if hasattr(self, "_reporting"):
            self._reporting.cancel()
            with suppress(Unavailable):
                await self._report()
        await asyncio.to_thread(flush_traces)
