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
"""Values grow as they are used, so a hit measures all entries again, at most this often."""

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
        self._trimmed_at = monotonic()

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
            if monotonic() > self._trimmed_at + _RESIZE_SECONDS:
                self._trim()
            return value
        if monotonic() < value.expires:
            raise copy.copy(value.error)
        del self._entries[key]
        return None

    def put(self, key: Hashable, value: Value | _Refusal, size: int) -> None:
        self._entries[key] = value, size
        self._entries.move_to_end(key)
        self._trim()

    def refuse(self, key: Hashable, error: BadRequest, size: int) -> None:
        # A copy has no traceback, which would keep the frames' large strings alive.
        self.put(key, _Refusal(copy.copy(error), monotonic() + REFUSAL_SECONDS), size)

    def _size(self, value: Value | _Refusal, size: int) -> int:
        return size if isinstance(value, _Refusal) else size + self._size_of(value)

    def _trim(self) -> None:
        excess, self._trimmed_at = self.size_bytes - self._max_bytes, monotonic()
        while excess > 0 and len(self._entries) > 1:
            excess -= self._size(*self._entries.popitem(last=False)[1])
