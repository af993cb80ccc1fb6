"""Each API key's share of the stored responses, and the storage in this process."""

import hashlib
import time
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Sequence
from typing import Protocol

from endstop.gateway.options import GatewayOptions

PREFIX = "endstop:response:"
INPUT = ":input"
"""The key of a response's input is the response's key with this suffix."""
ENTRY_OVERHEAD_BYTES = 512
"""An upper bound on the memory for an entry's key, in Redis's own tables and in our index."""
STRING_HEADER_BYTES = 10


def cost(entry: bytes) -> int:
    """The memory that Redis needs for an entry. Its allocator has four sizes in each doubling."""
    size = len(entry) + STRING_HEADER_BYTES
    step = max(16, 1 << (size.bit_length() - 3))
    return -(-size // step) * step + ENTRY_OVERHEAD_BYTES


class Shares:
    """The budget is divided equally among the server's API keys.

    A server with no keys can't tell its callers apart, so they have one share between them.
    """

    def __init__(self, options: GatewayOptions) -> None:
        named = (pair.partition("=")[2] for pair in options.named_api_key)
        self.names = {_name(key.encode()) for key in (*options.api_key, *named) or ("",)}
        self.seconds = options.stored_response_ttl
        self.bytes_in_all = options.stored_response_bytes
        self.bytes_each = self.bytes_in_all // len(self.names)

    def of(self, owner: bytes) -> str:
        return name if (name := _name(owner)) in self.names else _name(b"")


def _name(api_key: bytes) -> str:
    return hashlib.sha256(b"share" + api_key).hexdigest()[:16]


class Storage(Protocol):
    async def get(self, keys: Sequence[str]) -> list[bytes | None]: ...

    async def put(self, share: str, key: str, response: bytes, given: bytes) -> bool:
        """Store a response and its input, evicting the share's oldest. Both must fit in a share."""

    async def delete(self, key: str) -> bool:
        """Delete a response and its input. Return whether they were there."""


class MemoryStorage:
    def __init__(self, shares: Shares) -> None:
        self._shares = shares
        self._entries: dict[str, bytes] = {}
        self._expiries = defaultdict[str, OrderedDict[str, float]](OrderedDict)
        """When each response expires, keyed by share and then by response, oldest first."""
        self._used = Counter[str]()

    async def get(self, keys: Sequence[str]) -> list[bytes | None]:
        self._expire()
        return [self._entries.get(key) for key in keys]

    async def put(self, share: str, key: str, response: bytes, given: bytes) -> bool:
        await self.delete(key)
        size = cost(response) + cost(given)
        while self._used[share] + size > self._shares.bytes_each:
            self._drop(share, next(iter(self._expiries[share])))
        self._entries |= {key: response, key + INPUT: given}
        self._expiries[share][key] = time.monotonic() + self._shares.seconds
        self._used[share] += size
        return True

    async def delete(self, key: str) -> bool:
        self._expire()
        share = next((share for share, held in self._expiries.items() if key in held), None)
        if share:
            self._drop(share, key)
        return share is not None

    def _expire(self) -> None:
        now = time.monotonic()
        for share, held in self._expiries.items():
            while held and held[oldest := next(iter(held))] <= now:
                self._drop(share, oldest)

    def _drop(self, share: str, key: str) -> None:
        del self._expiries[share][key]
        self._used[share] -= cost(self._entries.pop(key)) + cost(self._entries.pop(key + INPUT))
