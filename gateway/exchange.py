"""One HTTP request and its response, straight on ASGI: limits, errors, streams and hang-ups."""

import asyncio
import logging
import re
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass

import orjson
from starlette.types import Receive, Scope, Send

from contract.errors import EndstopError, Overloaded, TooLarge
from gateway.reply_shapes import ErrorReply

logger = logging.getLogger(__name__)

KEEP_ALIVE_SECONDS = 2.0

_REQUEST_ID = re.compile(rb"[\x21-\x7e]{1,128}")
_KEEP_ALIVE = b": keep-alive\n\n"
_DONE = b"data: [DONE]\n\n"
_STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",
}


class Exchange:
    def __init__(self, scope: Scope, send: Send, body: bytes) -> None:
        self.body = body
        self.path_params: dict[str, str] = scope["path_params"]
        self.headers = {"x-request-id": request_id(scope)}
        self._send = send
        self._streaming = False
        self._keeps_alive = False

    async def send_json(self, value: object, status: int = 200) -> None:
        await self.send_encoded(orjson.dumps(value), status)

    async def send_encoded(self, body: bytes, status: int = 200) -> None:
        headers = {"content-type": "application/json", "content-length": str(len(body))}
        await self._start(status, headers)
        await self._write(body, more=False)

    async def send_events(self, events: AsyncIterator[object], held: bool) -> None:
        """A held stream gets comments while it is silent, so that no proxy gives up on it."""
        await self._start(200, _STREAM_HEADERS)
        self._streaming, self._keeps_alive = True, held
        await self.keep_alive()
        send = self._send
        async for event in events:
            data = b"data: %b\n\n" % orjson.dumps(event)
            await send({"type": "http.response.body", "body": data, "more_body": True})
        await self._write(_DONE, more=False)

    async def send_error(self, error: EndstopError) -> None:
        if self._streaming:
            event = b"data: %b\n\n" % orjson.dumps(error_reply(error))
            await self._write(event + _DONE, more=False)
            return
        if isinstance(error, Overloaded):
            self.headers["retry-after"] = "1"
        await self.send_json(error_reply(error), error.status)

    async def keep_alive(self) -> None:
        if self._keeps_alive:
            await self._write(_KEEP_ALIVE, more=True)

    async def _start(self, status: int, headers: dict[str, str]) -> None:
        raw = [(name.encode(), value.encode()) for name, value in (self.headers | headers).items()]
        await self._send({"type": "http.response.start", "status": status, "headers": raw})

    async def _write(self, body: bytes, more: bool) -> None:
        self._keeps_alive &= more
        await self._send({"type": "http.response.body", "body": body, "more_body": more})


Handler = Callable[[Exchange], Awaitable[None]]


@dataclass(frozen=True)
class Endpoint:
    """An ASGI app that runs a handler for as long as its client is there."""

    handler: Handler
    max_body_bytes: int

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            body = await self._read(scope, receive)
        except TooLarge as error:
            await Exchange(scope, send, b"").send_error(error)
            return
        if body is None:
            return
        exchange = Exchange(scope, send, body)
        # With the body read, the only message still to come says that the exchange is over.
        work, hang_up = (
            asyncio.create_task(self._answer(exchange)),
            asyncio.ensure_future(receive()),
        )
        try:
            while not (work.done() or hang_up.done()):
                done, _ = await asyncio.wait(
                    (work, hang_up), timeout=KEEP_ALIVE_SECONDS, return_when=asyncio.FIRST_COMPLETED
                )
                if not done:
                    await exchange.keep_alive()
        finally:
            hang_up.cancel()
            if work.cancel():
                await asyncio.wait((work,))

    async def _read(self, scope: Scope, receive: Receive) -> bytes | None:
        """The body, or None if the client left first."""
        declared = int(_header(scope, b"content-length") or 0)
        body = bytearray()
        while max(declared, len(body)) <= self.max_body_bytes:
            message = await receive()
            if message["type"] == "http.disconnect":
                return None
            body += message.get("body", b"")
            if not message.get("more_body") and len(body) <= self.max_body_bytes:
                return bytes(body)
        raise TooLarge(f"The request body is over the limit of {self.max_body_bytes} bytes.")

    async def _answer(self, exchange: Exchange) -> None:
        try:
            await self.handler(exchange)
        except EndstopError as error:
            await exchange.send_error(error)
        except Exception:
            name = exchange.headers["x-request-id"]
            logger.exception("Request %s failed", name)
            await exchange.send_error(
                EndstopError(f"The server failed. Its log has the cause, under {name}.")
            )


def error_reply(error: EndstopError) -> ErrorReply:
    return {
        "error": {
            "message": error.message,
            "type": error.type,
            "param": error.param,
            "code": error.code,
        }
    }


def request_id(scope: Scope) -> str:
    """The caller's own, if it is fit for a header and a log line."""
    given = _header(scope, b"x-request-id")
    return given.decode() if _REQUEST_ID.fullmatch(given) else secrets.token_hex(16)


def _header(scope: Scope, wanted: bytes) -> bytes:
    return next((value for name, value in scope["headers"] if name == wanted), b"")
