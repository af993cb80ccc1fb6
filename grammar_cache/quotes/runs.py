"""The runs of one source that a quoted value may be."""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Sequence, Sized
from dataclasses import dataclass, field
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from endstop.contract.errors import BadRequest
from endstop.grammar_cache.language.derivatives import Derivatives, Overworked
from endstop.grammar_cache.language.escaping import escape
from endstop.grammar_cache.language.expressions import ANY_TEXT, NOTHING, Expr, QuoteRule
from endstop.grammar_cache.options import MIB
from endstop.grammar_cache.schema.forms import spelled
from endstop.grammar_cache.validate.source_text import SourceText

_MOST_STEPS = 5_000_000
_MOST_MEMO_BYTES = 32 * MIB
_COMPARED = 64
"""A short ending is looked for at this many places, and at an eighth as many in mid-run."""


@dataclass(eq=False, slots=True)
class _Thread:
    """Where a pattern's matches from one start end. From `since` on, those are `joined`'s."""

    ends: list[int] = field(default_factory=list)
    joined: "_Thread | None" = None
    since: int = 0

    def first_end(self, low: int) -> int | None:
        if (index := bisect_left(self.ends, low)) < len(self.ends):
            return self.ends[index]
        return self.joined.first_end(max(low, self.since)) if self.joined else None

    def last_end(self, low: int, high: int) -> int:
        """0 if there is none."""
        if self.joined and (later := self.joined.last_end(max(low, self.since), high)):
            return later
        index = bisect_right(self.ends, high)
        return self.ends[index - 1] if index and self.ends[index - 1] >= low else 0


class SpelledSource:
    """A source as a reply writes it. An index counts the source's characters, an offset `text`'s.

    For numbers, the source is a line for each spelling of each.
    """

    def __init__(self, source: SourceText, spelling: str) -> None:
        if spelling == "number":
            lines = dict.fromkeys(
                text
                for value, _ in source.numbers
                for text in (spelled(value), f"{value:f}", spelled(value) + ".0")
            )
            plain = "".join(f"{line}\n" for line in lines)
            breaks = np.frombuffer(f"\n{plain}\n".encode(), np.uint8) == ord("\n")
            edges = breaks[:-1] & ~breaks[1:], breaks[1:] & ~breaks[:-1]
        else:
            plain, edges = source.text, source.edges
        self._plain = plain
        self._is_start, self._is_end = (each.tobytes() for each in edges)
        self.starts, self.ends = map(np.flatnonzero, edges)
        self.text = escape(plain) if spelling == "json" else plain
        self.data = self.text.encode()
        self.offsets = _offsets(plain, self.text, escape)
        """Of each index."""
        self.byte_offsets = _offsets(self.text, self.data, str.encode)
        """Of each offset."""
        ends_at = np.zeros(len(self.text) + 1, bool)
        ends_at[gather(self.offsets, self.ends)] = True
        self.ends_at = ends_at.tobytes()
        """For each offset, whether a word ends there."""
        self._threads = {ANY_TEXT: dict.fromkeys(self.starts.tolist(), _Thread(self.ends.tolist()))}

    def threads(self, language: Expr) -> dict[int, _Thread]:
        """By the index at which each starts."""
        if language not in self._threads:
            self._threads[language] = self._match(language)
        return self._threads[language]

    def _match(self, language: Expr) -> dict[int, _Thread]:
        """One pass over the text. Matches that reach one state go on as one."""
        automaton, threads, steps = Derivatives(), {}, 0
        automaton.memo_limit = _MOST_MEMO_BYTES
        active: dict[Expr, _Thread] = {}
        for index, char in enumerate(self._plain):
            if self._is_start[index] and automaton.step(language, char) is not NOTHING:
                threads[index] = active.setdefault(language, _Thread())
            elif not active:
                continue
            if (steps := steps + len(active)) > _MOST_STEPS:
                raise Overworked
            following: dict[Expr, _Thread] = {}
            for state, thread in active.items():
                if (after := automaton.step(state, char)) is NOTHING:
                    continue
                if (older := following.setdefault(after, thread)) is not thread:
                    thread.joined, thread.since = older, index + 1
                elif after.nullable and self._is_end[index + 1]:
                    thread.ends.append(index + 1)
            active = following
        return threads


class Runs:
    """Those that one rule allows, each by the offset at which it starts."""

    def __init__(self, source: SpelledSource, language: Expr, rule: QuoteRule) -> None:
        self.source = source
        self._least = rule.least
        try:
            self._threads = source.threads(language)
        except (Overworked, RecursionError):
            raise BadRequest(
                f"The source is too long to search for the pattern at #{rule.pointer}. "
                "Anchor it, or give its counts as `maxLength`."
            ) from None
        offsets, most = source.offsets, len(source.text) if rule.most is None else rule.most
        if language is ANY_TEXT:
            starts = source.starts
            found = np.searchsorted(source.ends, starts + min(most, len(source.text)), "right")
            ends = np.append(0, source.ends)[found]
        else:
            starts = np.fromiter(self._threads, np.intp)
            threads = self._threads.items()
            ends = np.array(
                [each.last_end(at + rule.least, at + most) for at, each in threads], np.intp
            )
        kept = ends >= starts + max(min(rule.least, len(source.text) + 1), 1)
        self.spans = gather(offsets, starts[kept]), gather(offsets, ends[kept])
        self.reach: dict[int, int] = dict(zip(*(each.tolist() for each in self.spans), strict=True))
        """Where the longest run from each start ends."""
        firsts = np.frombuffer(source.text.encode("utf-32-le"), np.uint32)[self.spans[0]]
        order = np.argsort(firsts, kind="stable")
        codes, places = np.unique(firsts[order], return_index=True)
        groups = np.split(self.spans[0][order], places[1:])
        self.by_first_char = dict(zip(map(chr, codes.tolist()), groups, strict=False))

    def extended(self, starts: Sequence[int], length: int, char: str) -> tuple[int, ...]:
        """Of the runs that begin with the `length` characters so far, those with `char` next."""
        if not length:
            found = self.by_first_char.get(char)
            return () if found is None else tuple(found.tolist())
        text, reach = self.source.text, self.reach
        return tuple([s for s in starts if s + length < reach[s] and text[s + length] == char])

    def may_end(self, starts: Iterable[int], length: int) -> bool:
        ends_at = self.source.ends_at
        return any(self._end(s, length) == s + length for s in starts if ends_at[s + length])

    def ending(self, starts: Iterable[int], length: int) -> str | None:
        """A short text that completes one of them."""
        text = self.source.text
        some = islice(starts, _COMPARED // 8) if length else islice(self.reach, _COMPARED)
        return min((text[s + length : self._end(s, length)] for s in some), key=len, default=None)

    def _end(self, start: int, length: int) -> int:
        offsets = self.source.offsets
        index = bisect_left(offsets, start)
        low = max(bisect_left(offsets, start + length), index + self._least)
        end = self._threads[index].first_end(low)
        assert end is not None
        return offsets[end]


def _offsets(text: str, whole: Sized, spell: Callable[[str], Sized]) -> Sequence[int]:
    """Where each character of a text, and its end, lie in its `whole` spelling."""
    if len(whole) == len(text):
        return range(len(text) + 1)
    codes = np.frombuffer(text.encode("utf-32-le"), np.uint32)
    widths = np.zeros(codes.max() + 1, np.int32)
    widths[codes] = 1
    distinct = np.flatnonzero(widths)
    widths[distinct] = [len(spell(chr(code))) for code in distinct.tolist()]
    return array("i", bytes(4) + widths[codes].cumsum(dtype=np.int32).tobytes())


def gather(offsets: Sequence[int], indices: NDArray[np.intp]) -> NDArray[np.intp]:
    """`offsets` is one of a `SpelledSource`'s."""
    return indices if isinstance(offsets, range) else np.asarray(offsets)[indices].astype(np.intp)
