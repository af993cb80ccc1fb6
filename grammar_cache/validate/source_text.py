"""What may be quoted from a source. The masks and the final check both read it from here."""

from collections.abc import Iterator
from decimal import Decimal
from functools import cached_property, lru_cache

import numpy as np
import regex
from numpy.typing import NDArray

Span = tuple[int, int]

_UNSPACED = regex.compile(
    # Korean has spaces, but joins its particles to the word before them.
    r"[\p{scx=Han}\p{scx=Hiragana}\p{scx=Katakana}\p{Hangul}\p{Bopomofo}\p{Yi}\p{Tibetan}\p{lb=SA}]"
)
_ATTACHED = regex.compile(r"[\p{GCB=Extend}\p{GCB=SpacingMark}\p{GCB=ZWJ}\p{GCB=V}\p{GCB=T}]")
_SPACE, _OTHER, _LETTER, _MARK = range(4)
_JOINER = 0x200D

_NUMERAL = regex.compile(
    r"((?<![\w.,%)-])[-−]\p{Sc}?)?"
    r"((?:(?<![\w.])\.)?\d++(?:[.,]\d++|['’\u00a0\u202f\u2009]\d{3}(?!\d))*+)"
    r"([eE][+-]?\d{1,2}(?!\w))?"
)
_GROUPED = {
    ".": regex.compile(r"(?:\d*|(?!0)\d{1,3}(?:(?:,\d\d)*,\d{3})+)(?:\.\d+)?"),
    ",": regex.compile(r"(?:\d+|(?!0)\d{1,3}(?:\.\d{3})+)(?:,\d+)?"),
}
"""By the decimal mark. The first that fits is taken, so 1,234 is over 1,000 and 1.234 isn't."""
_LONGEST_NUMERAL = 100


class SourceText:
    def __init__(self, text: str) -> None:
        self.text = text

    @cached_property
    def edges(self) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        """For each offset, whether a quote may start there, and whether one may end there.

        That is between words, and not on a space. In a script without spaces, each character is
        a word. A combining mark stays with its character.
        """
        codes = np.frombuffer(f" {self.text} ".encode("utf-32-le", "surrogatepass"), np.uint32)
        table = np.zeros(codes.max() + 1, np.uint8)
        table[codes] = 1
        distinct = np.flatnonzero(table)
        table[distinct] = [_kind(chr(code)) for code in distinct.tolist()]
        own = table[codes]
        kinds = own[np.maximum.accumulate(np.where(own == _MARK, 0, np.arange(len(own))))]
        before, after = kinds[:-1], kinds[1:]
        joined = (before == _LETTER) & (after == _LETTER) | (own[1:] == _MARK)
        joined |= (codes[:-1] == _JOINER) & (after != _SPACE)
        return ~joined & (after != _SPACE), ~joined & (before != _SPACE)

    @cached_property
    def numbers(self) -> list[tuple[Decimal, Span]]:
        """Each number that is written in digits."""
        return [each for found in _NUMERAL.finditer(self.text) for each in _readings(found)]

    @cached_property
    def _first_spans(self) -> dict[Decimal, Span]:
        return dict(reversed(self.numbers))

    def span_of(self, value: str | int | Decimal) -> Span | None:
        """The first place from which the value may be quoted."""
        if not isinstance(value, str):
            return self._first_spans.get(Decimal(value))
        (starts, ends), start = self.edges, -1
        while value and (start := self.text.find(value, start + 1)) >= 0:
            if starts[start] and ends[start + len(value)]:
                return start, start + len(value)
        return None


@lru_cache(maxsize=65_536)
def _kind(char: str) -> int:
    if _ATTACHED.match(char):
        return _MARK
    if (char.isalnum() or char == "_") and not _UNSPACED.match(char):
        return _LETTER
    return _SPACE if char.isspace() else _OTHER


def _readings(found: regex.Match[str]) -> Iterator[tuple[Decimal, Span]]:
    sign, digits = "-" * bool(found[1]), regex.sub(r"[^\d.,]", "", found[2])
    mark = next((mark for mark, form in _GROUPED.items() if form.fullmatch(digits)), None)
    if mark and len(digits) <= _LONGEST_NUMERAL:
        plain = digits.replace("," if mark == "." else ".", "").replace(mark, ".")
        yield Decimal(sign + plain + (found[3] or "")), found.span()
    # A date such as 5.3.2024 is several numbers, and so may 7,12 be.
    if not mark or (mark == "," and "." not in digits):
        for part in regex.finditer(r"(?<![\d.])\d+\.\d+(?![.\d])|\d+", found[2]):
            if len(part[0]) <= _LONGEST_NUMERAL:
                yield Decimal(part[0]), (found.start(2) + part.start(), found.start(2) + part.end())
