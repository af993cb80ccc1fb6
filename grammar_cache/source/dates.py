"""Finds the dates in a source. An ambiguous one, such as 3/4/24, has each possible reading."""

import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import date
from functools import lru_cache
from itertools import islice

from endstop.grammar_cache.source.index import CharSpan
from endstop.grammar_cache.source.scanning import scan

Reading = tuple[str, CharSpan]

# English, German, French, Spanish, Italian, Portuguese, Dutch, Malay, and Russian's genitive.
_MONTH_NAMES = (
    "january januar jänner janvier enero gennaio janeiro januari января",
    "february februar février fevrier febrero febbraio fevereiro februari февраля",
    "march märz maerz mrz mars marzo março maart mrt mac maret марта",
    "april avril abril aprile апреля",
    "may mai mayo maggio maio mei мая",
    "june juni juin junio giugno junho июня",
    "july juli juillet julio luglio julho julai июля",
    "august août aout agosto augustus ogos agustus августа",
    "september septembre septiembre settembre setembro сентября",
    "october oktober octobre octubre ottobre outubro октября",
    "november novembre noviembre novembro ноября",
    "december dezember décembre decembre diciembre dicembre dezembro disember desember декабря",
)
_MONTHS = {
    name[:length]: number
    for number, names in enumerate(_MONTH_NAMES, 1)
    for name in names.split()
    for length in (3, 4, None)
    if name[:length] != "jui"
}
_ORDINALS = [
    *("first", "second", "third", "fourth", "fifth", "sixth", "seventh", "eighth", "ninth"),
    *("tenth", "eleventh", "twelfth", "thirteenth", "fourteenth", "fifteenth", "sixteenth"),
    *("seventeenth", "eighteenth", "nineteenth", "twentieth"),
]
_ORDINALS += [*(f"twenty-{each}" for each in _ORDINALS[:9]), "thirtieth", "thirty-first"]
_ORDINAL_DAYS = {word: day for day, word in enumerate(_ORDINALS, 1)}
_MAX_YEARS = 4

_MARK = r"\s?[-/.‐‑–／\\]\s?"
# The lookahead lets matches overlap, which is needed for ranges such as 1.2.2024-3.2.2024.
_NUMERIC = re.compile(
    rf"(?<!\d)(?=((\d{{1,4}})(?P<mark>{_MARK}|\s)(\d\d?)(?P<other>{_MARK}|\s)(\d{{1,4}})(?!\d)))"
)
_CJK = re.compile(r"(?<!\d)(?:(\d{4}|\d\d)\s?[年년]\s?)?(\d\d?)\s?[月월]\s?(\d\d?)\s?[日일号]?")
_COMPACT = re.compile(r"(?<![\d.])(\d{8})(?:\d{4}|\d{6})?(?!\d)")
_SHORT_COMPACT = re.compile(r"(?<![\w.])\d{6}(?!\w|\.\d)")
_DAY_AND_MONTH = re.compile(
    r"(?<![\d/])(\d\d?)/(\d\d?)(?![\d/])|(?<![\d.])(\d\d?)\.(\d\d?)\.(?!\d)"
)
_WORD = re.compile(r"(?<![^\W\d_])[^\W\d_]{3,10}+(?![^\W\d_])")
_YEAR = re.compile(r"(?<![\d.,])(?:19|20)\d\d(?![.,]?\d)")

_GAP = r"[-\s/.,–]{0,3}"
_DAY = rf"(?:(?<!\d)\d\d?(?!\d)(?:st|nd|rd|th|er|[ºo°]\b)?|\b(?:{'|'.join(_ORDINALS)})\b)"
_DAYS = rf"(?P<day>{_DAY})(?:\.?\s?(?:[-–&]|to|and|bis|au|al)\s?(?P<last>{_DAY}))?"
_THEN_YEAR = rf"{_GAP}(?:(?:del?|of)\s)?['’]?(?P<year>\d{{4}}|\d\d(?!\s?:\s?\d))(?!\d)"
_DAYS_BEFORE = re.compile(rf"{_DAYS}{_GAP}(?:(?:day\s)?of\s|de\s)?\Z", re.IGNORECASE)
_DAYS_AFTER = re.compile(rf"{_GAP}(?:the\s)?{_DAYS}(?!:\d)", re.IGNORECASE)
_YEAR_BEFORE = re.compile(rf"(?<!\d)(?P<year>\d{{4}}){_GAP}\Z")
_YEAR_AFTER = re.compile(_THEN_YEAR, re.IGNORECASE)
_DAY_AND_YEAR_AFTER = re.compile(rf"{_GAP}(?P<day>{_DAY}){_THEN_YEAR}", re.IGNORECASE)
_LOOKBEHIND = 32


def read_dates(source: str) -> list[Reading]:
    """The dates as YYYY-MM-DD. A date with no year may have one that the source has elsewhere."""
    found, yearless = list[Reading](), list[tuple[int, int, CharSpan]]()
    for year, month, day, span in (*_numeric(source), *_named(source)):
        if year:
            found += ((each, span) for each in _iso_dates(year, month, day))
        else:
            yearless.append((month, day, span))
    if yearless:
        named = [each[0] for each in scan(_YEAR, source)]
        years = dict.fromkeys(named + [each[:4] for each, _ in found])
        taken = {at for _, span in found for at in range(*span)}
        for month, day, span in yearless:
            for year in islice(years, 0 if {span[0], span[1] - 1} <= taken else _MAX_YEARS):
                found += ((each, span) for each in _iso_dates(year, month, day))
    # Six digits are usually a code, so they count as a date only if the source has no other.
    for match in () if found else scan(_SHORT_COMPACT, source):
        for order in _orders(match[0][:2], match[0][2:4], match[0][4:]):
            found += ((each, match.span()) for each in _iso_dates(*order))
    return found


def _numeric(source: str) -> Iterator[tuple[str, int, int, CharSpan]]:
    for match in scan(_NUMERIC, source):
        mark, has_year = match["mark"].strip(), 4 in (len(match[2]), len(match[6]))
        if mark == match["other"].strip() and (mark or has_year or len(match[1]) == 8):
            yield from ((*each, match.span(1)) for each in _orders(*match.group(2, 4, 6)))
    for match in scan(_CJK, source):
        yield match[1] or "", int(match[2]), int(match[3]), match.span()
    for match in scan(_COMPACT, source):
        digits = match[1]
        orders = _orders(digits[:4], digits[4:6], digits[6:])
        orders += _orders(digits[:2], digits[2:4], digits[4:])
        yield from ((*each, match.span(1)) for each in orders if 1900 <= int(each[0]) < 2100)
    for match in scan(_DAY_AND_MONTH, source):
        first, second = (int(each) for each in match.groups() if each)
        yield from (("", first, second, match.span()), ("", second, first, match.span()))


def _orders(first: str, second: str, third: str) -> list[tuple[str, int, int]]:
    """Each (year, month, day) that three numbers could mean."""
    orders = []
    if len(first) <= 2 and len(third) in (2, 4):
        orders += [(third, int(second), int(first)), (third, int(first), int(second))]
    if len(third) <= 2 and len(first) in (2, 4):
        orders.append((first, int(second), int(third)))
    return orders


def _named(source: str) -> Iterator[tuple[str, int, int, CharSpan]]:
    for word in scan(_WORD, source):
        if not (month := _MONTHS.get(word[0].lower())):
            continue
        start, end = word.span()
        earlier = max(start - _LOOKBEHIND, 0)
        if before := _DAYS_BEFORE.search(source, earlier, start):
            year = _YEAR_AFTER.match(source, end)
            span = before.start(), year.end() if year else end
            yield from ((year["year"] if year else "", month, day, span) for day in _days(before))
            if year and len(year["year"]) == 4:
                continue
        if both := _DAY_AND_YEAR_AFTER.match(source, end):
            yield both["year"], month, _days(both)[0], (start, both.end())
        if (after := _DAYS_AFTER.match(source, end)) and (both or not before):
            years = (
                _YEAR_AFTER.match(source, after.end()),
                _YEAR_BEFORE.search(source, earlier, start),
            )
            for year in filter(None, years) if any(years) else years[:1]:
                span = min(start, (year or word).start()), max(after.end(), (year or word).end())
                yield from ((year["year"] if year else "", month, d, span) for d in _days(after))


def _days(match: re.Match[str]) -> list[int]:
    """The day of the month, or the first and last days of a range."""
    days = (match["day"], match.groupdict().get("last"))
    return [
        int(digits[0])
        if (digits := re.match(r"\d+", day))
        else _ORDINAL_DAYS.get(day.casefold(), 0)
        for day in days
        if day
    ]


@lru_cache(maxsize=4096)
def _iso_dates(year: str, month: int, day: int) -> tuple[str, ...]:
    """A two-digit year from 30 to 68 gets both centuries: it may be a birth or an expiry date."""
    number, found = int(year), []
    years = [number] * (number >= 1000)
    if len(year) == 2:
        years = [2000 + number] * (number < 69) + [1900 + number] * (number >= 30)
    for each in years:
        with suppress(ValueError):
            found.append(date(each, month, day).isoformat())
    return tuple(found)
