"""The sets of characters that patterns can name."""

from functools import cache, lru_cache

import regex

from endstop.grammar_cache.language.ranges import Ranges, holds, inverted, merged


def _spans(ends: str) -> Ranges:
    return merged((ord(low), ord(high)) for low, high in zip(ends[::2], ends[1::2], strict=True))


_SPACES = " \xa0\u1680\u2028\u2029\u202f\u205f\u3000\ufeff"
WORD = _spans("09AZ__az")
LINE_BREAKS = _spans("\n\n\r\r\u2028\u2029")
NO_LINE_BREAK = inverted(LINE_BREAKS)
SHORTHANDS = {
    "d": _spans("09"),
    "w": WORD,
    "s": merged([*_spans("\t\r\u2000\u200a"), *((ord(char), ord(char)) for char in _SPACES)]),
}


def _matching(pattern: str, characters: str) -> Ranges:
    """The code points that match the pattern. `characters` starts at code 0 and skips none."""
    return tuple((run.start(), run.end() - 1) for run in regex.finditer(pattern + "+", characters))


_ASCII = "".join(map(chr, range(128)))
_POSIX_NAMES = "alnum alpha ascii blank cntrl digit graph lower print punct space upper word xdigit"
POSIX = {name: _matching(f"(?a)[[:{name}:]]", _ASCII) for name in _POSIX_NAMES.split()}
"""POSIX classes hold only ASCII, as in PCRE, RE2 and Rust."""


@cache
def _every_character() -> str:
    return "".join(map(chr, range(0x110000)))


@lru_cache(maxsize=64)
def unicode_property(name: str) -> Ranges | None:
    """`name` is what follows `\\p`, with any braces. None if there is no such property."""
    try:
        return _matching(rf"\p{name}", _every_character())
    except regex.error:
        return None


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
