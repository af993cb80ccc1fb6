"""The number, date or time that a whole text spells, and a text's form without case and spacing."""

import re
from contextlib import suppress
from datetime import date, datetime, time
from decimal import Decimal
from functools import lru_cache
from typing import Literal, NamedTuple

import regex

from endstop.grammar_cache.source.dates import read_dates
from endstop.grammar_cache.source.folding import folded
from endstop.grammar_cache.source.numbers import CURRENCY, numeral_values
from endstop.grammar_cache.source.times import read_datetimes, read_times

DateOrder = Literal["day first", "month first"]
Moment = date | time | datetime

_LONGEST = 100
_NEXT_TO_PUNCTUATION = re.compile(r"(?!(?<=\d[.,]) \d|(?<=\d) [.,]\d)(?: (?!\w)|(?<!\w) )")
_FULL_WIDTH = str.maketrans("０１２３４５６７８９．，", "0123456789.,")
_JSON_NUMBER = re.compile(r"-?(?:0|[1-9]\d*)(?:\.\d+)?(?:[eE][-+]?\d{1,3})?", re.ASCII)
_CURRENCY = regex.compile(CURRENCY)
_NUMERAL = re.compile(r"[-(]? ?(?P<digits>[.,]?\d(?:[\d.,' ]*\d)?) ?[-)]?")
_YEAR_LAST = re.compile(r"(\d\d?)[-/. ](\d\d?)[-/. ](?:\d\d){1,2}(?!\d)")
_WEEKDAY = re.compile(r"\A(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*[.,]* ", re.IGNORECASE)
_READERS = {"date": read_dates, "time": read_times, "date-time": read_datetimes}
_KINDS: dict[str, type[Moment]] = {"date": date, "time": time, "date-time": datetime}


class NumberText(str):
    """A label that was a number where the schema wants a string. 8.7 may stand for "8.70"."""


class Amount(NamedTuple):
    value: Decimal
    currency: str | None


@lru_cache(maxsize=4096)
def plain(text: str) -> str:
    """A space between two words or two numbers stays, since "1 2" isn't "12"."""
    return _NEXT_TO_PUNCTUATION.sub("", folded(text).strip().casefold())


@lru_cache(maxsize=4096)
def amount_in(text: str) -> Amount | None:
    """Returns None unless the text is one number, with at most a sign and a currency.

    Where a point or a comma could be either mark, as in 1.250, the point is the decimal mark.
    """
    if len(text := folded(text).strip().translate(_FULL_WIDTH)) > _LONGEST:
        return None
    currencies = _CURRENCY.findall(text)
    numeral = _CURRENCY.sub("", text).strip().removeprefix("+")
    currency = currencies[0].rstrip(".") if currencies else None
    if len(currencies) > 1:
        return None
    if _JSON_NUMBER.fullmatch(numeral):
        return Amount(Decimal(numeral), currency)
    if not (found := _NUMERAL.fullmatch(numeral)) or numeral.count("(") != numeral.count(")"):
        return None
    digits = found["digits"]
    if not (readings := numeral_values(digits, "")):
        return None
    return Amount(Decimal(("" if digits == numeral else "-") + readings[0]), currency)


@lru_cache(maxsize=4096)
def moment_in(text: str, kind: str, order: DateOrder | None = None) -> Moment | None:
    """Returns None unless the whole text is a date, time or date-time with only one meaning."""
    if len(text := _WEEKDAY.sub("", folded(text).strip())) > _LONGEST:
        return None
    if not text.isdigit():
        with suppress(ValueError):
            return _KINDS[kind].fromisoformat(text.upper())
    if kind == "date" and (whole := moment_in(text, "date-time", order)):
        # A spreadsheet or a data frame may write a date with a time of midnight.
        assert isinstance(whole, datetime)
        return whole.date() if whole.time() == time() else None
    spans = ((0, len(text)), (0, len(text.rstrip("."))))
    readings = [value for value, span in _READERS[kind](text) if span in spans]
    if kind != "time":
        if found := _YEAR_LAST.match(text):
            orders = {order} if order else {"day first", "month first"}
            readings = [each for each in readings if _orders(found, each) & orders]
        if len({each[:10] for each in readings}) > 1:
            return None
    # The first reading of a time is on the 24-hour clock, and has the fraction and the zone.
    with suppress(ValueError, IndexError):
        return _KINDS[kind].fromisoformat(readings[0])
    return None


def order_shown_by(text: str) -> DateOrder | None:
    """13/03/2017 shows that its writer puts the day first, and 04/03/2017 shows nothing."""
    if not (found := _YEAR_LAST.match(text.strip())):
        return None
    first, second = int(found[1]) > 12, int(found[2]) > 12
    return None if first == second else "day first" if first else "month first"


def _orders(found: re.Match[str], iso: str) -> set[str]:
    written, month, day = (int(found[1]), int(found[2])), int(iso[5:7]), int(iso[8:10])
    orders = {"day first": (day, month), "month first": (month, day)}
    return {name for name, pair in orders.items() if pair == written}
