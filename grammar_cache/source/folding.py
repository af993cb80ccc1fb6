"""Folds a text to the plain spelling that models write: single spaces, ASCII quotes and NFC."""

import re
import unicodedata
from array import array
from collections.abc import Iterable
from functools import lru_cache

import regex

from endstop.contract.request import SOURCE_BREAK
from endstop.grammar_cache.source.scanning import scan

_PLAIN = str.maketrans(
    dict.fromkeys("‘’‚‛ʼʻ′´‹›＇", "'")
    | dict.fromkeys("“”„‟″«»＂", '"')
    | dict.fromkeys("‐‑‒–—―−﹘﹣－", "-")
    | {each: unicodedata.normalize("NFKC", each) for each in "ﬀﬁﬂﬃﬄﬅﬆĲĳ…"}
    | {"œ": "oe", "Œ": "OE"}
)
_INVISIBLE = "\u00ad\u200b\u2060\ufeff"
"""The soft hyphen and the zero-width spaces. Folding drops them after another character."""
_VISIBLE = str.maketrans("", "", _INVISIBLE)
_COMPOSING = regex.compile(r"[\p{M}\p{GCB=V}\p{GCB=T}]")


def fold(text: str, characters: Iterable[str]) -> tuple[str, "array[int]"]:
    """The folded text, and the start, end and folded length of each segment that changed.

    A segment is whitespace, or a character with its accents. `characters` lists those in the text.
    """
    fancy, attached = list[str](), list[str](_INVISIBLE)
    for char in characters:
        if not char.isascii():
            fancy += char * (not char.isspace() and _plain(char) != char)
            attached += char * bool(_COMPOSING.match(char))
    pieces, changes, done = list[str](), array("i"), 0
    for found in scan(_pattern("".join(fancy), "".join(attached)), text):
        if (plain := _plain(found[0])) != found[0]:
            pieces += (text[done : found.start()], plain)
            changes.extend((*found.span(), len(plain)))
            done = found.end()
    return "".join(pieces) + text[done:], changes


def folded(text: str) -> str:
    if text.isascii() and text.isprintable() and "  " not in text:
        return text
    return fold(text, sorted(set(text)))[0]


@lru_cache(maxsize=256)
def _pattern(fancy: str, attached: str) -> re.Pattern[str]:
    cluster = rf"[^\s{attached}{SOURCE_BREAK}][{attached}]+"
    return re.compile(rf"\s[\s{_INVISIBLE}]+|[^\S ]|{cluster}" + f"|[{fancy}]" * bool(fancy))


@lru_cache(maxsize=4096)
def _plain(unit: str) -> str:
    if unit[0].isspace():
        return " "
    return unicodedata.normalize("NFC", (unit[0] + unit[1:].translate(_VISIBLE)).translate(_PLAIN))
