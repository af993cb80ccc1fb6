"""The `format`s that are enforced. Each pattern matches only valid values of its format."""

from functools import cache

from endstop.grammar_cache.language import expressions as ex
from endstop.grammar_cache.language.digits import COUNTED_DIGIT, DIGIT
from endstop.grammar_cache.language.traversal import rewriter
from endstop.grammar_cache.patterns.languages import language_of

TEMPORAL = {
    "date": "date",
    **dict.fromkeys(("time", "iso-time", "time-local"), "time"),
    **dict.fromkeys(("date-time", "iso-date-time", "date-time-local"), "date-time"),
}
"""Maps each date or time format to RFC 3339's. Variants differ in whether they have a zone."""

_YEAR = r"(?:[1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_FOURTH = r"(?:0[48]|[2468][048]|[13579][26])"
_DATE = (
    rf"(?:{_YEAR}-(?:(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)"
    rf"|(?:0[13578]|1[02])-31)|(?:\d\d{_FOURTH}|{_FOURTH}00)-02-29)"
)
_CLOCK = r"(?:[01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_CLOCK}:[0-5]\d(?:\.\d+)?"
_ZONE = f"(?:Z|[+-]{_CLOCK})"

_OCTET = r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"{_OCTET}(?:\.{_OCTET}){{3}}"
_HEX = "[0-9a-fA-F]"
_GROUP = _HEX + "{1,4}"


def _groups(most: int) -> str:
    return rf"(?:{_GROUP}(?::{_GROUP}){{0,{most - 1}}})?" if most else ""


_IPV6 = "|".join(
    [rf"{_GROUP}(?::{_GROUP}){{7}}", rf"(?:::(?:[fF]{{4}}:)?|64:ff9b::){_IPV4}"]
    + [f"{_groups(before)}::{_groups(7 - before)}" for before in range(8)]
)

_WORD = "[a-zA-Z0-9]"
_LABEL = rf"{_WORD}(?:[a-zA-Z0-9-]{{0,61}}{_WORD})?"
_DOMAIN_PART = rf"{_WORD}+(?:-+{_WORD}+)*"
_ATOM = r"[\w!#$%&'*+/=?^`{|}~-]+"
_PLAIN = rf"[\w.~!$&'()*+,;=-]|%{_HEX}{{2}}"
_SEGMENT = f"(?:{_PLAIN}|[:@])"
_AUTHORITY = rf"(?:(?:{_PLAIN}|:)*@)?(?:(?:{_PLAIN})*|\[(?:{_IPV6})\])(?::\d+)?"
_SUFFIX = f"(?:{_SEGMENT}|[/?])*"


def _uuid(version: str, variant: str) -> str:
    return f"{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-{variant}{_HEX}{{3}}-{_HEX}{{12}}"


def _ipv4_network(bits: int) -> str:
    """A network whose address has no bit set after the prefix."""
    whole, spare = divmod(bits, 8)
    partial = "|".join(map(str, range(0, 256, 256 >> spare)))
    return r"\.".join([*[_OCTET] * whole, f"(?:{partial})", "0", "0", "0"][:4]) + f"/{bits}"


_IPV4_INTERFACE = rf"{_IPV4}(?:/(?:3[0-2]|[12]?\d))?"
_IPV6_INTERFACE = rf"(?:{_IPV6})(?:/(?:12[0-8]|1[01]\d|[1-9]?\d))?"

# A WHATWG parser reads a host that ends in a number as an IPv4 address.
_HOST = rf"(?:(?:[\w-]+\.)*[a-zA-Z][\w-]*\.?|{_IPV4}|\[(?:{_IPV6})\])"
_PORT = r"(?:\d{1,4}|[1-5]\d{4}|6[0-4]\d{3}|65[0-4]\d\d|655[0-2]\d|6553[0-5])"
_SERVER = f"(?:(?:{_PLAIN}|:)+@)?{_HOST}(?::{_PORT})?"
_REST = rf"(?:[/?]{_SUFFIX})?(?:#{_SUFFIX})?"
_SCHEME = "[a-z][a-z0-9+.-]*"
_HOSTLESS = rf"(?!(?:https?|wss?|ftp):){_SCHEME}:(?:///{_SEGMENT}*|/?{_SEGMENT}+)"


def _duration(years: str, months: str, days: str, hours: str, minutes: str, seconds: str) -> str:
    """Each argument is the pattern of that unit's number."""
    seconds = rf"{seconds}(?:\.\d+)?S"
    clock = f"T(?:{hours}H(?:{minutes}M)?(?:{seconds})?|{minutes}M(?:{seconds})?|{seconds})"
    date = f"(?:{years}Y(?:{months}M)?(?:{days}D)?|{months}M(?:{days}D)?|{days}D)"
    return f"P(?:{days}W|{date}(?:{clock})?|{clock})"


FORMATS = {
    "date": _DATE,
    "time": _TIME + _ZONE,
    "date-time": f"{_DATE}T{_TIME}{_ZONE}",
    "duration": _duration(*[r"\d+"] * 6),
    "email": rf"{_ATOM}(?:\.{_ATOM})*@{_DOMAIN_PART}(?:\.{_DOMAIN_PART})+",
    "hostname": rf"(?=.{{1,253}}$){_LABEL}(?:\.{_LABEL})*",
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "uri": (
        rf"[a-zA-Z][a-zA-Z0-9+.-]*:(?://{_AUTHORITY}(?:/{_SEGMENT}*)*"
        rf"|/?(?:{_SEGMENT}+(?:/{_SEGMENT}*)*)?)(?:\?{_SUFFIX})?(?:#{_SUFFIX})?"
    ),
    "uuid": _uuid(_HEX, _HEX),
    # Ajv's names for a time whose zone is optional, and OpenAPI's for one that has none.
    "iso-time": f"{_TIME}{_ZONE}?",
    "iso-date-time": f"{_DATE}T{_TIME}{_ZONE}?",
    "time-local": _TIME,
    "date-time-local": f"{_DATE}T{_TIME}",
    # Pydantic's own names.
    **{f"uuid{version}": _uuid(version, "[89abAB]") for version in "1345678"},
    "ipvanyaddress": f"{_IPV4}|{_IPV6}",
    "ipv4interface": _IPV4_INTERFACE,
    "ipv6interface": _IPV6_INTERFACE,
    "ipvanyinterface": f"{_IPV4_INTERFACE}|{_IPV6_INTERFACE}",
    "ipv4network": "|".join([_IPV4, *map(_ipv4_network, range(33))]),
    # These are Pydantic's `uri` and `duration`. More digits could overflow a timedelta.
    "whatwg-http-url": f"https?://{_SERVER}{_REST}",
    "whatwg-url": f"(?:(?!file:){_SCHEME}://{_SERVER}|{_HOSTLESS}){_REST}",
    "timedelta": "-?" + _duration(*(rf"\d{{1,{most}}}" for most in (6, 7, 8, 5, 7, 9))),
}


@cache
def format_language(name: str) -> ex.Expr:
    """An unbounded run of digits, as in a fraction of a second, has the digit limit of numbers."""
    counted = {ex.repeat(DIGIT, 1): ex.repeat(COUNTED_DIGIT, 1)}
    return rewriter(counted.get)(language_of(FORMATS[name]))
