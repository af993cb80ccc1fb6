"""Sends a job's requests to a server. A row never fails because the server is down.

The client is aiohttp, since httpx's connection pool takes 20 times the CPU time at 64 connections.
"""

import asyncio
import json
from contextlib import suppress
from typing import Any

import aiohttp
from yarl import URL

from endstop.batch.answers import Answer
from endstop.contract.errors import EndstopError, StartupError, Unavailable

DEFAULT_CONCURRENCY = 64
DOWNTIME_SECONDS = 20
"""How long a server may stay silent, or not ready, before the job stops."""
_ATTEMPTS = 3
_PAUSE_SECONDS = 1


class KeyRefused(EndstopError):
    """The server answered 401 or 403."""


class RemoteModel:
    def __init__(self, url: str, api_key: str | None, concurrency: int | None) -> None:
        self.concurrency = concurrency or DEFAULT_CONCURRENCY
        self._root = url.rstrip("/").removesuffix("/v1")
        self._has_version = False
        """True if the URL ends in another name for /v1, such as /v1beta/openai."""
        self._name = f"The server at {URL(url).with_user(None)}"
        self._answered = asyncio.Event()
        self._in_flight = asyncio.Semaphore(self.concurrency)
        self._session = aiohttp.ClientSession(
            headers={"authorization": f"Bearer {api_key}"} if api_key else {},
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(),
        )

    async def models(self) -> dict[str, dict[str, Any]]:
        """Returns the server's model cards by name."""
        answer = await self.ask_once("/v1/models")
        if answer.status == 404 and (bare := await self.ask_once("/models")).status == 200:
            self._has_version, answer = True, bare
        try:
            return {str(each["id"]): each for each in answer.body["data"]}
        except (KeyError, TypeError):
            raise StartupError(f"{self._name} lists no models: status {answer.status}.") from None

    async def served_name(self, wanted: str | None) -> str:
        """Returns `wanted` if the server has it, or by default the server's first model."""
        names = list(await self.models())
        if not names or wanted not in (None, *names):
            raise StartupError(f"--model: the server has only {', '.join(names) or 'none'}.")
        return wanted or names[0]

    async def is_endstop(self) -> bool:
        """Only Endstop and its sidecar report on a constraint."""
        try:
            status, report = await self.ask_once("/v1/grammars", {"guided_regex": "a"})
        except KeyRefused:  # A proxy may forbid the routes that it doesn't know.
            return False
        if status in (429, 503):
            raise StartupError(f"{self._name} isn't ready: status {status}.")
        return status == 200 and "keywords" in report

    async def ask_once(self, route: str, body: dict[str, Any] | None = None) -> Answer:
        try:
            async with asyncio.timeout(DOWNTIME_SECONDS):
                return await self._send(route, body)
        except (aiohttp.ClientError, TimeoutError) as error:
            raise StartupError(f"{self._name} doesn't answer. {error}") from None

    async def answer(self, route: str, body: dict[str, Any]) -> Answer:
        failures = 0
        while True:
            try:
                async with self._in_flight:
                    answer = await self._send(route, body)
            except aiohttp.ClientError as error:
                answer = Answer.of(Unavailable(f"The connection failed: {error}"))
            if answer.status < 500 and answer.status not in (408, 429):
                return answer
            if answer.body["error"].get("code") == "insufficient_quota":
                # OpenAI gives this a 429, but waiting doesn't help.
                raise Unavailable(f"{self._name} says that the key's quota is used up.")
            # A failure counts against the row only once the server has answered /ready again.
            await asyncio.sleep(_PAUSE_SECONDS)
            self._answered.clear()
            await self._answered.wait()
            if (failures := failures + (answer.status != 429)) == _ATTEMPTS:
                return answer

    async def watch(self) -> None:
        """Polls /ready, and raises once the server has been down for too long."""
        try:
            async with asyncio.timeout(DOWNTIME_SECONDS) as deadline:
                while True:
                    with suppress(aiohttp.ClientError):
                        if (await self._send("/ready", None)).status < 500:
                            self._answered.set()
                            now = asyncio.get_running_loop().time()
                            deadline.reschedule(now + DOWNTIME_SECONDS)
                    await asyncio.sleep(_PAUSE_SECONDS)
        except TimeoutError:
            raise Unavailable(f"{self._name} has been down for {DOWNTIME_SECONDS} s.") from None

    async def aclose(self) -> None:
        await self._session.close()

    async def _send(self, route: str, body: dict[str, Any] | None) -> Answer:
        method = "GET" if body is None else "POST"
        url = self._root + (route.removeprefix("/v1") if self._has_version else route)
        async with self._session.request(method, url, json=body) as response:
            status, data = response.status, await response.read()
        if status in (401, 403) and route != "/ready":
            raise KeyRefused(f"{self._name} refuses the key. Give the right --api-key.")
        with suppress(ValueError):
            # A proxy's error may be any JSON, or none.
            match json.loads(data):
                case dict(reply) if status == 200 or isinstance(reply.get("error"), dict):
                    return Answer(status, reply)
        error = EndstopError(f"Status {status}: {data[:200].decode(errors='replace')}")
        return Answer(502 if status == 200 else status, {"error": error.as_json()})
