"""A worker replica, which runs the engine. Gateways call it through a Serve handle."""

import asyncio
import gc
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import asdict
from typing import Any

from endstop.assembly import open_model, start_engine, start_grammars
from endstop.cluster.aggregator_replica import ReportingReplica
from endstop.cluster.replica import start_replica
from endstop.cluster.routing.event_batching import batch_events, scaled_interval
from endstop.cluster.routing.worker_models import Superseded, WorkerModel
from endstop.config.settings import ServeSettings
from endstop.contract.batches import EventBatch
from endstop.contract.errors import Unavailable
from endstop.contract.request import Request
from endstop.gateway.metrics.tracing import TracedSource


class Worker(ReportingReplica):
    async def __init__(self, settings: ServeSettings, aggregator: Any) -> None:  # type: ignore[misc]
        name = start_replica(settings)
        self._interval = settings.stream_interval
        self._streams = 0
        model = await asyncio.to_thread(open_model, settings)
        grammars = start_grammars(settings, model)
        self._engine = await asyncio.to_thread(start_engine, settings, model, grammars)
        await grammars.warm_up()
        self._source = TracedSource(self._engine, "worker.generate", "SERVER")
        self._model = await asyncio.to_thread(
            WorkerModel.of, settings, model, self._engine.max_model_len
        )
        self.start_reporting(aggregator.report_worker, name, self._engine.stats)
        gc.freeze()  # A garbage collection over the loaded objects would stall streams.

    async def record_replica_metadata(self) -> dict[str, Any]:
        """Serve passes the result to every gateway's router."""
        return asdict(self._model)

    async def generate(self, request: Request) -> AsyncGenerator[EventBatch, None]:
        def interval() -> float:
            return scaled_interval(self._interval, self._streams)

        if request.model_identity != self._model.identity:
            yield [Superseded()]
            return
        batches = batch_events(self._source.generate(request), interval if request.stream else None)
        self._streams += request.stream
        try:
            async with aclosing(batches):
                async for batch in batches:
                    yield batch
        finally:
            self._streams -= request.stream

    async def check_health(self) -> None:
        if not (await self._engine.health()).alive:
            raise Unavailable("The step loop has died or is stuck.")
