"""The `format`s that the final check asserts, each by its RFC if it has one."""

import calendar
import ipaddress
import re
from collections.abc import Callable
from functools import partial

from endstop.grammar_cache.schema.formats import FORMATS


def _matcher(pattern: str) -> Callable[[str], re.Match[str] | None]:
    return re.compile(pattern, re.ASCII | re.IGNORECASE).fullmatch


_DATE = _matcher(r"(\d{4})-(0[1-9]|1[0-2])-(\d\d)")
_CLOCK = r"([01]\d|2[0-3]):([0-5]\d)"
_TIME = _matcher(rf"{_CLOCK}:([0-5]\d|60)(?:\.\d+)?(?:Z|([+-]){_CLOCK})")

# ISO 8601, as Pydantic and Zod read it. RFC 3339's own grammar can't skip a unit, as PT1H5S does.
_DURATION = _matcher(
    r"P(?=.)(?:\d+W|(?:\d+Y)?(?:\d+M)?(?:\d+D)?(?:T(?=.)(?:\d+H)?(?:\d+M)?(?:\d+(?:\.\d+)?S)?)?)"
)

_LABEL = r"[a-z\d](?:[a-z\d-]{0,61}[a-z\d])?"
_HOSTNAME = _matcher(rf"(?=.{{1,253}}\Z){_LABEL}(?:\.{_LABEL})*")
_ATOM = r"[\w!#$%&'*+/=?^`{|}~-]+"
_DOMAIN_PART = r"[a-z\d](?:[a-z\d-]*[a-z\d])?"
_EMAIL = _matcher(
    rf'(?:{_ATOM}(?:\.{_ATOM})*|"(?:[ !#-\[\]-~]|\\[ -~])*")'
    rf"@(?:{_DOMAIN_PART}(?:\.{_DOMAIN_PART})*|\[IPv6:(?P<v6>.+)\]|\[(?P<v4>.+)\])"
)

_PLAIN = r"[\w.~!$&'()*+,;=-]|%[\da-f]{2}"
_URI = _matcher(
    r"[a-z][a-z\d+.-]*:"
    rf"(?://(?:(?:{_PLAIN}|:)*@)?(?:\[v[\da-f]+\.[^\]]+\]|\[(?P<v6>[^\]]+)\]|(?:{_PLAIN})*)"
    r"(?::\d*)?(?=[/?#]|\Z)|(?!//))"
    rf"(?:{_PLAIN}|[:@/?])*(?:#(?:{_PLAIN}|[:@/?])*)?"
)


def _date(text: str) -> bool:
    if not (match := _DATE(text)):
        return False
    year, month, day = map(int, match.groups())
    return 1 <= day <= calendar.monthrange(year, month)[1]


def _time(text: str) -> bool:
    if not (match := _TIME(text)):
        return False
    hour, minute, second, sign, offset_hour, offset_minute = match.groups("0")
    offset = (int(offset_hour) * 60 + int(offset_minute)) * (-1 if sign == "-" else 1)
    # A leap second ends a UTC day.
    return second != "60" or (int(hour) * 60 + int(minute) - offset + 1) % (24 * 60) == 0


def _address(version: int, text: str) -> bool:
    try:
        return "%" not in text and ipaddress.ip_address(text).version == version
    except ValueError:
        return False


def _with_valid_addresses(match: re.Match[str] | None) -> bool:
    return match is not None and all(
        _address(int(name[1]), text) for name, text in match.groupdict().items() if text
    )


FORMAT_CHECKS: dict[str, Callable[[str], object]] = {
    **{name: partial(re.fullmatch, source, flags=re.ASCII) for name, source in FORMATS.items()},
    "date": _date,
    "time": _time,
    "date-time": lambda text: _date(text[:10]) and text[10:11] in "Tt" and _time(text[11:]),
    "duration": _DURATION,
    "email": lambda text: _with_valid_addresses(_EMAIL(text)),
    "hostname": _HOSTNAME,
    "ipv4": lambda text: _address(4, text),
    "ipv6": lambda text: _address(6, text),
    "uri": lambda text: _with_valid_addresses(_URI(text)),
    "uuid": _matcher(r"[\da-f]{8}(?:-[\da-f]{4}){3}-[\da-f]{12}"),
}
