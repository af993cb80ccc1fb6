"""The index: the common form in which a source's text, numbers and dates are searched."""

from abc import ABC, abstractmethod
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from endstop.contract.request import SOURCE_BREAK
from endstop.grammar_cache.source.characters import Flags, code_points

CharSpan = tuple[int, int]
"""A start and an end in the source, in code points."""
Offsets = NDArray[np.int32]


class Index(ABC):
    """A text in which each spelling of a quotable value is a run from a start offset to an end one.

    No run holds a `SOURCE_BREAK`, and the text ends with one. An index doesn't depend on the
    schema, so all fields share it. If the text has the source in two spellings, each offset's twin
    is the same point of the source in the other spelling.
    """

    def __init__(self, text: str, is_start: Flags, is_end: Flags) -> None:
        self.text = text
        self.codes = code_points(text)
        self.is_end = is_end
        self._twins: Offsets | None = None
        """Each offset's twin, or the offset itself if it has none. None if no offset has one."""
        self._changes = array("i")
        """The end of each segment that folding changes, in both spellings, in ascending order."""
        self.all_starts: Offsets = np.flatnonzero(is_start).astype(np.int32)

    @cached_property
    def starts(self) -> Offsets:
        """The starts that masks consider, which may be fewer than `all_starts`."""
        return self.all_starts

    @cached_property
    def end_bytes(self) -> bytes:
        """`is_end` as bytes, which are faster to search and to index one at a time."""
        return self.is_end.tobytes()

    @cached_property
    def ends(self) -> Offsets:
        """The offsets at which a run may end, after a -1."""
        return np.append(-1, np.flatnonzero(self.is_end)).astype(np.int32)

    def starting_with(self, low: int, high: int) -> Offsets:
        """The starts whose character's code is from `low` to `high`."""
        codes, firsts, starts = self.by_first_char
        return starts[firsts[bisect_left(codes, low)] : firsts[bisect_right(codes, high)]]

    @cached_property
    def by_first_char(self) -> tuple[list[int], list[int], Offsets]:
        """The distinct first characters, where each one's group begins, and the grouped starts."""
        codes = self.codes.take(self.starts)
        # NumPy has a radix sort for integers of up to 16 bits.
        order = np.argsort(codes.astype(np.min_scalar_type(codes.max(initial=0))), kind="stable")
        codes = codes.take(order)
        firsts = np.flatnonzero(np.append(True, codes[1:] != codes[:-1])[: len(codes)])
        return codes[firsts].tolist(), [*firsts.tolist(), len(order)], self.starts.take(order)

    def key(self, spelling: str) -> str:
        """The canonical form that all spellings of one value share."""
        return spelling

    @abstractmethod
    def occurrences(self, key: str) -> Iterator[CharSpan]:
        """The spans of the source at which the value occurs, in order."""

    def spells(self, place: CharSpan, spelling: str) -> bool:
        """Whether this occurrence of a value may be written with this spelling."""
        return True

    def spellings(self, key: str) -> Iterable[str]:
        """The spellings of the value that a model is most likely to write."""
        return (key,)

    def with_twins(self, offsets: list[int]) -> tuple[int, ...]:
        if self._twins is None:
            return tuple(offsets)
        return tuple(sorted({*offsets, *map(self._twins.data.__getitem__, offsets)}))

    def many_with_twins(self, offsets: Offsets) -> Offsets:
        if self._twins is None:
            return offsets
        # The input is a few sorted sequences, which a stable sort merges in linear time.
        both = np.sort(np.concatenate([offsets, self._twins[offsets]]), kind="stable")
        return both.compress(np.append(True, both[1:] != both[:-1]))

    def crossings(self, start: int, end: int) -> Iterable[tuple[int, int]]:
        """Each offset in (start, end] at which a folded segment ends, paired with its twin."""
        if (twins := self._twins) is None:
            return ()
        found = self._changes[bisect_right(self._changes, start) : bisect_right(self._changes, end)]
        return [(at, twins.data[at]) for at in found]


class ValueIndex(Index):
    """An index of values that a reply writes in a standard form, such as dates."""

    def __init__(self, occurrences: Mapping[str, Sequence[CharSpan]], lines: Iterable[str]) -> None:
        """`occurrences` has each key's spans in the source. Each of `lines` is one spelling."""
        self._spans = occurrences
        text = SOURCE_BREAK.join([*lines, ""]) or SOURCE_BREAK
        after = code_points(text) == ord(SOURCE_BREAK)
        before = np.append(True, after[:-1])
        super().__init__(text, before & ~after, after & ~before)

    def occurrences(self, key: str) -> Iterator[CharSpan]:
        """Overlapping readings count as one occurrence."""
        last = 0
        for start, end in sorted(self._spans.get(key, ()), key=lambda span: (span[0], -span[1])):
            if start >= last:
                yield start, (last := end)
