"""One HTTP request and its response. This uses raw ASGI, since any layer adds to a chunk's cost."""

import asyncio
import re
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import NamedTuple

from starlette.types import Scope, Send

from endstop.contract.errors import EndstopError
from endstop.gateway.http.api_dialects import OPENAI, ApiDialect, header
from endstop.gateway.http.encoding import dumps, pieces_of
from endstop.gateway.metrics.tracing import SpanNotes
from endstop.gateway.metrics.usage import UsageCounter
from endstop.gateway.protocol.callers import ANYONE, Caller
from endstop.gateway.protocol.offloading import LARGE_BYTES, offload
from endstop.gateway.protocol.reply_bodies import Json
from endstop.grammar_cache.cache import Prepared

_REQUEST_ID = re.compile(rb"[\x21-\x7e]{1,128}")
_KEEP_ALIVE = b": keep-alive\n\n"
_EVENT = b"data: %b\n\n"
_STREAM_HEADERS = {
    "content-type": "text/event-stream; charset=utf-8",
    "cache-control": "no-cache",
    "x-accel-buffering": "no",
}
_ERROR_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}
# The server buffers all of a write, so a large body is sent in pieces to get backpressure.
_PIECE_BYTES = 256 * 1024
_BYTES_A_SECOND = 50e6
"""Paces large writes, which never yield to the event loop if the reader is fast or Ray's proxy."""

ErrorChunks = Callable[[EndstopError], Awaitable[list[Json]]]

# The keys under which the middleware leaves its findings in an ASGI scope.
DIALECT, CALLER, KEY_HOLDER = "endstop.dialect", "endstop.caller", "endstop.key_holder"


class KeyHolder(NamedTuple):
    name: str
    share: str
    """The group that `max_requests_per_key` limits. Keys with the same name are one group."""


class Exchange:
    def __init__(self, scope: Scope, send: Send) -> None:
        self.scope = scope
        self.arrived = time.monotonic()
        # The caller's own id is kept if it is fit for a header and a log line.
        given = header(scope, b"x-request-id")
        self.id = given.decode() if _REQUEST_ID.fullmatch(given) else secrets.token_hex(16)
        self.dialect: ApiDialect = scope.get(DIALECT, OPENAI)
        self.headers = dict.fromkeys(self.dialect.id_headers, self.id)
        self.caller: Caller = scope.get(CALLER, ANYONE)
        self.holder: KeyHolder | None = scope.get(KEY_HOLDER)
        self.span = SpanNotes()
        self.body = b""
        self.grammar: Prepared | None = None
        self.usage: UsageCounter | None = None
        self.error: EndstopError | None = None
        self.status: int | None = None
        """The HTTP status that was sent. A stream may later end in an error with another status."""
        self.streaming = False
        self.complete = False
        self.sent_bytes = 0
        self.writing_since: float | None = None
        """When the current write began. A write waits only if the client isn't reading."""
        self._send = send
        self._held = False
        self._error_chunks: ErrorChunks | None = None

    @property
    def api_key(self) -> bytes:
        return self.dialect.read_key(self.scope)

    async def send_json(self, value: object, status: int = 200, in_pieces: bool = False) -> None:
        """Set `in_pieces` for a value that may be very large."""
        pieces = await _encode_in_pieces(value) if in_pieces else [dumps(value)]
        await self.send(pieces, "application/json", status)

    async def send(self, pieces: list[bytes], media_type: str, status: int = 200) -> None:
        size, unsent = sum(map(len, pieces)), bytearray()
        await self._start(status, {"content-type": media_type, "content-length": str(size)})
        for piece in pieces:
            if len(unsent) >= _PIECE_BYTES:
                await self._write(bytes(unsent), more=True)
                unsent.clear()
            unsent += piece
        await self._write(bytes(unsent), more=False)

    async def send_events(
        self,
        events: AsyncIterator[Json],
        held: bool = False,
        in_pieces: bool = False,
        error_chunks: ErrorChunks | None = None,
    ) -> None:
        """A `held` stream is kept alive. `error_chunks` ends a stream that fails."""
        await self._start(200, _STREAM_HEADERS)
        self.streaming, self._held, self._error_chunks = True, held, error_chunks
        if not self.dialect.ping:  # A ping is an event, and so mustn't come before the first one.
            await self.keep_alive()
        named = self.dialect.named_events
        async for event in events:
            data = b"".join(await _encode_in_pieces(event)) if in_pieces else dumps(event)
            await self._write(_named(event, data) if named else _EVENT % data, more=True)
        await self._end_stream([])

    async def send_error(self, error: EndstopError) -> None:
        self.error, body = error, self.dialect.error_body(error, self.id)
        if self.streaming:
            last = await self._error_chunks(error) if self._error_chunks else [body]
            await self._end_stream(last)
        else:
            self.headers |= _ERROR_HEADERS.get(error.status, {})
            await self.send_json(body, error.status)

    async def keep_alive(self) -> None:
        """Send a comment or a ping on a held stream, so that no proxy closes it as idle."""
        if self._held and not self.complete and self.writing_since is None:
            ping = self.dialect.ping
            await self._write(_named(ping, dumps(ping)) if ping else _KEEP_ALIVE, more=True)

    async def _end_stream(self, events: list[Json]) -> None:
        if self.dialect.named_events:
            last = [_named(event, dumps(event)) for event in events]
        else:
            last = [_EVENT % data for data in (*map(dumps, events), b"[DONE]")]
        await self._write(b"".join(last), more=False)

    async def _start(self, status: int, headers: dict[str, str]) -> None:
        if self.grammar:
            self.headers["x-endstop-backend"] = self.grammar.plan.backend
            self.headers["x-endstop-grammar-cache"] = self.grammar.source
        raw = [(name.encode(), value.encode()) for name, value in (self.headers | headers).items()]
        self.status, self.writing_since = status, time.monotonic()
        await self._send({"type": "http.response.start", "status": status, "headers": raw})
        self.writing_since = None

    async def _write(self, body: bytes, more: bool) -> None:
        if (size := len(body)) > _PIECE_BYTES:
            for start in range(0, size, _PIECE_BYTES):
                end = start + _PIECE_BYTES
                await self._write(body[start:end], more or end < size)
            return
        self.writing_since = time.monotonic()
        await self._send({"type": "http.response.body", "body": body, "more_body": more})
        self.sent_bytes += size
        if more and size >= LARGE_BYTES:
            await asyncio.sleep(size / _BYTES_A_SECOND)
        self.writing_since = None
        self.complete = not more


Handler = Callable[[Exchange], Awaitable[None]]


def _named(event: Json, data: bytes) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (event.get("type", "error").encode(), data)


async def _encode_in_pieces(value: object) -> list[bytes]:
    return await offload(lambda: list(pieces_of(value)), LARGE_BYTES)
