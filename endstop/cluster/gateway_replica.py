"""A gateway replica, which runs the web application. It has a tokenizer and no weights."""

import asyncio
import gc
from dataclasses import replace
from functools import partial
from typing import Any

from ray import serve
from ray.serve.context import _get_global_client
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from endstop.cluster.aggregator_replica import ReportingReplica, call_aggregator
from endstop.cluster.key_leases import LeasedShares
from endstop.cluster.replica import start_replica
from endstop.cluster.routing.gateway_models import GatewayModels
from endstop.cluster.routing.remote_workers import RemoteWorkers
from endstop.config.settings import ServeSettings
from endstop.gateway.http.app import app_of
from endstop.gateway.http.routes import routes
from endstop.gateway.metrics.families import Metrics
from endstop.gateway.protocol.callers import caller
from endstop.server.listening import SEND_ERROR_SECONDS


class Gateway(ReportingReplica):
    async def __init__(  # type: ignore[misc]
        self, settings: ServeSettings, workers: Any, aggregator: Any
    ) -> None:
        name = start_replica(settings)
        if settings.gateway.seed is not None:
            # With the same seed, two gateways would give the same replies.
            rank = serve.get_replica_context().rank.rank
            settings = settings.model_copy(update={"seed": settings.gateway.seed + (rank << 64)})
        self._workers = RemoteWorkers(workers)
        self._running: set[object] = set()
        metrics = Metrics()
        self.start_reporting(aggregator.report_gateway, name, metrics.snapshot)

        def scrape() -> Any:
            return call_aggregator(aggregator.scrape, name, metrics.snapshot(), caller.get())

        models = GatewayModels(
            settings, self._workers, partial(routes, state=self._workers.health, scrape=scrape)
        )
        first = await models.start()
        served = [
            route if route.probe else replace(route, handler=partial(models.handle, index))
            for index, route in enumerate(first.routes)
        ]
        limit = settings.gateway.max_requests_per_key
        shares = LeasedShares(limit, partial(call_aggregator, aggregator.leases)) if limit else None
        # Serve's own options say where the proxies listen, whatever our settings say.
        client: Any = await asyncio.to_thread(_get_global_client)
        options = replace(first.pipeline.options, host=client.http_config.host or "")
        self._app = app_of(served, options, metrics, shares)
        gc.freeze()  # A garbage collection over the loaded objects would stall streams.

    def __serve_build_asgi_app__(self) -> ASGIApp:
        async def app(scope: Scope, receive: Receive, send: Send) -> None:
            if scope["type"] != "http":
                return await self._app(scope, receive, send)
            self._running.add(call := object())
            try:
                await self._app(scope, receive, partial(_send_without_id, send))
            finally:
                self._running.remove(call)

        return app

    async def drain(self, grace: float) -> None:
        """Report not ready, and return when the running requests have ended.

        New requests are served meanwhile. After `grace` seconds, unfinished ones get an error.
        """
        deadline = asyncio.get_running_loop().time() + grace
        self._workers.end_by(deadline)
        await self._wait_for_running(deadline)
        self._workers.refusing = True
        await self._wait_for_running(deadline + SEND_ERROR_SECONDS)

    async def _wait_for_running(self, deadline: float) -> None:
        calls, clock = set(self._running), asyncio.get_running_loop().time
        while calls & self._running and clock() < deadline:
            await asyncio.sleep(0.05)


async def _send_without_id(send: Send, message: Message) -> None:
    """Drop our x-request-id header, since Serve's proxy adds the same one to the reply."""
    if message["type"] == "http.response.start":
        message["headers"] = [each for each in message["headers"] if each[0] != b"x-request-id"]
    await send(message)
