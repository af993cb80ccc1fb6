"""The runs of one source that a quoted value may be."""

from array import array
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence, Sized
from dataclasses import dataclass, field
from itertools import accumulate, islice

import numpy as np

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
"""A short ending is looked for at this many places."""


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
        self._starts, self._ends = (np.flatnonzero(each).tolist() for each in edges)
        self.text = escape(plain) if spelling == "json" else plain
        self.data = self.text.encode()
        self.offsets = _offsets(plain, self.text, escape)
        """Of each index."""
        self.byte_offsets = _offsets(self.text, self.data, str.encode)
        """Of each offset."""
        self._threads = {ANY_TEXT: dict.fromkeys(self._starts, _Thread(self._ends))}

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
        self.reach = {
            offsets[index]: offsets[end]
            for index, thread in self._threads.items()
            if (end := thread.last_end(index + rule.least, index + most))
        }
        """Where the longest run from each start ends."""
        self.by_first_char = defaultdict[str, list[int]](list)
        for start in self.reach:
            self.by_first_char[source.text[start]].append(start)

    def extended(self, starts: Sequence[int], length: int, char: str) -> tuple[int, ...]:
        """Of the runs that begin with the `length` characters so far, those with `char` next."""
        if not length:
            return tuple(self.by_first_char.get(char, ()))
        text, reach = self.source.text, self.reach
        return tuple([s for s in starts if s + length < reach[s] and text[s + length] == char])

    def may_end(self, starts: Iterable[int], length: int) -> bool:
        return any(self._end(start, length) == start + length for start in starts)

    def ending(self, starts: Iterable[int], length: int) -> str | None:
        """A short text that completes one of them."""
        text, some = self.source.text, islice(starts if length else self.reach, _COMPARED)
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
    widths = {char: len(spell(char)) for char in set(text)}
    return array("i", accumulate(map(widths.__getitem__, text), initial=0))
