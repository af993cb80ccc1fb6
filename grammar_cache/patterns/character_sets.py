"""The sets of characters that patterns can name."""

from functools import cache, lru_cache

import regex

from endstop.grammar_cache.language.ranges import Ranges, holds, inverted, merged


def _spans(ends: str) -> Ranges:
    return merged((ord(low), ord(high)) for low, high in zip(ends[::2], ends[1::2], strict=True))


WORD = _spans("09AZ__az")
LINE_BREAKS = _spans("\n\n\r\r\u2028\u2029")
NO_LINE_BREAK = inverted(LINE_BREAKS)
SHORTHANDS = {
    "d": _spans("09"),
    "w": WORD,
    "s": merged(
        [(9, 13), (0x2000, 0x200A)]
        + [(ord(c), ord(c)) for c in " \xa0\u1680\u2028\u2029\u202f\u205f\u3000\ufeff"]
    ),
}
POSIX = {
    "alnum": _spans("09AZaz"),
    "alpha": _spans("AZaz"),
    "ascii": _spans("\0\x7f"),
    "blank": _spans("\t\t  "),
    "cntrl": _spans("\0\x1f\x7f\x7f"),
    "digit": _spans("09"),
    "graph": _spans("!~"),
    "lower": _spans("az"),
    "print": _spans(" ~"),
    "punct": _spans("!/:@[`{~"),
    "space": _spans("\t\r  "),
    "upper": _spans("AZ"),
    "word": WORD,
    "xdigit": _spans("09AFaf"),
}
"""They are ASCII, as in PCRE, RE2 and Rust."""


@cache
def _every_character() -> str:
    return "".join(map(chr, range(0x110000)))


@lru_cache(maxsize=64)
def unicode_property(name: str) -> Ranges | None:
    """`name` is what follows `\\p`, with any braces. None if there is no such property."""
    try:
        runs = regex.finditer(rf"\p{name}+", _every_character())
    except regex.error:
        return None
    return tuple((run.start(), run.end() - 1) for run in runs)


@cache
def _case_pairs() -> list[tuple[int, int]]:
    others = ((code, chr(code).swapcase()) for code in range(0x1E944))
    pairs = [(code, ord(other)) for code, other in others if len(other) == 1]
    # No ASCII letter matches another script's, such as the Kelvin sign.
    pairs = [(a, b) for a, b in pairs if a != b and (a < 128) == (b < 128)]
    return pairs + [(b, a) for a, b in pairs]


@lru_cache(maxsize=256)
def in_any_case(ranges: Ranges) -> Ranges:
    return merged([*ranges, *((b, b) for a, b in _case_pairs() if holds(ranges, a))])
