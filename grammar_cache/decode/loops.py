"""`stop_repetition`: ends a JSON string or list that has fallen into a loop."""

import re
from typing import NamedTuple

from endstop.grammar_cache.decode.tracking import LOST, Position, Tracker

_SHORTEST_LOOP = 32  # Lengths here are in bytes.
_LONGEST_PERIOD = 1024
_PROBE = 12
_PERIODS_TRIED = 4
_QUOTE, _BACKSLASH, _COMMA = b'"\\,'
_CLOSERS = {ord("["): b"]", ord("{"): b"}"}
_REST_OF_STRING = re.compile(rb'(?:[^"\\]|\\.)*+"', re.DOTALL)


class _Open(NamedTuple):
    """A string, list or object that hasn't ended."""

    kind: int
    start: int
    outer: "_Open | None"


class _Scan(NamedTuple):
    offset: int = 0
    top: _Open | None = None
    escaped: bool = False

    def after(self, byte: int) -> "_Scan":
        offset, top, escaped = self
        if top and top.kind == _QUOTE:
            top = top.outer if byte == _QUOTE and not escaped else top
            return _Scan(offset + 1, top, byte == _BACKSLASH and not escaped)
        # Outside all brackets, a quote starts a string only at the reply's start.
        if byte in _CLOSERS or (byte == _QUOTE and (top or not offset)):
            top = _Open(byte, offset, top)
        elif top and byte in b"]}":
            top = top.outer
        return _Scan(offset + 1, top)


class LoopBreaker:
    """Detects loops in one reply. Its fields hold immutable values, so `copy` forks it."""

    def __init__(self) -> None:
        self.ends: tuple[int, ...] = ()
        """The byte offset after each value that was ended for looping."""
        self._scan = _Scan()
        self._tail = b""
        self._looping = self._cut = frozenset[int]()
        """The start offsets of the open values that loop, and of those that were cut short."""

    def instead(self, text: bytes, tracker: Tracker, position: Position) -> bytes | None:
        """The text that replaces a token's, to end a loop as early as possible, or None."""
        scan = self._scan
        if not (self._looping and scan.top):
            return None
        if scan.top.kind == _QUOTE and scan.top.start in self._looping:
            ending = b"\\" * scan.escaped + (tracker.ending(position) or b"")
            rest = found[0][scan.escaped :] if (found := _REST_OF_STRING.match(ending)) else b""
            if not text.startswith(rest):
                self._cut |= {scan.top.start}
                return rest
        for index, byte in enumerate(text):
            top = scan.top
            if top and byte == _COMMA and top.kind != _QUOTE and top.start in self._looping:
                closed = text[:index] + _CLOSERS[top.kind]
                if tracker.after(position, closed) is not LOST:
                    self._cut |= {top.start}
                    return closed
            scan = scan.after(byte)
        return None

    def note(self, text: bytes) -> None:
        for byte in text:
            top, self._scan = self._scan.top, self._scan.after(byte)
            if top and self._scan.top is top.outer and top.start in self._looping:
                self._looping -= {top.start}
                self.ends += (self._scan.offset,) * (top.start in self._cut)
        self._tail = (self._tail + text)[-3 * _LONGEST_PERIOD :]
        if length := _loop_length(self._tail):
            # The value that loops is the innermost one that holds all the repeats.
            top = self._scan.top
            while top and top.start >= self._scan.offset - length:
                top = top.outer
            if top and (top.kind == _QUOTE or self._tail[-length:].strip()):
                self._looping |= {top.start}


def _loop_length(text: bytes) -> int:
    """The length of a suffix that repeats a short piece four times or a long one thrice, or 0."""
    probe, end = text[-_PROBE:], len(text) - 1
    for _ in range(_PERIODS_TRIED):
        if (start := text.rfind(probe, 0, end)) < 0:
            break
        end = start + _PROBE - 1
        period = len(text) - _PROBE - start
        length = max(_SHORTEST_LOOP, period * (4 if period < _SHORTEST_LOOP else 3))
        if length <= len(text) and text[-length:-period] == text[period - length :]:
            return length
    return 0
