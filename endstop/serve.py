"""`endstop serve`: the gateway and the engine in one process."""

import asyncio
import gc
import logging
import signal
import socket
import time
from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import TYPE_CHECKING

import uvicorn

from contract.errors import StartupError
from contract.events import Event, Health, TokenSource
from contract.request import Request
from endstop.assembly import gateway_options, open_model, start_engine, start_grammars
from endstop.listening import KEEP_ALIVE_SECONDS, announce, listen
from endstop.setting_kinds import flag
from endstop.settings import ServeSettings

if TYPE_CHECKING:
    from fastapi import FastAPI

log = logging.getLogger("endstop")

LAST_WORDS_SECONDS = 2
"""How long requests that were cut off get to send their error."""


def serve(settings: ServeSettings) -> None:
    for name in ("replicas", "max_replicas", "gateways"):
        if (getattr(settings, name) or 1) > 1:
            raise StartupError(f"{flag(name)} above 1 needs --ray or --ray-address.")
    with listen(settings) as listener:
        server = _Server(settings)
        # Uvicorn puts these handlers back when it has stopped, and raises the signal again.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, server.handle_exit)
        server.run([listener])
    # Native libraries report what is still frozen at exit as leaks.
    gc.unfreeze()


@dataclass
class _Drainable:
    """A source that goes on working after it has said that it isn't ready."""

    source: TokenSource
    draining: bool = False

    def generate(self, request: Request) -> AsyncGenerator[Event, None]:
        return self.source.generate(request)

    async def health(self) -> Health:
        health = await self.source.health()
        return Health(health.alive, health.ready and not self.draining)


class _Server(uvicorn.Server):
    def __init__(self, settings: ServeSettings) -> None:
        self._settings = settings
        self._model = open_model(settings)
        self._grammars = start_grammars(settings, self._model)
        self._engine = start_engine(settings, self._model, self._grammars)
        self._source = _Drainable(self._engine)
        config = uvicorn.Config(
            self._app(),
            ws="none",
            log_config=None,
            access_log=False,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
        )
        super().__init__(config)

    def _app(self) -> "FastAPI":
        from gateway.app import create_app
        from gateway.ledger import Ledger
        from gateway.metrics import Metrics

        metrics, ledger = Metrics(), Ledger(self._settings.metrics_prefix)

        async def scrape() -> bytes:
            ledger.report_gateway("local", metrics.snapshot())
            ledger.report_worker("local", self._engine.stats())
            return ledger.render()

        model = self._model
        options = gateway_options(self._settings, model, self._engine.max_model_len)
        return create_app(
            options,
            model.tokenizer,
            model.vocabulary,
            self._source,
            self._grammars,
            metrics,
            scrape,
        )

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        assert sockets is not None
        await self._grammars.warm_up()
        # What survives this lives for good. Scanning it again would stall every stream.
        gc.collect()
        gc.freeze()
        gc.enable()
        await super().startup(sockets)
        address, port = sockets[0].getsockname()[:2]
        announce(address, port, self._settings, self._model)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """The port stays open while the running requests finish, so that /ready can say no."""
        self._source.draining = True
        grace, running = self._settings.shutdown_timeout, set(self.server_state.tasks)
        log.info("Stopping. Running requests (%d) get up to %d s.", len(running), grace)
        deadline = time.monotonic() + grace
        cut_off = asyncio.create_task(self._stop_engine_after(grace))
        while running & self.server_state.tasks and not (cut_off.done() or self.force_exit):
            await asyncio.sleep(0.05)
        if self.force_exit:
            await self._stop_engine_after(0)
        # Uvicorn closes the port, and waits for the requests that came in the meantime.
        left = max(0, round(deadline - time.monotonic()))
        self.config.timeout_graceful_shutdown = left + LAST_WORDS_SECONDS
        await super().shutdown(sockets)
        cut_off.cancel()
        await self._stop_engine_after(0)
        await self._grammars.aclose()

    async def _stop_engine_after(self, seconds: float) -> None:
        """Its unfinished requests end with an error, which beats a dropped connection."""
        await asyncio.sleep(seconds)
        await asyncio.to_thread(self._engine.close)
