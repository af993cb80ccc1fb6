"""Tracks which runs of an index a quote can still become, as its characters are written."""

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, islice
from time import thread_time

import numpy as np
from numpy.typing import NDArray

from endstop.grammar_cache.language.derivatives import Overworked
from endstop.grammar_cache.language.escaping import ESCAPED
from endstop.grammar_cache.language.expressions import QuoteRule, SourceRun
from endstop.grammar_cache.language.ranges import starting_with
from endstop.grammar_cache.quotes.encoded_index import EncodedIndex
from endstop.grammar_cache.quotes.matching import START, RunMatcher
from endstop.grammar_cache.quotes.prefix_trie import Indices
from endstop.grammar_cache.source.characters import Flags
from endstop.grammar_cache.source.index import Offsets

Cursors = tuple[int, ...] | Offsets
"""Offsets in an index. Up to about `FEW` are a tuple, and more are an array for NumPy."""

FEW = 64
CHUNK = 16_384
"""This many cursors take a few milliseconds to process."""
_MAX_LISTED = 1024
_MAX_SEARCHED = 100_000  # A search for a text can't be paused, so it reads only this far.
_COMPARED = 8
"""When a short ending is wanted, the endings at this many cursors are compared."""


@dataclass(eq=False, slots=True)
class BegunRun(SourceRun):
    """A partly written quote. At least one way to finish it always exists."""

    cursors: Cursors
    """The offset after each copy of `text`, in both the folded and the verbatim source."""
    state: int
    """The state of the pattern's `RunMatcher`."""
    text: str
    escape: str = ""
    """The start of an escape sequence that comes after the text."""


class Runs:
    """The runs that fit one pattern and its length limits. Its size is bounded for any source."""

    def __init__(
        self, encoded: EncodedIndex, matcher: RunMatcher, rule: QuoteRule, deadline: float
    ) -> None:
        """Raises `Overworked` once `thread_time()` passes the deadline."""
        self.encoded = encoded
        self.index = index = encoded.index
        self._matcher = matcher
        self._least = min(max(rule.least, 1), len(index.text))
        self._most = len(index.text) if rule.most is None else min(rule.most, len(index.text))
        trie, nodes = encoded.trie, encoded.openings
        self.starts = index.starts[:0]
        """The starts known to have a run. After `_MAX_LISTED`, the rest stay in `_unlisted`."""
        self._unlisted = index.starts[:0]
        reached = np.zeros(len(trie.parents), bool)
        # Once enough starts are listed, a start is tried only if it can lengthen its prefix.
        for at in range(0, len(index.starts), CHUNK):
            if thread_time() > deadline:
                raise Overworked
            part: slice | NDArray[np.intp] = slice(at, at + CHUNK)
            if lists_more := len(self.starts) < _MAX_LISTED:
                self._unlisted = index.starts[at + CHUNK :]
            else:
                part = at + np.flatnonzero(~reached[nodes[part]])
            found = self._measure(index.starts[part], START, 0, 0, nodes[part], reached)
            self.starts = np.append(self.starts, found) if lists_more else self.starts
        self._padded_openings = np.append(trie.with_prefixes(reached), -1)
        self.openings = self._padded_openings[:-1]
        """The trie's nodes with which a quote may begin, in order."""
        firsts = self.openings[: trie.depths[self.openings[:256]].searchsorted(2)]
        self.first_bytes = {text[0] for text in trie.texts(firsts)}
        self._has: dict[str, bool] = {}
        self.size_bytes = self.starts.nbytes + self.openings.nbytes

    @cached_property
    def shortest(self) -> str | None:
        """One of the shortest runs, or None if there is no run."""
        found = None
        for at, end in islice(self._first_spans(self._viable_starts(), START, 0), _COMPARED**2):
            if found is None or end - at < len(found):
                found = self.index.text[at:end]
            if len(found) == self._least:
                break
        return found

    def opens_with(self, node: int) -> bool:
        return _holds(self.openings, node)

    def opens_with_each(self, nodes: Indices) -> Flags:
        """Like `opens_with`, for many nodes."""
        at = self.openings.searchsorted(nodes)
        found: Flags = self._padded_openings.take(at) == nodes
        return found

    def surely_has(self, value: str) -> bool:
        """Whether one of the value's first few copies in the index is a whole run."""
        if (found := self._has.get(value)) is None:
            found = self._has[value] = self._is_at_an_early_copy(value)
        return found

    def _is_at_an_early_copy(self, value: str) -> bool:
        state, at, index = START, -1, self.index
        for char in value:
            state = state and self._matcher.step(state, char)
        if not (state and self._matcher.accepts(state) and self._least <= len(value) <= self._most):
            return False
        for _ in range(_COMPARED):
            if (at := index.text.find(value, at + 1, _MAX_SEARCHED)) < 0:
                break
            if index.end_bytes[at + len(value)] and _holds(index.starts, at):
                return True
        return False

    def after(self, run: SourceRun, char: str) -> BegunRun | None:
        """The run after one more unescaped character, or None if the run can't go on."""
        state = run.state if isinstance(run, BegunRun) else START
        if not (state := self._matcher.step(state, char)):
            return None
        index, length = self.index, len(run.text) + 1
        before = run.cursors if isinstance(run, BegunRun) else self._starts_with(char)
        if isinstance(before, tuple):
            if not (moved := [at + 1 for at in before if index.text[at] == char]):
                return None
            cursors: Cursors = index.with_twins(moved)
        else:
            cursors = self._many_after(before[index.codes[before] == ord(char)] + 1, state, length)
        if isinstance(cursors, tuple):
            if not any(self._first_end(at, state, length) >= 0 for at in cursors):
                return None
            at_end = any(map(index.end_bytes.__getitem__, cursors))
        else:
            at_end = bool(index.is_end[cursors].any())
        may_end = at_end and length >= self._least and self._matcher.accepts(state)
        text = run.text + char
        return BegunRun(run.item, run.rule, cursors, state, text, nullable=may_end, regular=False)

    def escaping(self, run: SourceRun, escape: str) -> BegunRun | None:
        """The run with the start of an escape sequence after it."""
        if not any(self.after(run, char) for char in self.next_chars(run, escape.encode())):
            return None
        cursors, state, _ = self._unpacked(run, escape.encode())
        return BegunRun(run.item, run.rule, cursors, state, run.text, escape, regular=False)

    def next_chars(self, run: SourceRun, start: bytes) -> Iterator[str]:
        """The possible next characters whose bytes begin with `start`. Some may be dead ends."""
        cursors, state, length = self._unpacked(run, start)
        data, offsets, seen = self.encoded.data, self.encoded.offsets.data, set[str]()
        for at in self._viable_cursors(cursors, state, length):
            if (char := self.index.text[at]) not in seen and data.startswith(start, offsets[at]):
                seen.add(char)
                yield char

    def next_bytes(self, run: SourceRun, partial: bytes) -> Iterable[int]:
        """The bytes that may come next in the run. Some may be dead ends."""
        if not (isinstance(run, BegunRun) or partial):
            return self.first_bytes
        start = run.escape.encode() + partial
        at = self.encoded.offsets[np.asarray(self._unpacked(run, start)[0], np.int32)]
        data = np.frombuffer(self.encoded.data, np.uint8)
        return set(data.take(at + len(start), mode="clip").tobytes())

    def endings(self, run: SourceRun, short_first: bool = False) -> Iterator[str]:
        """The texts that can finish the value, including the character of an unfinished escape."""
        if isinstance(run, BegunRun):
            begun, state, length = self._unpacked(run, run.escape.encode())
            cursors = self._viable_cursors(begun, state, length)
        else:
            state, length, cursors = START, 0, self._viable_starts()
        spans = self._first_spans(cursors, state, length, bool(run.escape))
        compared = islice(spans, short_first * (_COMPARED if length else _COMPARED**2))
        for at, end in chain(sorted(compared, key=lambda span: span[1] - span[0]), spans):
            while end >= 0:
                yield self.index.text[at:end]
                end = self._first_end(at, state, length, end + 1)

    def ahead(self, run: SourceRun, partial: bytes) -> Iterator[tuple[set[bytes], set[bytes]]]:
        """For each chunk of cursors, yields two sets of the bytes that lie ahead.

        Any prefix of a text in the first set may come next. The second set must be verified.
        """
        start = run.escape.encode() + partial
        cursors, state, length = self._unpacked(run, start)
        if isinstance(cursors, tuple):
            yield self._ahead_of_few(cursors, state, length, len(start))
            return
        for at in range(0, len(cursors), CHUNK):
            chunk = cursors[at : at + CHUNK]
            reached = np.zeros(len(self.encoded.trie.parents), bool)
            nodes = self.encoded.prefixes(chunk, len(start))
            self._measure(chunk, state, length, len(start), nodes, reached)
            yield self.encoded.trie.texts(np.flatnonzero(reached[1:]) + 1), set()

    def _ahead_of_few(
        self, cursors: tuple[int, ...], state: int, length: int, written: int
    ) -> tuple[set[bytes], set[bytes]]:
        data, offsets = self.encoded.data, self.encoded.offsets.data
        longest, sure, unverified = self.encoded.speller.longest, set[bytes](), set[bytes]()
        for at in cursors:
            start = offsets[at] + written
            window = data[start : start + longest.get(data[start : start + 2], 1)]
            if window in sure:
                continue
            far = at + len(window) + bool(written)
            end = self._last_end(at, state, length, far)
            sure.add(window[: max(offsets[max(end, at)] - start, 0)])
            # A quote that can't go on in one spelling may still go on by crossing to the other.
            for here, there in self.index.crossings(at, far):
                if 0 < (size := offsets[here] - start) <= len(window):
                    crossed = window[:size] + data[offsets[there] : offsets[there] + 16]
                    unverified.add(crossed[: len(window)])
        return sure, unverified

    def _viable_starts(self) -> Iterator[int]:
        return chain(self.starts.data, self._viable_cursors(self._unlisted, START, 0))

    def _first_spans(
        self, cursors: Iterator[int], state: int, length: int, skipped: int = 0
    ) -> Iterator[tuple[int, int]]:
        """Each viable cursor, with its first end after at least `skipped` characters."""
        firsts = ((at, self._first_end(at, state, length, at + skipped)) for at in cursors)
        return (span for span in firsts if span[1] >= 0)

    def _starts_with(self, char: str) -> Cursors:
        starts = self.index.starting_with(ord(char), ord(char))
        return tuple(starts.tolist()) if len(starts) <= FEW else starts

    def _unpacked(self, run: SourceRun, start: bytes) -> tuple[Cursors, int, int]:
        """The cursors whose next bytes are `start`, the pattern's state, and the length so far.

        If the quote hasn't begun, `start` must not be empty.
        """
        if isinstance(run, BegunRun):
            cursors, state, length = run.cursors, run.state, len(run.text)
        else:
            codes = ESCAPED if start[:1] == b"\\" else starting_with(start)
            ranges = (self.index.starting_with(low, high) for low, high in codes)
            cursors, state, length = np.concatenate([self.starts[:0], *ranges]), START, 0
        if start and isinstance(cursors, tuple):
            data, offsets = self.encoded.data, self.encoded.offsets.data
            cursors = tuple(at for at in cursors if data.startswith(start, offsets[at]))
        elif start and not isinstance(cursors, tuple):
            cursors = self.encoded.starting_with(cursors, start)
            cursors = tuple(cursors.tolist()) if len(cursors) <= FEW else cursors
        return cursors, state, length

    def _many_after(self, cursors: Offsets, state: int, length: int) -> Cursors:
        """Add the cursors' twins. If the result is an array, it has a viable cursor."""
        if len(cursors) > FEW:
            cursors = self.index.many_with_twins(cursors)
            if any(self._first_end(at, state, length) >= 0 for at in cursors[:4].tolist()):
                return cursors
            cursors = cursors[self._far_ends(cursors, state, length, cursors) >= 0]
        if len(cursors) > FEW:
            return self.index.many_with_twins(cursors)
        return self.index.with_twins(cursors.tolist())

    def _viable_cursors(self, cursors: Cursors, state: int, length: int) -> Iterator[int]:
        """Yields all viable cursors. The first few are untested, as callers seldom need more."""
        if isinstance(cursors, tuple):
            yield from cursors
            return
        yield from cursors[:FEW].tolist()
        for at in range(FEW, len(cursors), CHUNK):
            chunk = cursors[at : at + CHUNK]
            yield from chunk[self._far_ends(chunk, state, length, chunk) >= 0].tolist()

    def _measure(
        self, at: Offsets, state: int, length: int, written: int, nodes: Indices, reached: Flags
    ) -> Offsets:
        """Flag as much of each cursor's node as fits in a run. Returns the viable cursors."""
        offsets, trie = self.encoded.offsets, self.encoded.trie
        ends = self._far_ends(at, state, length, at + trie.depths.take(nodes) + bool(written))
        room = offsets.take(np.maximum(ends, at)) - offsets.take(at) - written
        reached[trie.shortened(nodes, np.maximum(room, 0))] = True
        return at[ends >= 0]

    def _first_end(self, at: int, state: int, length: int, low: int = 0) -> int:
        low, high = max(low, at, at + self._least - length), at + self._most - length
        return self._matcher.first_end(at, state, low, high) if low <= high else -1

    def _last_end(self, at: int, state: int, length: int, far: int) -> int:
        """An end at or past `far` if there is one, or else the last end, or else -1."""
        last = self._first_end(at, state, length, far)
        while last < far and (end := self._first_end(at, state, length, last + 1)) >= 0:
            last = end
        return last

    def _far_ends(self, at: Offsets, state: int, length: int, far: Offsets) -> Offsets:
        low, high = at + max(self._least - length, 0), at + (self._most - length)
        return self._matcher.far_ends(at, state, low, high, far)


def _holds(ordered: Offsets | Indices, number: int) -> bool:
    at = bisect_left(numbers := ordered.data, number)
    return at < len(numbers) and numbers[at] == number
