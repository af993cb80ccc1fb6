"""Stored responses: in this process or in Redis, bounded, for a set time and for one key alone."""

import asyncio
import hashlib
import json
import logging
import time
from collections import OrderedDict
from collections.abc import Awaitable, Mapping, Sequence
from typing import Any, Protocol, TypeVar

from endstop.contract.errors import Unavailable
from endstop.gateway.options import GatewayOptions

log = logging.getLogger("endstop")

T = TypeVar("T")
Json = dict[str, Any]

FORMAT_VERSION = 1
"""An entry is the JSON {"version": 1, "value": ...}. Later releases must still read it."""
PREFIX = "endstop:response:"
_INDEX = "endstop:responses"
_REDIS_SECONDS = 2.0
_ENTRY_OVERHEAD_BYTES = 300


class _Entries(Protocol):
    async def get(self, keys: Sequence[str]) -> list[bytes | None]: ...

    async def put(self, entries: Mapping[str, bytes]) -> None: ...

    async def delete(self, keys: Sequence[str]) -> bool:
        """Return whether any was there."""


class ResponseStore:
    """A response and its whole input are an entry each, so that no other response is needed."""

    def __init__(self, options: GatewayOptions) -> None:
        self._entries: _Entries = _InRedis(options) if options.redis else _InMemory(options)
        self._max_bytes = options.stored_response_bytes

    async def put(self, owner: bytes, response: Json, items: list[Json]) -> bool:
        """Return whether it was stored. The reply is still sent if it wasn't."""
        key = _key(owner, response["id"])
        entries = {f"{key}:input": _encode(items), key: _encode(response)}
        if sum(len(entry) + _ENTRY_OVERHEAD_BYTES for entry in entries.values()) > self._max_bytes:
            return False
        try:
            await self._entries.put(entries)
        except Unavailable:
            return False
        return True

    async def responses(self, owner: bytes, ids: Sequence[str]) -> list[Json | None]:
        return list(map(_decode, await self._entries.get([_key(owner, each) for each in ids])))

    async def conversation(self, owner: bytes, response_id: str) -> list[Json] | None:
        """The response's input, and then its output."""
        key = _key(owner, response_id)
        items, response = map(_decode, await self._entries.get([f"{key}:input", key]))
        return None if items is None or response is None else [*items, *response["output"]]

    async def delete(self, owner: bytes, response_id: str) -> bool:
        key = _key(owner, response_id)
        return await self._entries.delete([f"{key}:input", key])


def _key(owner: bytes, response_id: str) -> str:
    """Neither the API key nor a caller's id appears in it as text."""
    named = hashlib.sha256(owner).digest() + response_id.encode(errors="replace")
    return PREFIX + hashlib.sha256(named).hexdigest()


def _encode(value: Any) -> bytes:
    return json.dumps({"version": FORMAT_VERSION, "value": value}, ensure_ascii=False).encode()


def _decode(entry: bytes | None) -> Any:
    if entry is None:
        return None
    fields = json.loads(entry)
    if fields["version"] > FORMAT_VERSION:
        raise Unavailable("A later release stored this response. Retry once the upgrade is over.")
    return fields["value"]


class _InMemory:
    def __init__(self, options: GatewayOptions) -> None:
        self._options = options
        self._entries: OrderedDict[str, tuple[float, bytes]] = OrderedDict()
        self._size = 0

    async def get(self, keys: Sequence[str]) -> list[bytes | None]:
        self._trim()
        return [self._entries[key][1] if key in self._entries else None for key in keys]

    async def put(self, entries: Mapping[str, bytes]) -> None:
        for key, entry in entries.items():
            self._entries[key] = time.monotonic() + self._options.stored_response_ttl, entry
            self._size += len(entry) + _ENTRY_OVERHEAD_BYTES
        self._trim()

    async def delete(self, keys: Sequence[str]) -> bool:
        self._trim()
        found = [key for key in keys if key in self._entries]
        for key in found:
            self._drop(key)
        return bool(found)

    def _trim(self) -> None:
        while self._entries:
            oldest, (expires, _) = next(iter(self._entries.items()))
            if self._size <= self._options.stored_response_bytes and expires > time.monotonic():
                return
            self._drop(oldest)

    def _drop(self, key: str) -> None:
        self._size -= len(self._entries.pop(key)[1]) + _ENTRY_OVERHEAD_BYTES


class _InRedis:
    def __init__(self, options: GatewayOptions) -> None:
        # The client takes a quarter of a second to import, and most servers don't need it.
        from endstop.grammar_cache.store.redis import Ring, redis_client

        self._client = redis_client(str(options.redis))
        bounds = options.stored_response_ttl, options.stored_response_bytes
        self._ring = Ring(self._client, _INDEX, PREFIX, *bounds)
        self._failing = False

    async def get(self, keys: Sequence[str]) -> list[bytes | None]:
        return list(await self._run(self._client.mget(keys)))

    async def put(self, entries: Mapping[str, bytes]) -> None:
        for key, entry in entries.items():
            await self._run(self._ring.put(key, entry))

    async def delete(self, keys: Sequence[str]) -> bool:
        found = [await self._run(self._ring.delete(key)) for key in keys]
        return any(found)

    async def _run(self, command: Awaitable[T]) -> T:
        try:
            async with asyncio.timeout(_REDIS_SECONDS):
                result = await command
        except Exception as error:
            if not self._failing:
                log.warning(
                    "Redis failed (%s). Responses aren't stored.", str(error) or "no answer"
                )
            self._failing = True
            raise Unavailable("The store of responses can't be reached.") from None
        self._failing = False
        return result
