"""Indexes a source's words. A quote may write them verbatim or folded."""

from collections.abc import Iterable, Iterator
from functools import cached_property, lru_cache
from itertools import islice

import numpy as np
import regex
from numpy.typing import NDArray

from endstop.contract.request import SOURCE_BREAK
from endstop.grammar_cache.source.folding import fold, folded
from endstop.grammar_cache.source.index import (
    CharSpan,
    Flags,
    Index,
    Offsets,
    code_points,
    unique_codes,
)

_UNSPACED = regex.compile(
    # Korean has spaces, but joins its particles to the word before them.
    r"[\p{scx=Han}\p{scx=Hiragana}\p{scx=Katakana}\p{Hangul}\p{Bopomofo}\p{Yi}\p{Tibetan}\p{lb=SA}]"
)
_ATTACHED = regex.compile(
    r"[\p{GCB=Extend}\p{GCB=SpacingMark}\p{GCB=ZWJ}\p{GCB=V}\p{GCB=T}\u00ad\u2060]"
)
_SPACE, _OTHER, _LETTER, _MARK = range(4)
_JOINER = 0x200D
_SPELLED_OCCURRENCES = 8
_MAX_COPIES = 64
_FACTORS = np.random.default_rng(0).integers(2**63, size=9, dtype=np.uint64) * 2 + 1
"""The factors of a rolling hash. Each round doubles the number of characters that it covers."""


class TextIndex(Index):
    """The index's text is the folded source, followed by the verbatim source if that differs.

    A quote may cross from one to the other between any two segments, by way of twin offsets. It can
    thus keep a curly apostrophe and still write a space for a line break.
    """

    def __init__(self, source: str) -> None:
        source += SOURCE_BREAK
        codes = code_points(source)
        characters = unique_codes(codes)
        is_start, is_end = _word_boundaries(codes, characters)
        plain, changes = fold(source, map(chr, characters))
        self._folded_length = len(plain)
        self._source_at = len(plain) if changes else 0
        if not changes:
            super().__init__(source, is_start, is_end)
            return
        changed = np.array(changes).reshape(-1, 3)
        verbatim, in_plain = _shared_points(len(source), changed)
        twins = np.arange(len(plain) + len(source), dtype=np.int32)
        twins[in_plain], twins[verbatim + len(plain)] = verbatim + len(plain), in_plain
        both = np.zeros((2, len(twins)), bool)
        for flags, edges in zip(both, (is_start, is_end), strict=True):
            flags[in_plain] = flags[verbatim + len(plain)] = edges[verbatim]
        super().__init__(plain + source, *both)
        self._twins, ends = twins, changed[:, 1] + len(plain)
        self._changes.frombytes(twins[ends].tobytes() + ends.tobytes())

    @cached_property
    def starts(self) -> Offsets:
        """If the same 512 characters follow many starts, only the first and last 32 are kept.

        Otherwise a source that repeats one line would need a cursor in every copy. The cost is that
        a quote of over 512 characters may be unable to start in one of the middle copies.
        """
        starts = self.all_starts
        if len(starts) <= _MAX_COPIES**2:
            return starts
        hashes = self.codes.astype(np.uint64)
        for round_, factor in enumerate(_FACTORS):
            hashes[: -(2**round_)] += hashes[2**round_ :] * factor
        order = np.argsort(hashes := hashes[starts], kind="stable")
        hashes, half, is_kept = hashes[order], _MAX_COPIES // 2, np.ones(len(starts), bool)
        is_kept[order[half:-half][hashes[: -2 * half] == hashes[2 * half :]]] = False
        return starts.compress(is_kept)

    def key(self, spelling: str) -> str:
        return folded(spelling)

    def occurrences(self, key: str) -> Iterator[CharSpan]:
        if not key or SOURCE_BREAK in key:
            return
        starts = self.all_starts
        starts = starts[: starts.searchsorted(np.int32(self._folded_length - len(key)))]
        starts = starts[self.codes[starts] == ord(key[0])]
        ends = starts + len(key)
        likely = starts[self.is_end[ends] & (self.codes[ends - 1] == ord(key[-1]))]
        for start in likely.data:
            if self.text.startswith(key, start):
                yield self._in_source(start), self._in_source(start + len(key))

    def spells(self, place: CharSpan, spelling: str) -> bool:
        start, end = (each + self._source_at for each in place)
        cursors = self.with_twins([start])
        for char in spelling:
            cursors = self.with_twins([at + 1 for at in cursors if self.text[at] == char])
        return end in cursors

    def spellings(self, key: str) -> Iterable[str]:
        at, occurrences = self._source_at, islice(self.occurrences(key), _SPELLED_OCCURRENCES)
        return {key, *(self.text[at + start : at + end] for start, end in occurrences)}

    def _in_source(self, offset: int) -> int:
        return offset if self._twins is None else int(self._twins[offset]) - self._source_at


def _shared_points(
    length: int, changes: NDArray[np.int32]
) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """The source's offsets outside any changed segment, and the same points in the folded text."""
    starts, ends, lengths = changes.T
    depth, growth = np.zeros(length + 1, np.int8), np.zeros(length + 1, np.int32)
    depth[starts + 1] += 1
    depth[ends] -= 1
    growth[ends] = lengths - (ends - starts)
    points = np.flatnonzero(depth[:-1].cumsum(dtype=np.int8) == 0)
    return points, points + growth.cumsum(dtype=np.int32)[points]


def _word_boundaries(codes: NDArray[np.uint32], characters: list[int]) -> tuple[Flags, Flags]:
    """For each offset, whether a quote may start there, and whether one may end there.

    A quote starts and ends at word boundaries, and not with whitespace. In a script without spaces,
    each character is a word. A combining mark stays with its base character.
    """
    table = np.zeros(characters[-1] + 1, np.uint8)
    table[characters] = [_kind(chr(code)) for code in characters]
    own = np.append(np.uint8(_SPACE), table[codes])
    bases = np.where(own == _MARK, 0, np.arange(len(own), dtype=np.int32))
    kinds = own[np.maximum.accumulate(bases)]
    before, after = kinds[:-1], kinds[1:]
    joined = (before == _LETTER) & (after == _LETTER) | (own[1:] == _MARK)
    joined[1:] |= (codes[:-1] == _JOINER) & (after[1:] != _SPACE)
    return ~joined & (after != _SPACE), ~joined & (before != _SPACE)


@lru_cache(maxsize=65_536)
def _kind(char: str) -> int:
    if _ATTACHED.match(char):
        return _MARK
    if (char.isalnum() or char == "_") and not _UNSPACED.match(char):
        return _LETTER
    return _SPACE if char.isspace() or char == SOURCE_BREAK else _OTHER
