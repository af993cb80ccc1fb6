"""Finds the times and date-times in a source. A time has a zone only if the source gives one."""

import re
from bisect import bisect_left
from collections.abc import Iterator

from endstop.contract.request import SOURCE_BREAK
from endstop.grammar_cache.source.dates import Reading, read_dates
from endstop.grammar_cache.source.scanning import scan

_ZONES = {
    name: offset
    for offset, names in {
        "+00:00": "Z UTC GMT WET",
        "+01:00": "CET MEZ BST WEST",
        "+02:00": "CEST MESZ EET SAST",
        "+03:00": "EEST MSK",
        "+05:30": "IST",
        "+08:00": "SGT HKT MYT AWST",
        "+09:00": "JST KST",
        "+10:00": "AEST",
        "+11:00": "AEDT",
        "-04:00": "EDT",
        "-05:00": "EST CDT",
        "-06:00": "CST MDT",
        "-07:00": "MST PDT",
        "-08:00": "PST",
    }.items()
    for name in names.split()
}
_AM_PM = r"\s?(?P<half>[aApP])\.?\s?[mM]\b\.?"
_ZONE = (
    rf"(?:\s?\(?(?P<zone>{'|'.join(_ZONES)})(?![A-Za-z]))?"
    r"(?:\s?(?P<sign>[-+−])(?P<hours>[01]?\d)(?::?(?P<minutes>[034][05]))?(?![\d:]))?"
)
_SECOND = r"(?P<second>[0-5]\d)(?:[.,](?P<fraction>\d{1,9}))?"
_HOUR, _MINUTE = r"(?<!\d)(?P<hour>\d\d?)", r"(?P<minute>[0-5]\d)"
_CLOCKS = [
    re.compile(pattern + _ZONE)
    for pattern in (
        rf"{_HOUR} ?[:：] ?{_MINUTE}(?: ?[:：] ?{_SECOND})?(?!\d)(?:{_AM_PM})?",
        rf"(?<![:.]){_HOUR}(?:\.?{_MINUTE}(?:\.{_SECOND})?)?{_AM_PM}",
        rf"(?<![:.]){_HOUR}(?:\.?{_MINUTE})?\s?(?:Uhr|uur|hrs|hours|h|o['’]clock)\b(?! \d\d\b)",
        rf"{_HOUR} ?h ?{_MINUTE}(?!\d)",
        rf"(?:(?<=\bat )|(?<=\bum )|(?<=kl\. )){_HOUR}(?:\.{_MINUTE})?"
        r"(?![\d:]|\.\d|\s?[aApP]\.?[mM])",
        rf"(?<=\d{{8}})[T_ ]?(?P<hour>\d\d){_MINUTE}(?:{_SECOND})?(?!\d)",
        rf"(?P<half>[上下]午|午[前後]|晚上|오[전후])?\s?{_HOUR}\s?[時时点點시]"
        r"(?:\s?(?P<minute>[0-5]?\d)\s?[分분](?:\s?(?P<second>[0-5]?\d)\s?[秒초])?)?",
    )
]
_AFTERNOON = ("p", "P", "下午", "午後", "晚上", "오후")
_NAMED = re.compile(r"\b(?:noon|midday|(midnight))\b", re.IGNORECASE)
_NEAR = 40
_MAX_PAIRS = 256
"""With at most this many pairs of a date and a time, every pair counts, however far apart."""


def read_times(source: str) -> list[Reading]:
    """The times as HH:MM:SS, with a fraction and a zone if the source has them."""
    found = [("00:00:00" if m[1] else "12:00:00", m.span()) for m in scan(_NAMED, source)]
    for clock in _CLOCKS:
        for match in scan(clock, source):
            found += _readings(match)
            # In 9:00-17:00 what looks like an offset is a second time.
            if match["sign"] and not _has_offset(match):
                rest = clock.match(source, match.start("hours"))
                found += _readings(rest) if rest else ()
    return found


def read_datetimes(source: str) -> list[Reading]:
    """Pairs each date with the times that may belong to it, and with midnight if none follows."""
    dates, times = read_dates(source), sorted(read_times(source), key=lambda each: each[1])
    starts, found = [start for _, (start, _) in times], list[Reading]()
    for day, (start, end) in dates:
        at = bisect_left(starts, start)
        few = len(dates) * len(times) <= _MAX_PAIRS
        has_time = False
        for time, span in times if few else times[max(at - 3, 0) : at + 4]:
            whole = min(start, span[0]), max(end, span[1])
            is_near = max(start, span[0]) - min(end, span[1]) <= _NEAR
            if (is_near or few) and source.find(SOURCE_BREAK, *whole) < 0:
                found.append((f"{day}T{time}", whole if is_near else (start, end)))
                has_time |= span[0] - end in range(5)
        if not has_time:
            found.append((f"{day}T00:00:00", (start, end)))
    return found


def _readings(match: re.Match[str]) -> Iterator[Reading]:
    parts = match.groupdict()
    hour, half, fraction = int(parts["hour"]), parts.get("half"), parts.get("fraction")
    minute, second = int(parts["minute"] or 0), int(parts.get("second") or 0)
    if half and hour <= 12:
        hours = [hour % 12 + 12 * (half in _AFTERNOON)]
    elif len(parts["hour"]) == 1 and hour and not parts.get("second"):
        hours = [hour, hour + 12]  # as in "see you at 3:30"
    else:
        hours = [hour] if hour < 24 else [0] * (hour == 24 and not minute)
    end = match.end() if _has_offset(match) or not match["sign"] else match.start("sign")
    span = match.start(), match.start() + len(match.string[match.start() : end].rstrip())
    for each in hours:
        for rest in (f".{int(fraction):0{len(fraction)}}", "") if fraction else ("",):
            for zone in _zones(match):
                yield f"{each:02}:{minute:02}:{second:02}{rest}{zone}", span


def _has_offset(match: re.Match[str]) -> bool:
    if not match["sign"] or int(match["hours"]) > 14:
        return False
    if match["zone"] in ("UTC", "GMT"):
        return True
    if len(match["hours"]) < 2:
        return False
    is_stamp = match.string[max(match.start() - 1, 0)] == "T" or match[0][0] == "T"
    is_later = int(match["hours"]) > int(match["hour"])
    is_exact = match.groupdict().get("second") and not (is_later and " -" in match[0])
    return bool(match["sign"] == "+" or is_stamp or is_exact)


def _zones(match: re.Match[str]) -> list[str]:
    """The allowed zones. An offset is required. A zone's name may be ambiguous, so is optional."""
    if _has_offset(match):
        sign = "+" if match["sign"] == "+" else "-"
        zones = [f"{sign}{int(match['hours']):02}:{match['minutes'] or '00'}"]
    else:
        zones = [_ZONES.get(match["zone"], "")]
        zones += [""] * (match["zone"] not in (None, "Z", "UTC"))
    return zones + ["Z"] * ("+00:00" in zones)
