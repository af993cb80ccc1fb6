"""The HTTP client of one upstream."""

import asyncio
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from typing import Any

import aiohttp
from yarl import URL

from endstop.contract.errors import BadGateway, TimedOut, Unavailable
from endstop.gateway.metrics.tracing import traceparent
from endstop.gateway.upstream.client.chunks import ChunkStream, EventStream
from endstop.gateway.upstream.client.errors import error_for, translate_errors

_RETRIES = 2
_LONGEST_ERROR = 65_536


class Client:
    """Requests go only to the given URL. Proxy variables and redirects are ignored."""

    def __init__(self, url: str, key: str | None, timeout: float) -> None:
        self.timeout = timeout
        self._base = base = URL(url.rstrip("/").removesuffix("/v1"))
        self.name = f"{base.host_port_subcomponent}{base.raw_path.rstrip('/')}"
        self.token_at = 0.0
        """When the upstream last generated a token for any request, by the event loop's clock."""
        self._headers = {"Authorization": f"Bearer {key}"} if key and not base.user else {}

    @cached_property
    def _session(self) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            # vLLM and llama.cpp close an idle connection after 5 s, so we close ours sooner.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=3),
            headers=self._headers,
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(sock_connect=5),
        )

    async def aclose(self) -> None:
        await self._session.close()

    async def call(self, path: str, body: dict[str, Any] | None, seconds: float) -> Any:
        with self._without_address(), translate_errors():
            async with asyncio.timeout(seconds), await self._send(path, body) as response:
                await _check(response)
                return json.loads(await response.read())

    async def stream(self, path: str, body: dict[str, Any]) -> ChunkStream:
        """Stream a reply. Raises `TimedOut` if any token takes longer than `timeout` to come.

        Comments and empty events don't restart that timer, and the consumer's time isn't counted.
        """
        clock, seconds = asyncio.get_running_loop().time, self.timeout
        with self._without_address(), translate_errors():
            async with asyncio.timeout(seconds):
                response = await self._send(path, body)
            async with response:
                async with asyncio.timeout(seconds):
                    await _check(response)
                if response.content_type != "text/event-stream":
                    raise BadGateway("The upstream's reply isn't a stream of events.")
                deadline, generated, events = clock() + seconds, 0, EventStream()
                while True:
                    async with asyncio.timeout_at(deadline):
                        data = await response.content.readany()
                    if not data:
                        return
                    for chunk in events.feed(data):
                        yield chunk
                        before = generated
                        generated = chunk.usage.completion if chunk.usage else generated
                        if chunk.text or chunk.reasoning or generated > before:
                            self.token_at = clock()
                            deadline = self.token_at + seconds

    @contextmanager
    def _without_address(self) -> Iterator[None]:
        """Redact the upstream's address from errors, where it or a proxy may have put it.

        A 4xx is left alone. It quotes the caller, who could test guesses by what gets redacted.
        """
        try:
            yield
        except (BadGateway, Unavailable, TimedOut) as error:
            host = re.escape(self._base.host_subcomponent or "")
            # A host such as `model` is also a word, so without a port it must look like a host.
            port = r"(:\d+)?" if "." in host or ":" in host else r":\d+"
            error.message = re.sub(rf"(?<![\w.-]){host}{port}(?!\w)", "UPSTREAM", error.message)
            raise

    async def _send(self, path: str, body: dict[str, Any] | None) -> aiohttp.ClientResponse:
        method, url = "GET" if body is None else "POST", self._base / path
        headers = {"traceparent": parent} if (parent := traceparent.get()) else {}
        send = partial(
            self._session.request, method, url, json=body, headers=headers, allow_redirects=False
        )
        # llama.cpp closes a connection after a stream without saying so, and we may have reused it.
        for _ in range(_RETRIES):
            with suppress(aiohttp.ServerDisconnectedError, aiohttp.ClientOSError):
                return await send()
        return await send()


async def _check(response: aiohttp.ClientResponse) -> None:
    if response.status == 200:
        return
    body, fields = b"", None
    async for part in response.content.iter_any():
        if len(body := body + part) > _LONGEST_ERROR:
            break
    with suppress(ValueError):
        fields = json.loads(body)
    raise error_for(response.status, fields)
