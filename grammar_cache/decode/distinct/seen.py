"""The values that one list or object has had so far, searchable by prefix."""

from bisect import bisect_left
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Optional

END = b"\xfe"
"""This byte ends each value. UTF-8 never uses it, so no value is a prefix of another."""
_MAX_RECENT = 48
_MAX_DEAD_ENDS = 100_000


@dataclass(frozen=True, eq=False, slots=True)
class _Version:
    number: int
    before: Optional["_Version"]


@dataclass(frozen=True, eq=False, slots=True)
class Seen:
    """An immutable set, which forks share. Adding a value copies only the few recent values."""

    _settled: tuple[bytes, ...] = ()
    _recent: tuple[bytes, ...] = ()
    _version: _Version = field(default_factory=lambda: _Version(0, None))
    _dead_ends: dict[Hashable, _Version] = field(default_factory=dict)
    """All versions share this. A dead end holds in the version that found it, and descendants."""
    _latest: dict[tuple[bytes, ...], "Seen"] = field(default_factory=dict)
    """The last result of `adding`, so that tokens that end an item alike share its dead ends."""

    def __bool__(self) -> bool:
        return bool(self._version.number)

    def count(self, prefix: bytes) -> int:
        settled, recent, past = self._settled, self._recent, prefix + b"\xff"
        older = bisect_left(settled, past) - bisect_left(settled, prefix) if settled else 0
        return older + bisect_left(recent, past) - bisect_left(recent, prefix)

    def following(self, prefix: bytes) -> Iterator[int]:
        """Yield each byte that follows the prefix in some value. A byte may be yielded twice."""
        for values in (self._settled, self._recent):
            at = bisect_left(values, prefix)
            while at < len(values) and values[at].startswith(prefix):
                yield values[at][len(prefix)]
                at = bisect_left(values, values[at][: len(prefix) + 1] + b"\xff", at)

    def adding(self, values: tuple[bytes, ...]) -> "Seen":
        if (known := self._latest.get(values)) is not None:
            return known
        settled, version = self._settled, _Version(self._version.number + 1, self._version)
        recent = tuple(sorted((*self._recent, *{v for v in values if not self.count(v)})))
        if len(recent) > _MAX_RECENT:
            settled, recent = tuple(sorted(settled + recent)), ()
        # An empty set may belong to a grammar's start, which must keep nothing from any reply.
        if not self:
            return Seen(settled, recent, version)
        self._latest.clear()
        return self._latest.setdefault(values, Seen(settled, recent, version, self._dead_ends))

    def note_dead_end(self, place: Hashable) -> None:
        if len(self._dead_ends) >= _MAX_DEAD_ENDS:
            self._dead_ends.clear()
        self._dead_ends[place] = self._version

    def is_dead_end(self, place: Hashable) -> bool:
        if (noted := self._dead_ends.get(place)) is None:
            return False
        version = self._version
        while version.number > noted.number and version.before:
            version = version.before
        if version is noted and noted is not self._version and self._version.before:
            # Shorten the next lookup, but skip the latest version, whose token may not be sampled.
            self._dead_ends[place] = self._version.before
        return version is noted
