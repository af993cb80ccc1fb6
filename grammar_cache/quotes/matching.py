"""Finds where a match of a quote's pattern can end, from one offset of an index or from many.

States are integers, and 0 is the dead state. A matcher knows nothing of length limits, so fields
with the same pattern share one.
"""

from bisect import bisect_left, bisect_right
from functools import cached_property
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from endstop.contract.request import SOURCE_BREAK
from endstop.grammar_cache.language import expressions as ex
from endstop.grammar_cache.language.derivatives import Derivatives, Overworked
from endstop.grammar_cache.language.expressions import NOTHING, Expr
from endstop.grammar_cache.language.traversal import descendants
from endstop.grammar_cache.options import MIB
from endstop.grammar_cache.source.index import Index, Offsets

START = 1
_CHECKPOINT = 32
"""A scan caches its result at each offset that is a multiple of this, for later scans to reuse."""
_MAX_MEMO_BYTES = 32 * MIB
_MAX_CHECKPOINTS = 300_000
_MAX_LEVELS = 2000
_CODES = 0x110000


class RunMatcher(Protocol):
    @property
    def size_bytes(self) -> int: ...

    def step(self, state: int, char: str) -> int: ...

    def accepts(self, state: int) -> bool: ...

    def first_end(self, at: int, state: int, low: int, high: int) -> int:
        """Read on from offset `at`. Returns the first end of a match in [low, high], or -1."""

    def far_ends(
        self, at: Offsets, state: int, low: Offsets, high: Offsets, far: Offsets
    ) -> Offsets:
        """For each `at`, an end in [low, high]: one at or past `far`, or else the last, or -1."""


def matcher_of(index: Index, language: Expr) -> RunMatcher:
    match language:
        case ex.Repeat(item=ex.Chars() as chars, least=0, most=None):
            return _CharClassMatcher(index, chars)
    return _DfaMatcher(index, language)


class _CharClassMatcher:
    """Matches any repetition of one character class, by binary search and with no scan."""

    def __init__(self, index: Index, chars: ex.Chars) -> None:
        self._index = index
        self._is_end = index.end_bytes
        self._holds = np.zeros(int(index.codes.max()) + 2, bool)
        for low, high in chars.ranges:
            self._holds[low : high + 1] = True
        self._holds[ord(SOURCE_BREAK)] = False
        is_any = chars is ex.ANY_CHAR
        inside = index.codes != ord(SOURCE_BREAK) if is_any else self._holds.take(index.codes)
        self._stops = (np.flatnonzero(inside[:-1] > inside[1:]) + 1).astype(np.int32)
        self._stops = np.append(self._stops, np.int32(len(inside) - 1))
        self._each_holds, self._each_stop = self._holds.data, self._stops.data
        self.size_bytes = self._holds.nbytes + self._stops.nbytes

    def step(self, state: int, char: str) -> int:
        return int(ord(char) < len(self._holds) and self._each_holds[ord(char)])

    def accepts(self, state: int) -> bool:
        return True

    def first_end(self, at: int, state: int, low: int, high: int) -> int:
        stop = at
        if self._each_holds[ord(self._index.text[at])]:
            stop = self._each_stop[bisect_left(self._each_stop, at)]
        return self._is_end.find(1, low, min(high, stop) + 1)

    def far_ends(
        self, at: Offsets, state: int, low: Offsets, high: Offsets, far: Offsets
    ) -> Offsets:
        index, stops = self._index, self._stops.take(self._stops.searchsorted(at))
        stops = np.where(self._holds.take(index.codes.take(at)), stops, at)
        ends = index.ends.take(index.ends.searchsorted(np.minimum(high, stops), "right") - 1)
        return np.where(ends >= low, ends, -1)


class _DfaMatcher:
    """Matches any regular language, with a DFA that is built lazily.

    The methods raise `Overworked` if scans from different offsets can't share enough of their work.
    """

    def __init__(self, index: Index, language: Expr) -> None:
        self._index = index
        self._automaton = Derivatives()
        self._automaton.memo_limit = _MAX_MEMO_BYTES
        self._edges = _class_boundaries(language)
        self._states, self._numbers = [NOTHING, language], {NOTHING: 0, language: START}
        self._rows: list[dict[str, int]] = [{}, {}]
        self._table = np.full((16, len(self._edges)), -1, np.int32)
        """Transitions, with the shape (states, character classes). An unknown one is -1."""
        self._accepting = np.zeros(16, bool)
        self._accepting[START] = language.nullable
        self._first_ends: dict[int, int] = {}
        """Cached results of `first_end`, keyed by `state << 32 | offset`."""
        self._is_unbounded = any(
            isinstance(part, ex.Not) or (isinstance(part, ex.Repeat) and part.most is None)
            for part in descendants(language)
        )
        """A bounded pattern needs no checkpoints: its scans are finite, and rarely converge."""

    @property
    def size_bytes(self) -> int:
        return self._automaton.memo_bytes + self._table.nbytes + 100 * len(self._first_ends)

    def step(self, state: int, char: str) -> int:
        if (after := self._rows[state].get(char)) is None:
            after = self._move(state, bisect_right(self._edges, ord(char)) - 1)
            if len(self._rows[state]) < 256 or state == START:
                self._rows[state][char] = after
        return after

    def accepts(self, state: int) -> bool:
        return self._states[state].nullable

    def first_end(self, at: int, state: int, low: int, high: int) -> int:
        text, is_end = self._index.text, self._index.end_bytes
        rows, states = self._rows, self._states
        known, passed, end = self._first_ends, list[int](), -1
        while state and (at <= high or passed):
            if at >= low:
                if is_end[at] and states[state].nullable:
                    end = at
                    break
                if not at % _CHECKPOINT and self._is_unbounded:
                    if (checkpoint := state << 32 | at) in known:
                        end = known[checkpoint]
                        break
                    passed.append(checkpoint)
            state = rows[state].get(char := text[at]) or self.step(state, char)
            at += 1
        if passed:
            if len(known) > _MAX_CHECKPOINTS:
                raise Overworked
            known.update(dict.fromkeys(passed, end))
        return end if end <= high else -1

    def far_ends(
        self, at: Offsets, state: int, low: Offsets, high: Offsets, far: Offsets
    ) -> Offsets:
        index, edges = self._index, np.array(self._edges, np.uint32)
        if state == START and self._match_starts is not None:
            at = self._match_starts[self._match_starts.searchsorted(at)]
        ends, walks = np.full(len(at), -1, np.int32), np.flatnonzero(np.maximum(at, low) <= high)
        at, states, far = at[walks], np.full(len(walks), state, np.int32), np.maximum(far, low)
        for level in range(_MAX_LEVELS):
            if not len(walks):
                return ends
            is_end = self._accepting[states] & index.is_end[at] & (at >= low[walks])
            ends[walks[is_end]] = at[is_end]
            is_far = at >= far[walks]
            going = ~(is_end & is_far) & (at < high[walks])
            may_park = self._is_unbounded and level >= _CHECKPOINT // 2
            if may_park and len(parked := np.flatnonzero(going & is_far & (at % _CHECKPOINT == 0))):
                found = self._from_checkpoints(at[parked], states[parked])
                fits = (found >= 0) & (found <= high[walks[parked]])
                ends[walks[parked[fits]]], going[parked] = found[fits], False
            states = self._moves(states, edges.searchsorted(index.codes[at], "right") - 1)
            kept = np.flatnonzero(going & (states > 0))
            walks, at, states = walks[kept], at[kept] + 1, states[kept]
        raise Overworked

    @cached_property
    def _match_starts(self) -> Offsets | None:
        """For an unanchored pattern, the offsets at which the DFA leaves its start state."""
        if not self._is_unbounded or self.accepts(START):
            return None
        stays = np.array([self._move(START, kind) == START for kind in range(len(self._edges))])
        if not stays.any():
            return None
        widths = np.diff([*self._edges, _CODES])
        return np.flatnonzero(~np.repeat(stays, widths)[self._index.codes]).astype(np.int32)

    def _from_checkpoints(self, at: Offsets, states: Offsets) -> Offsets:
        pairs, which = np.unique(states.astype(np.int64) << 32 | at, return_inverse=True)
        last, known = len(self._index.text), self._first_ends
        ends = [
            known.get(pair) or self.first_end(pair & 0xFFFFFFFF, pair >> 32, 0, last)
            for pair in pairs.tolist()
        ]
        return np.array(ends, np.int32)[which]

    def _moves(self, states: Offsets, classes: NDArray[np.intp]) -> Offsets:
        after: Offsets = self._table[states, classes]
        if (unknown := after < 0).any():
            width = len(self._edges)
            for pair in np.unique(states[unknown] * width + classes[unknown]).tolist():
                self._move(*divmod(pair, width))
            after = self._table[states, classes]
        return after

    def _move(self, state: int, kind: int) -> int:
        if (number := int(self._table[state, kind])) < 0:
            char = chr(self._edges[kind])
            after = self._automaton.step(self._states[state], char)
            after = NOTHING if char == SOURCE_BREAK else after
            if after not in self._numbers:
                self._add(after)
            number = self._table[state, kind] = self._numbers[after]
        return number

    def _add(self, state: Expr) -> None:
        if (number := len(self._states)) == len(self._table):
            if self._table.nbytes > _MAX_MEMO_BYTES:
                raise Overworked
            self._table = np.concatenate([self._table, np.full_like(self._table, -1)])
            self._accepting = np.concatenate([self._accepting, np.zeros(number, bool)])
        self._numbers[state], self._accepting[number] = number, state.nullable
        self._states.append(state)
        self._rows.append({})


def _class_boundaries(language: Expr) -> list[int]:
    """The first code of each range of characters that the language treats alike."""
    edges = {0, ord(SOURCE_BREAK), ord(SOURCE_BREAK) + 1}
    for part in descendants(language):
        if isinstance(part, ex.Chars):
            edges.update(edge for low, high in part.ranges for edge in (low, high + 1))
        elif isinstance(part, ex.Text):
            edges.update(edge for char in part.value for edge in (ord(char), ord(char) + 1))
    return sorted(edges - {_CODES})
