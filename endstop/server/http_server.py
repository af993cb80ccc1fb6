"""The gateway on uvicorn in this process: how it starts, and how it stops."""

import asyncio
import gc
import logging
import signal
import socket
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import uvicorn

from endstop.config.settings import ListenerSettings
from endstop.contract.events import Health
from endstop.gateway.generate.pipeline import Pipeline
from endstop.gateway.http.app import create_app
from endstop.gateway.metrics.aggregator import Aggregator
from endstop.gateway.metrics.families import Metrics
from endstop.gateway.metrics.tracing import flush_traces, start_tracing
from endstop.gateway.protocol.callers import caller
from endstop.server.listening import KEEP_ALIVE_SECONDS, SEND_ERROR_SECONDS, announce
from endstop.server.memory import start_trimming

log = logging.getLogger("endstop")


@dataclass(frozen=True)
class Service:
    """What the HTTP server runs: a local engine, or a sidecar's upstreams."""

    pipeline: Pipeline[Any]
    metrics: Metrics
    can_chat: bool
    start: Callable[[], Awaitable[None]]
    report: Callable[[Aggregator], Awaitable[None]]
    """Adds the engine's or the upstreams' metrics to a scrape."""
    abort_requests: Callable[[], Awaitable[None]]
    """Ends the unfinished requests with an error, so that no connection is just dropped."""


def run(service: Service, settings: ListenerSettings, listener: socket.socket) -> None:
    start_tracing(settings.otlp_traces_endpoint)
    server = _Server(service, settings)
    # Uvicorn puts these handlers back when it has stopped, and raises the signal again.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, server.handle_exit)
    try:
        server.run([listener])
    finally:
        flush_traces()
        # Native libraries report objects that are still frozen at exit as leaks.
        gc.unfreeze()


class _Server(uvicorn.Server):
    def __init__(self, service: Service, settings: ListenerSettings) -> None:
        self._service = service
        self._settings = settings
        self._draining = False
        self._aggregator = Aggregator(settings.metrics_prefix)
        config = uvicorn.Config(
            create_app(service.pipeline, self._health, service.metrics, self._scrape),
            ws="none",
            log_config=None,
            access_log=False,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            ssl_certfile=settings.ssl_certfile,
            ssl_keyfile=settings.ssl_keyfile,
        )
        super().__init__(config)

    async def _health(self) -> Health:
        health = await self._service.pipeline.source.health()
        return Health(health.alive, health.ready and not self._draining)

    async def _scrape(self) -> bytes:
        await self._service.report(self._aggregator)
        self._aggregator.report_gateway("local", self._service.metrics.snapshot())
        return self._aggregator.render(caller.get())

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        assert sockets is not None
        await self._service.start()
        # Objects that survive start-up are permanent. Scanning them again would stall streams.
        gc.collect()
        gc.freeze()
        gc.enable()
        start_trimming()
        await super().startup(sockets)
        address, port = sockets[0].getsockname()[:2]
        announce(address, port, self._settings, self._service.can_chat)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """The port stays open while the running requests finish, so that /ready can fail."""
        self._draining = True
        grace, running = self._settings.shutdown_timeout, set(self.server_state.tasks)
        log.info("Stopping. Running requests (%d) get up to %d s.", len(running), grace)
        deadline = time.monotonic() + grace
        aborting = asyncio.create_task(self._abort_after(grace))
        while running & self.server_state.tasks and not (aborting.done() or self.force_exit):
            await asyncio.sleep(0.05)
        if self.force_exit:
            await self._service.abort_requests()
        # Uvicorn closes the port, and waits for the requests that came in the meantime.
        left = max(0, round(deadline - time.monotonic()))
        self.config.timeout_graceful_shutdown = left + SEND_ERROR_SECONDS
        await super().shutdown(sockets)
        aborting.cancel()
        await self._service.abort_requests()
        await self._service.pipeline.grammars.aclose()

    async def _abort_after(self, seconds: float) -> None:
        await asyncio.sleep(seconds)
        await self._service.abort_requests()
