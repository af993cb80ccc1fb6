"""Indexes a source's words. A quote may write them verbatim or folded."""

from collections.abc import Iterable, Iterator
from functools import cached_property, lru_cache
from itertools import islice

import numpy as np
import regex
from numpy.typing import NDArray

from endstop.contract.request import SOURCE_BREAK
from endstop.grammar_cache.source.characters import Flags, classified, code_points, kinds_before
from endstop.grammar_cache.source.folding import fold, folded
from endstop.grammar_cache.source.index import CharSpan, Index, Offsets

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
        is_start, is_end = _word_boundaries(codes := code_points(source))
        plain, (ends, verbatim), (plain_ends, in_plain) = fold(source, codes)
        self._folded_length = at = len(plain)
        self._source_at = at if len(ends) else 0
        if not len(ends):
            super().__init__(source, is_start, is_end)
            return
        twins = np.arange(at + len(source), dtype=np.int32)
        own = twins[:at][in_plain]
        twins[:at][in_plain] = twins[at:][verbatim]
        twins[at:][verbatim] = own
        both = np.zeros((2, len(twins)), bool)
        for flags, edges in zip(both, (is_start, is_end), strict=True):
            flags[:at][in_plain], flags[at:] = edges[verbatim], edges & verbatim
        super().__init__(plain + source, *both)
        self._twins = twins
        self._changes.frombytes(np.append(plain_ends, ends + at).astype(np.int32).tobytes())

    @cached_property
    def starts(self) -> Offsets:
        """If the same 512 characters follow many starts, only the first and last 32 are kept.

        Otherwise a source that repeats one line would need a cursor in every copy. The cost is that
        a quote of over 512 characters may be unable to start in one of the middle copies.
        """
        starts = self.all_starts
        if len(starts) <= _MAX_COPIES**2 or not _may_have_many_copies(self.codes, starts):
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
        starts = starts[self.codes.take(starts) == ord(key[0])]
        ends = starts + len(key)
        likely = starts[self.is_end.take(ends) & (self.codes.take(ends - 1) == ord(key[-1]))]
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


def _may_have_many_copies(codes: NDArray[np.uint32], starts: Offsets) -> bool:
    """A quick test of 16 of the 512 characters after each start. Most sources fail it."""
    low_bytes = codes.astype(np.uint8).tobytes() + bytes(512)
    words = np.ndarray(len(codes) + 504, np.uint64, low_bytes, strides=1)
    hashes = words[starts] * _FACTORS[0] + words[504:][starts] * _FACTORS[1]
    hashes = np.sort((hashes >> 32).astype(np.uint32))
    return bool((hashes[_MAX_COPIES:] == hashes[:-_MAX_COPIES]).any())


def _word_boundaries(codes: NDArray[np.uint32]) -> tuple[Flags, Flags]:
    """For each offset, whether a quote may start there, and whether one may end there.

    A quote starts and ends at word boundaries, and not with whitespace. In a script without spaces,
    each character is a word. A combining mark stays with its base character.
    """
    own = classified(codes, _kind)
    kinds = kinds_before(own, is_mark := own == _MARK, _SPACE)
    before, after = kinds[:-1], kinds[1:]
    joined = (before == _LETTER) & (after == _LETTER) | is_mark
    joined[1:] |= (codes[:-1] == _JOINER) & (after[1:] != _SPACE)
    return ~joined & (after != _SPACE), ~joined & (before != _SPACE)


@lru_cache(maxsize=65_536)
def _kind(char: str) -> int:
    if _ATTACHED.match(char):
        return _MARK
    if (char.isalnum() or char == "_") and not _UNSPACED.match(char):
        return _LETTER
    return _SPACE if char.isspace() or char == SOURCE_BREAK else _OTHER
