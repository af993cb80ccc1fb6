"""`endstop serve`: the gateway and the engine in one process."""

import asyncio
from typing import TYPE_CHECKING

from endstop.assembly import make_pipeline, open_model, start_engine, start_grammars
from endstop.config.base import flag
from endstop.config.settings import ServeSettings
from endstop.contract.errors import StartupError
from endstop.gateway.metrics.families import Metrics
from endstop.gateway.metrics.tracing import TracedSource
from endstop.server.listening import listen

if TYPE_CHECKING:
    from endstop.gateway.metrics.aggregator import Aggregator


def serve(settings: ServeSettings) -> None:
    for name in ("replicas", "max_replicas", "gateways"):
        if (getattr(settings, name) or 1) > 1:
            raise StartupError(f"{flag(name)} above 1 needs --ray or --ray-address.")
    with listen(settings) as listener:
        service = _Service(settings)

        from endstop.server.http_server import run

        run(service, settings, listener)


class _Service:
    def __init__(self, settings: ServeSettings) -> None:
        model = open_model(settings)
        grammars = start_grammars(settings, model)
        self._engine = engine = start_engine(settings, model, grammars)
        source = TracedSource(engine, "worker.generate")
        self.pipeline = make_pipeline(settings, model, engine.max_model_len, source, grammars)
        self.metrics = Metrics()
        self.can_chat = model.can_chat

    async def start(self) -> None:
        await self.pipeline.grammars.warm_up()

    def report(self, aggregator: "Aggregator") -> None:
        aggregator.report_worker("local", self._engine.stats())

    async def abort_requests(self) -> None:
        await asyncio.to_thread(self._engine.close)
