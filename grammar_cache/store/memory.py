"""The in-process cache of grammars, and of the errors for recently refused constraints."""

import copy
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from time import monotonic
from typing import Generic, TypeVar

from endstop.contract.errors import BadRequest

REFUSAL_SECONDS = 30.0
"""A refusal is cached to absorb a client's retries, but briefly, since load can cause a timeout."""
_RESIZE_SECONDS = 0.1
"""Values grow as they are used, so all entries are measured again, at most this often."""
_RESIZE_SECONDS_AN_ENTRY = 0.002
"""A large cache is measured less often, since each entry takes microseconds under the GIL."""

Value = TypeVar("Value")


@dataclass(frozen=True)
class _Refusal:
    error: BadRequest
    expires: float


class MemoryTier(Generic[Value]):
    """An LRU cache bounded in bytes. The newest entry is in use, so it stays even if too large."""

    def __init__(self, max_bytes: int, size_of: Callable[[Value], int]) -> None:
        """An entry's size is the fixed size given to `put`, plus its current `size_of`."""
        self._max_bytes = max_bytes
        self._size_of = size_of
        self._entries: OrderedDict[Hashable, tuple[Value | _Refusal, int]] = OrderedDict()
        self._measured_at = monotonic()
        self._known_bytes = 0
        """The size at the last measurement, plus the entries that have been put since."""

    @property
    def size_bytes(self) -> int:
        return sum(self._size(*entry) for entry in self._entries.values())

    def get(self, key: Hashable) -> Value | None:
        """The cached value or None. Raises the cached error if the key was refused recently."""
        if key not in self._entries:
            return None
        value, _ = self._entries[key]
        if not isinstance(value, _Refusal):
            self._entries.move_to_end(key)
            self._trim()
            return value
        if monotonic() < value.expires:
            raise copy.copy(value.error)
        self._known_bytes -= self._size(*self._entries.pop(key))
        return None

    def put(self, key: Hashable, value: Value | _Refusal, size: int) -> None:
        if key in self._entries:
            self._known_bytes -= self._size(*self._entries[key])
        self._known_bytes += self._size(value, size)
        self._entries[key] = value, size
        self._entries.move_to_end(key)
        self._trim()

    def refuse(self, key: Hashable, error: BadRequest, size: int) -> None:
        # A copy has no traceback, which would keep the frames' large strings alive.
        self.put(key, _Refusal(copy.copy(error), monotonic() + REFUSAL_SECONDS), size)

    def _size(self, value: Value | _Refusal, size: int) -> int:
        return size if isinstance(value, _Refusal) else size + self._size_of(value)

    def _trim(self) -> None:
        wait = max(_RESIZE_SECONDS, _RESIZE_SECONDS_AN_ENTRY * len(self._entries))
        if (now := monotonic()) > self._measured_at + wait:
            self._known_bytes, self._measured_at = self.size_bytes, now
        while self._known_bytes > self._max_bytes and len(self._entries) > 1:
            self._known_bytes -= self._size(*self._entries.popitem(last=False)[1])
