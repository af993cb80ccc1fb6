"""Folds a text to the plain spelling that models write: single spaces, ASCII quotes and NFC."""

import unicodedata
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import regex
from numpy.typing import NDArray

from endstop.contract.request import SOURCE_BREAK
from endstop.grammar_cache.source.characters import (
    Flags,
    Kinds,
    classified,
    code_points,
    kinds_before,
)

_PLAIN = str.maketrans(
    dict.fromkeys("‘’‚‛ʼʻ′´‹›＇", "'")
    | dict.fromkeys("“”„‟″«»＂", '"')
    | dict.fromkeys("‐‑‒–—―−﹘﹣－", "-")
    | {each: unicodedata.normalize("NFKC", each) for each in "ﬀﬁﬂﬃﬄﬅﬆĲĳ…"}
    | {"œ": "oe", "Œ": "OE"}
)
_INVISIBLE = "\u00ad\u200b\u2060\ufeff"
"""The soft hyphen and the zero-width spaces. Folding drops them after another character."""
_VISIBLE = str.maketrans("", "", _INVISIBLE)
_COMPOSING = regex.compile(r"[\p{M}\p{GCB=V}\p{GCB=T}]")
_BASE, _SPACE, _BREAK, _ACCENT, _HIDDEN = range(5)
_CHANGES_ALONE = 8
"""This bit is set in the kind of a character that folding changes even if nothing follows it."""
_JOINED_TO = {_SPACE: (_SPACE, _HIDDEN), _BASE: (_ACCENT, _HIDDEN)}
"""The kinds that continue a segment, by the kind of its first character."""


class Spelled(NamedTuple):
    """Where the segments that folding changes are, in one spelling of a text."""

    ends: NDArray[np.intp]
    is_outside: Flags
    """For each offset, whether it is outside those segments or at the edge of one."""


def folded(text: str) -> str:
    """Each segment is folded alone. A segment is whitespace, or a character with its accents."""
    if text.isascii() and text.isprintable() and "  " not in text:
        return text
    starts, joined = [], tuple[int, ...]()
    for at, char in enumerate(text):
        if (kind := _kind(char) & ~_CHANGES_ALONE) not in joined:
            starts.append(at)
            joined = _JOINED_TO.get(kind, ())
    return "".join([_plain(text[start:end]) for start, end in pairwise([*starts, len(text)])])


def fold(text: str, codes: NDArray[np.uint32]) -> tuple[str, Spelled, Spelled]:
    """Like `folded`, for a long text. Also finds the changes, in the text and in the result."""
    kinds = classified(codes, _kind)
    starts, ends = _segments(kinds)
    # Most segments are whitespace, and those that `_segments` finds always become one space.
    others = np.flatnonzero(kinds[starts] & ~np.uint8(_CHANGES_ALONE) != _SPACE)
    spans = zip(starts[others].tolist(), ends[others].tolist(), strict=True)
    units = [text[start:end] for start, end in spans]
    plains = ["" if (plain := _plain(unit)) == unit else plain for unit in units]
    lengths, is_other = np.ones(len(starts), np.intp), np.zeros(len(starts), bool)
    lengths[others], is_other[others] = list(map(len, plains)), True
    starts, ends, is_other, lengths = (a[lengths > 0] for a in (starts, ends, is_other, lengths))

    growth = lengths - (ends - starts)
    plain_ends = ends + np.cumsum(growth)
    before = _spelled(len(text), starts, ends)
    after = _spelled(len(text) + growth.sum(), plain_ends - lengths, plain_ends)
    result = np.empty(len(after.is_outside), np.uint32)
    result[after.is_outside] = codes[before.is_outside]
    result[plain_ends[~is_other] - 1] = ord(" ")
    written, lengths = code_points("".join(plains)), lengths[is_other]
    shifts = np.repeat(plain_ends[is_other] - np.cumsum(lengths), lengths)
    result[np.arange(len(written)) + shifts] = written
    return str(result.data, "utf-32-le", "surrogatepass"), before, after


def _segments(kinds: Kinds) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """The starts and ends of the segments that folding may change."""
    changes_alone, kinds = kinds >= _CHANGES_ALONE, kinds & ~np.uint8(_CHANGES_ALONE)
    is_hidden, is_attached = kinds == _HIDDEN, kinds >= _ACCENT
    joined = kinds_before(kinds, is_hidden, _BREAK) == _SPACE
    joined[:-1] &= (kinds == _SPACE) | is_hidden
    joined[:-1] |= is_attached & (kinds_before(kinds, is_attached, _BREAK)[:-1] == _BASE)
    joined[-1] = False
    here, ahead = joined[:-1], joined[1:]
    starts = np.flatnonzero((changes_alone | ahead) & ~here)
    return starts, np.flatnonzero((changes_alone | here) & ~ahead) + 1


def _spelled(length: int, starts: NDArray[np.intp], ends: NDArray[np.intp]) -> Spelled:
    edges = np.zeros(2 * len(starts) + 2, np.intp)
    edges[1:-1:2], edges[2:-1:2], edges[-1] = starts + 1, ends, length
    return Spelled(ends, np.repeat(np.arange(len(edges) - 1) & 1 == 0, np.diff(edges)))


@lru_cache(maxsize=65_536)
def _kind(char: str) -> int:
    kind = _BREAK if char == SOURCE_BREAK else _SPACE if char.isspace() else _BASE
    kind = _HIDDEN if char in _INVISIBLE else _ACCENT if _COMPOSING.match(char) else kind
    return kind | _CHANGES_ALONE * (_plain(char) != char)


@lru_cache(maxsize=4096)
def _plain(unit: str) -> str:
    if unit[0].isspace():
        return " "
    return unicodedata.normalize("NFC", (unit[0] + unit[1:].translate(_VISIBLE)).translate(_PLAIN))
