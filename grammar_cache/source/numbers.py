"""Finds the numbers in a source, in every plausible reading of their separators and signs."""

import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from decimal import Decimal
from functools import lru_cache

import numpy as np
import regex

from endstop.grammar_cache.source.index import CharSpan, ValueIndex
from endstop.grammar_cache.source.scanning import scan

_LONGEST = 200
_MAX_GROUPS = 6
"""More space-separated groups of three digits than this are a list, and not one number."""
_CONTEXT = 12
"""How many characters on each side of a numeral are searched for its sign."""

_NUMERAL = re.compile(
    r"((?:(?<![\w.])\.)?\d++(?:[.,٫٬．]\d++|['’ʼ\u00a0\u202f\u2009，]\d{3}(?!\d))*+)"
    r"([eE][-+−]?\d{1,3}(?!\w))?"
)
_SEPARATORS = str.maketrans("٫．٬'’ʼ\u00a0\u202f\u2009 ，", "..________,")
_GROUPED = {
    mark: re.compile(
        rf"(?:\d*|(?!0)\d{{1,3}}(?:(?:{group}\d\d)*{group}\d{{3}})+)(?:\{mark}[\d_]+)?"
    )
    for mark, group in ((".", "[,_]"), (",", "[._]"))
}
"""The pattern of a well-formed numeral, for each decimal mark."""
_PART = re.compile(r"(?<![\d.])\d++\.\d++(?!\.\d)|\d+")
_NEXT_GROUP = re.compile(r" \d{3}(?:[.,]\d+)?")
_UNAMBIGUOUS = re.compile(r"(?:0|[1-9][0-9]{0,99})(?:\.(?![0-9]{3}$)[0-9]{1,99})?").fullmatch
_PAIR = re.compile(r"[1-9]\d*,[1-9]\d?").fullmatch
_SHAPES = str.maketrans("123456789", "0" * 9)

_DASHES = "-‐‑‒–—−﹣－"
_GAP = r"[^\S\r\n]?"
_CODES = (
    "USD|EUR|GBP|JPY|CNY|RMB|CHF|CAD|AUD|NZD|INR|SGD|HKD|MYR|SEK|NOK|DKK|PLN|CZK|HUF|BRL|MXN|ZAR"
    r"|KRW|TRY|RUB|AED|IDR|THB|PHP|RM|Rs\.?|Rp\.?|kr\.?|Fr\.|zł"
)
CURRENCY = rf"(?:[A-Z]{{0,2}}\p{{Sc}}|(?<!\p{{L}})(?:{_CODES}))"
_MAY_BE_SIGNED = re.compile(rf"[{_DASHES}(（△▲]|[CD][Rr]|[mM]inus|gative")
_LEADING = regex.compile(
    rf"(?<![{_DASHES}])(?P<dash>[{_DASHES}])(?P<gap>{_GAP})(?:{CURRENCY}{_GAP})?\Z"
    rf"|(?:[△▲]|[mM]inus\s|gative\s)(?:{CURRENCY}{_GAP})?\Z"
)
_TRAILING = regex.compile(
    rf"(?:{_GAP}{CURRENCY})?(?P<gap>{_GAP})(?:(?P<dash>[{_DASHES}])|[CD][Rr])"
)
_GOES_ON = regex.compile(rf"[\w{_DASHES}\p{{Sc}}]|\.\d")
_OPENING = regex.compile(rf"[(（]{_GAP}(?:{CURRENCY}{_GAP})?\Z")
_CLOSING = regex.compile(rf"{_GAP}(?:{CURRENCY}|%)?{_GAP}[)）]")
_AFTER_CURRENCY = regex.compile(rf"{CURRENCY}{_GAP}\Z")
_BEFORE_UNIT = regex.compile(rf"{_GAP}(?:{CURRENCY}|%)(?!\p{{L}})")
_IN_A_ROW = re.compile(r"\S,\Z"), re.compile(r",\S")
_AFTER_WORD = regex.compile(r"[\p{Latin}\p{Greek}\p{Cyrillic}_)]\Z")
_AFTER_AMOUNT = regex.compile(rf"\d{_GAP}{CURRENCY}{_GAP}\Z")
_AFTER_NUMBER = re.compile(r"[\d%]\Z")


class NumberIndex(ValueIndex):
    """Each line of the index is a number with its most trailing zeros, such as `12.50`."""

    def __init__(self, source: str) -> None:
        occurrences, lines = dict[str, list[CharSpan]](), dict[str, None]()
        self._with_exponents = defaultdict[str, list[str]](list)
        for spelling, spans in _Reader(source).occurrences.items():
            key, line = _key_and_line(spelling)
            occurrences[key] = occurrences[key] + spans if key in occurrences else spans
            lines[line] = None
            if "e" in line:
                self._with_exponents[key].append(line)
        super().__init__(occurrences, lines)
        # A quote may omit trailing zeros, and the point too if only zeros follow it.
        ends = np.flatnonzero(self.is_end)[[("." in line and "e" not in line) for line in lines]]
        while len(ends := ends[self.codes[ends - 1] == ord("0")] - 1):
            self.is_end[ends - (self.codes[ends - 1] == ord("."))] = True

    def key(self, spelling: str) -> str:
        return _key_and_line(spelling)[0]

    def spellings(self, key: str) -> Iterable[str]:
        return _key_and_line(key)[1], *self._with_exponents.get(key, ())


def _key_and_line(spelling: str) -> tuple[str, str]:
    if "e" in spelling or "E" in spelling:
        value = Decimal(spelling)
        is_short = abs(value.adjusted()) < 1000
        return _key_and_line(f"{value:f}")[0] if is_short else spelling, spelling
    whole, _, fraction = spelling.partition(".")
    key = f"{whole}.{fraction}".rstrip("0").removesuffix(".")
    return "0" if key == "-0" else key, f"{whole}.{fraction:0<2}"


class _Reader:
    def __init__(self, source: str) -> None:
        self.occurrences = defaultdict[str, list[CharSpan]](list)
        """The spans of each number, keyed by its JSON spelling."""
        self._source = source
        # All digits become 0, so that the contexts in a table repeat and hit the caches below.
        self._shape = source.translate(_SHAPES)
        row: list[re.Match[str]] = []
        for found in scan(_NUMERAL, source):
            (start, end), numeral = found.span(), found[0]
            values = (
                (numeral,) if _UNAMBIGUOUS(numeral) else numeral_values(found[1], found[2] or "")
            )
            self._add(values, start, end)
            if not values or ("," in numeral and self._may_be_a_list(found)):
                self._add_parts(found)
            if row and not (
                _NEXT_GROUP.fullmatch(source, start - 1, end)
                and row[-1].end() == start - 1
                and row[-1][0].isdigit()
            ):
                if len(row) > 1:
                    self._add_spaced(row)
                row = []
            row[_MAX_GROUPS:] = [found]
        self._add_spaced(row)

    def _add(self, values: tuple[str, ...], start: int, end: int) -> None:
        before, after = self._around(start, end)
        positive, widths = _sign(before, not self._source[start:end].isdigit(), after)
        for value in values:
            is_zero = not value.partition("e")[0].strip("0.")
            if positive or is_zero:
                self.occurrences[value].append((start, end))
            if widths and not is_zero:
                self.occurrences[f"-{value}"].append((start - widths[0], end + widths[1]))

    def _add_spaced(self, row: list[re.Match[str]]) -> None:
        """A space may group digits or separate numbers, so each sub-sequence is a reading."""
        for last in range(1, len(row) if len(row) <= _MAX_GROUPS else 0):
            for first in row[:last]:
                start, end = first.start(), row[last].end()
                self._add(numeral_values(self._source[start:end], ""), start, end)

    def _add_parts(self, found: re.Match[str]) -> None:
        """A date such as 5.3.2024 is several numbers."""
        for part in _PART.finditer(self._source, *found.span(1)):
            values = (part[0],) if _UNAMBIGUOUS(part[0]) else numeral_values(part[0], "")[:1]
            self._add(values, *part.span())

    def _may_be_a_list(self, found: re.Match[str]) -> bool:
        """`7,12` may be two numbers, and so may any in a row of CSV. An amount of money isn't."""
        return _is_in_a_list(*self._around(*found.span()), bool(_PAIR(found[0])))

    def _around(self, start: int, end: int) -> tuple[str, str]:
        shape = self._shape
        return shape[max(start - _CONTEXT, 0) : start], shape[end : end + _CONTEXT]


@lru_cache(maxsize=4096)
def numeral_values(numeral: str, exponent: str) -> tuple[str, ...]:
    """The numeral's JSON spellings, taking first a point and then a comma as the decimal mark."""
    if len(numeral) > _LONGEST:
        return ()
    if not (numeral + exponent).isascii():
        numeral, exponent = _in_ascii(numeral), _in_ascii(exponent.replace("−", "-"))
    if numeral.isdigit():
        found = [numeral.lstrip("0") or "0"]
    else:
        numeral, found = numeral.translate(_SEPARATORS), []
        for mark, form in _GROUPED.items():
            if form.fullmatch(numeral):
                whole, _, fraction = (re.sub(r"\D", "", each) for each in numeral.partition(mark))
                found.append((whole.lstrip("0") or "0") + f".{fraction}" * bool(fraction))
    if exponent:
        found = [each + exponent.lower() for each in found]
        found = [each for each in found if math.isfinite(float(each))]
        found += [f"{Decimal(each):f}" for each in found]
    return tuple(dict.fromkeys(found))


def _in_ascii(text: str) -> str:
    return "".join(str(unicodedata.decimal(char, char)) for char in text)


@lru_cache(maxsize=4096)
def _is_in_a_list(before: str, after: str, otherwise: bool) -> bool:
    if _AFTER_CURRENCY.search(before) or _BEFORE_UNIT.match(after):
        return False
    return bool(_IN_A_ROW[0].search(before) or _IN_A_ROW[1].match(after) or otherwise)


@lru_cache(maxsize=4096)
def _sign(before: str, has_separator: bool, after: str) -> tuple[bool, tuple[int, int] | None]:
    """Whether the number may be positive, and its sign's (left, right) width if it may have one."""
    if not _MAY_BE_SIGNED.search(before + after):
        return True, None
    if minus := _LEADING.search(before):
        earlier, width = before[: minus.start()], (len(minus[0]), 0)
        if not minus["dash"]:
            return True, width
        if _AFTER_CURRENCY.search(earlier) and not _AFTER_AMOUNT.search(earlier):
            return bool(minus["gap"]) or (earlier[-1].isalpha() and not has_separator), width
        if _AFTER_NUMBER.search(earlier):
            return True, None  # The dash is part of a range, a date or a code.
        if _AFTER_WORD.search(earlier):
            is_hyphen = minus[0] == "-" and not has_separator
            return True, None if is_hyphen else width
        # Before a space, the dash may be a bullet or punctuation. After `5€` it may mark a range.
        is_loose = minus["gap"] and minus["dash"] != "−"
        return bool(is_loose or _AFTER_CURRENCY.search(earlier)), width
    if (opening := _OPENING.search(before)) and (closing := _CLOSING.match(after)):
        return True, (len(opening[0]), len(closing[0]))
    if (minus := _TRAILING.match(after)) and not _GOES_ON.match(after, minus.end()):
        is_range = re.match(r" \d", after[minus.end() :])
        is_sure = minus["dash"] and has_separator and not (minus["gap"] or is_range)
        return not is_sure, None if minus["gap"] and is_range else (0, len(minus[0]))
    return True, None
