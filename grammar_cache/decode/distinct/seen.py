"""The values that one list or object has had so far, searchable by prefix."""

from bisect import bisect_left
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Optional

END = b"\xfe"
"""Ends each value. UTF-8 has no such byte, so no value is a prefix of another."""
_MAX_RECENT = 48
_MAX_DEAD_ENDS = 100_000


@dataclass(frozen=True, eq=False, slots=True)
class _Version:
    number: int
    before: Optional["_Version"]


@dataclass(frozen=True, eq=False, slots=True)
class Seen:
    """Immutable, so forks share it. Adding a value copies only the short run of recent ones."""

    _settled: tuple[bytes, ...] = ()
    _recent: tuple[bytes, ...] = ()
    _version: _Version = field(default_factory=lambda: _Version(0, None))
    _dead_ends: dict[Hashable, _Version] = field(default_factory=dict)
    """Shared by all versions. A dead end stays one in each version that descends from its own."""
    _latest: dict[tuple[bytes, ...], "Seen"] = field(default_factory=dict)
    """What `adding` last gave. Many tokens end an item alike, and so share its dead ends."""

    def __bool__(self) -> bool:
        return bool(self._version.number)

    def count(self, prefix: bytes) -> int:
        settled, recent, past = self._settled, self._recent, prefix + b"\xff"
        older = bisect_left(settled, past) - bisect_left(settled, prefix) if settled else 0
        return older + bisect_left(recent, past) - bisect_left(recent, prefix)

    def following(self, prefix: bytes) -> Iterator[int]:
        """The bytes that come after the prefix in some value, perhaps twice."""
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
        # An empty one may be part of a grammar's start, which must keep nothing of any reply.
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
            # The latest value may be only a candidate token's, so the note stops short of it.
            self._dead_ends[place] = self._version.before
        return version is noted
