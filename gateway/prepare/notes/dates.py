"""Lists a text's dates in the standard form.

Under `format: date`, a small model starts to copy `13/03/2017`, and the masks make that the year
1303. Telling the model the format doesn't prevent this, but giving it the date to copy does.
"""

import re
from collections import defaultdict

from endstop.grammar_cache.source.dates import read_dates

_MOST_DATES = 16
_NUMERIC = re.compile(r"(\d{1,4}) ?([-/.]) ?(\d\d?) ?\2 ?(\d{1,4})")
_SAYS_MONTH_FIRST = re.compile(r"(?i)\bmm?[-/.]dd?[-/.]yy|\bmonth[- ]first")
_SAYS_DAY_FIRST = re.compile(r"(?i)\bdd?[-/.]mm?[-/.]yy|\bday[- ]first")
_STATES = (
    "A[KLRZ]|C[AOT]|D[CE]|FL|GA|HI|I[ADLN]|K[SY]|LA|M[ADEINOST]|N[CDEHJMVY]|O[HKR]|PA|RI|S[CD]"
    "|T[NX]|UT|V[AT]|W[AIVY]"
)
# A state with its ZIP code, a telephone number, or the country's name.
_AMERICAN = re.compile(
    rf"\b(?:{_STATES}) \d{{5}}\b|(?<![\d-])(?:\([2-9]\d\d\) ?|[2-9]\d\d-)[2-9]\d\d-\d{{4}}\b"
    r"|\bUSA\b|\bUnited States\b"
)
_ALONE = re.compile(r"(?<!\w)(?<!\w[-/.])[\d/.-]{5,8}(?<=\d)(?![-/.]?\w)", re.ASCII)


def date_note(text: str, instructions: str = "") -> str:
    """The note is empty if the text has no date in another form, or too many dates to list."""
    readings: dict[str, dict[str, None]] = defaultdict(dict)
    last = (0, 0)
    for date, span in sorted(read_dates(text), key=lambda reading: (reading[1][0], -reading[1][1])):
        if (span == last or span[0] >= last[1]) and _is_clearly_a_date(text, *span, date):
            readings[text[slice(*span)]][date], last = None, span
    if len(readings) > _MOST_DATES or all(each in dates for each, dates in readings.items()):
        return ""
    month_first = _is_month_first(f"{instructions}\n{text}", list(readings))
    listed = (_in_order(spelling, list(dates), month_first) for spelling, dates in readings.items())
    return f"The dates in the text are: {', '.join(dict.fromkeys(listed))}."


def _is_clearly_a_date(text: str, start: int, end: int, date: str) -> bool:
    """Stricter than quoting is, since a note would make a code or a bare day look like a date."""
    spelling = text[start:end]
    if _NUMERIC.fullmatch(spelling):
        return date[:4] in spelling or bool(_ALONE.match(text, start))
    numbers = re.findall(r"\d+", spelling)
    has_year = date[:4] in numbers or date[2:4] in numbers[1:]
    return has_year and any(map(str.isalpha, spelling))


def _is_month_first(text: str, spellings: list[str]) -> bool:
    """Decides by what the text says, then by its other dates, then by signs of US origin."""
    parts = [found for each in spellings if (found := _NUMERIC.fullmatch(each))]
    parts = [each for each in parts if len(each[1]) <= 2]
    for month_first, day_first in (
        (_SAYS_MONTH_FIRST.search(text), _SAYS_DAY_FIRST.search(text)),
        (any(int(each[3]) > 12 for each in parts), any(int(each[1]) > 12 for each in parts)),
    ):
        if bool(month_first) != bool(day_first):
            return bool(month_first)
    return bool(_AMERICAN.search(text))


def _in_order(spelling: str, dates: list[str], month_first: bool) -> str:
    """Every reading of one spelling, the likeliest first."""
    if month_first and (parts := _NUMERIC.fullmatch(spelling)) and len(parts[1]) <= 2:
        month_and_day = f"-{parts[1]:0>2}-{parts[3]:0>2}"
        dates = sorted(dates, key=lambda date: not date.endswith(month_and_day))
    return " or ".join(dates)
