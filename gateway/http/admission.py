"""Admission control: limits on requests and bodies, and cancelling when a client leaves."""

import asyncio
import logging
import time
from asyncio import FIRST_COMPLETED
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass

from starlette.types import ASGIApp, Receive, Scope, Send

from endstop.contract.errors import BadRequest, EndstopError, Overloaded, TooLarge
from endstop.gateway.generate.merging import stop
from endstop.gateway.http.access_log import log_request, server_span
from endstop.gateway.http.api_dialects import header
from endstop.gateway.http.exchange import Exchange, Handler
from endstop.gateway.http.key_shares import KeyShares
from endstop.gateway.http.routes import Route
from endstop.gateway.metrics.families import Metrics
from endstop.gateway.options import GatewayOptions
from endstop.gateway.protocol.callers import caller
from endstop.gateway.protocol.offloading import hold_bytes

# The JSON log shows this name, so it must stay the same wherever the module is.
log = logging.getLogger("gateway.admission")

TICK_SECONDS = 2.0
"""How often a held stream gets a keep-alive comment, and a client is checked for a stall."""
BODIES_IN_MEMORY = 32
"""All requests in flight may together hold this many times the largest body."""


class TooSlow(BadRequest):
    status = 408


class Admission:
    def __init__(self, options: GatewayOptions, metrics: Metrics, shares: KeyShares) -> None:
        self._options = options
        self._shares = shares
        self.metrics = metrics
        self._held_bytes = 0

    async def answer(self, route: Route, exchange: Exchange, receive: Receive) -> None:
        """Only a request with a body takes a slot, so probes pass under any load."""
        with ExitStack() as held:
            try:
                if route.body:
                    await self._take_slot(exchange, held)
                    if not await self._read(exchange, receive, held):
                        return
            except EndstopError as error:
                await exchange.send_error(error)
                return
            work = asyncio.create_task(_run(route.handler, exchange))
            disconnect = asyncio.create_task(_wait_for_disconnect(receive))
            try:
                with suppress(TimeoutError):
                    await self._watch(exchange, work, disconnect)
            finally:
                await stop((work, disconnect))

    async def _take_slot(self, exchange: Exchange, held: ExitStack) -> None:
        limit = self._options.max_concurrent_requests
        if self.metrics.in_flight >= limit:
            raise Overloaded(f"The server already has {limit} requests in flight. Retry later.")
        self.metrics.in_flight += 1
        held.callback(self._release_slot)
        if exchange.holder:
            await self._shares.take(exchange.holder.share, held)

    def _release_slot(self) -> None:
        self.metrics.in_flight -= 1

    async def _read(self, exchange: Exchange, receive: Receive, held: ExitStack) -> bool:
        """Read the request body into `exchange`. Returns False if the client left first."""
        limit, seconds = self._options.max_body_bytes, self._options.client_timeout
        declared = int(header(exchange.scope, b"content-length") or 0)
        body, more, own = bytearray(), True, 0

        def hold(size: int) -> None:
            nonlocal own
            own, self._held_bytes = own + size, self._held_bytes + size
            if self._held_bytes > BODIES_IN_MEMORY * limit:
                raise Overloaded("The server holds too many large requests. Retry later.")

        @held.callback
        def release() -> None:
            self._held_bytes -= own

        held.callback(hold_bytes.reset, hold_bytes.set(hold))
        try:
            async with asyncio.timeout(seconds):
                while True:
                    if max(declared, len(body)) > limit:
                        raise TooLarge(f"The request body is over the limit of {limit} bytes.")
                    hold(len(body) - own)
                    if not more:
                        break
                    message = await receive()
                    if message["type"] == "http.disconnect":
                        return False
                    body += message.get("body", b"")
                    more = message.get("more_body", False)
        except TimeoutError:
            raise TooSlow(f"The request body didn't arrive within {seconds:g} s.") from None
        exchange.body = bytes(body)
        return True

    async def _watch(self, exchange: Exchange, *ends: asyncio.Task[None]) -> None:
        """Wait for the first of `ends`. Raises `TimeoutError` if the client stops reading."""
        seconds = self._options.client_timeout
        while True:
            done, _ = await asyncio.wait(ends, timeout=TICK_SECONDS, return_when=FIRST_COMPLETED)
            if done:
                return
            if exchange.writing_since and time.monotonic() - exchange.writing_since > seconds:
                raise TimeoutError
            async with asyncio.timeout(seconds):
                await exchange.keep_alive()

    async def refuse(self, exchange: Exchange, error: EndstopError) -> None:
        """Answer a request that reached no route."""
        with server_span(exchange, None):
            await exchange.send_error(error)
            log_request(exchange, "other", self.metrics)


@dataclass(frozen=True)
class Guard:
    """ASGI middleware that runs `checks` in order. A check refuses a request by raising."""

    app: ASGIApp
    admission: Admission
    checks: Sequence[Callable[[Scope], None]]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            for check in self.checks if scope["type"] == "http" else ():
                check(scope)
        except EndstopError as error:
            await self.admission.refuse(Exchange(scope, send), error)
        else:
            await self.app(scope, receive, send)


@dataclass(frozen=True)
class Endpoint:
    """One route, as an ASGI app."""

    admission: Admission
    route: Route

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange, route = Exchange(scope, send), self.route
        with ExitStack() as stack:
            stack.callback(caller.reset, caller.set(exchange.caller))
            if not route.probe:
                stack.enter_context(server_span(exchange, route.name))
            stack.callback(log_request, exchange, route.name, self.admission.metrics, route.probe)
            await self.admission.answer(route, exchange, receive)


async def _run(handler: Handler, exchange: Exchange) -> None:
    try:
        await handler(exchange)
    except EndstopError as error:
        await exchange.send_error(error)
    except Exception:
        log.exception("Request %s failed", exchange.id)
        cause = f"The server failed. Its log has the cause, under request id {exchange.id}."
        await exchange.send_error(EndstopError(cause))


async def _wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
