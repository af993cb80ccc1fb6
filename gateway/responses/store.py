"""Stores responses in this process or in Redis. Each expires, and belongs to one API key."""

import hashlib
import json
from collections.abc import Sequence
from functools import partial
from typing import Any

from endstop.contract.errors import Unavailable
from endstop.gateway.options import GatewayOptions
from endstop.gateway.protocol.offloading import hold_bytes, offload, request_bytes
from endstop.gateway.protocol.reply_bodies import Json
from endstop.gateway.responses.shares import INPUT, PREFIX, MemoryStorage, Shares, Storage, cost

FORMAT_VERSION = 1
"""An entry is the JSON {"version": 1, "value": ...}. Later releases must still read it.

A streamed response's entry also has `stream`, with what its events need beyond the response.
"""


class ResponseStore:
    """Each response is stored with its whole input, so that it depends on no earlier response.

    `owner` is the caller's API key.
    """

    def __init__(self, options: GatewayOptions) -> None:
        self.shares = Shares(options)
        self._storage: Storage
        if options.redis:
            # The client takes a quarter of a second to import, and most servers don't need it.
            from endstop.gateway.responses.redis_storage import RedisStorage

            self._storage = RedisStorage(options.redis, self.shares)
        else:
            self._storage = MemoryStorage(self.shares)

    async def put(
        self, owner: bytes, response: Json, items: list[Json], stream: Json | None = None
    ) -> bool:
        """Return whether the response was stored. The reply is sent either way."""
        entries = await offload(lambda: (_encode(response, stream), _encode_items(items)))
        if sum(map(cost, entries)) > self.shares.bytes_each:
            return False
        share, key = self.shares.of(owner), _key(owner, response["id"])
        try:
            return await self._storage.put(share, key, *entries)
        except Unavailable:
            return False

    async def responses(self, owner: bytes, ids: Sequence[str]) -> list[Json | None]:
        entries = await self._read([_key(owner, each) for each in ids])
        return [entry["value"] if entry else None for entry in entries]

    async def with_stream(self, owner: bytes, response_id: str) -> tuple[Json, Json] | None:
        """The response, and the `stream` that it was stored with, which may be empty."""
        [entry] = await self._read([_key(owner, response_id)])
        return (entry["value"], entry.get("stream", {})) if entry else None

    async def conversation(self, owner: bytes, response_id: str) -> list[Json] | None:
        """The response's input, and then its output."""
        key = _key(owner, response_id)
        given, response = await self._read([key + INPUT, key])
        return [*given["value"], *response["value"]["output"]] if given and response else None

    async def input_of(self, owner: bytes, response_id: str) -> list[Json] | None:
        [entry] = await self._read([_key(owner, response_id) + INPUT])
        return entry["value"] if entry else None

    async def delete(self, owner: bytes, response_id: str) -> bool:
        return await self._storage.delete(_key(owner, response_id))

    async def _read(self, keys: Sequence[str]) -> list[Json | None]:
        found = await self._storage.get(keys)
        # An input with images may be far larger than the request that names it.
        hold_bytes.get()(size := sum(map(len, filter(None, found))))
        request_bytes.set(request_bytes.get() + size)
        # The hook changes nothing, but lets the parser release the GIL.
        parse = partial(json.loads, object_hook=lambda fields: fields)
        entries = await offload(lambda: [parse(each) if each else None for each in found])
        if any(entry and entry["version"] > FORMAT_VERSION for entry in entries):
            raise Unavailable(
                "A later release stored this response. Retry once the upgrade is over."
            )
        return entries


def _key(owner: bytes, response_id: str) -> str:
    """The key is a hash, so that neither the API key nor the caller's id appears in Redis."""
    named = hashlib.sha256(owner).digest() + response_id.encode(errors="replace")
    return PREFIX + hashlib.sha256(named).hexdigest()


def _encode(value: Any, stream: Json | None = None) -> bytes:
    fields = {"version": FORMAT_VERSION, "value": value} | ({"stream": stream} if stream else {})
    return json.dumps(fields, ensure_ascii=False, separators=(",", ":")).encode()


def _encode_items(items: list[Json]) -> bytes:
    """The same as `_encode`, but it holds the GIL for only one item at a time."""
    texts = (json.dumps(item, ensure_ascii=False, separators=(",", ":")).encode() for item in items)
    return b"".join((_encode([]).removesuffix(b"]}"), b",".join(texts), b"]}"))
