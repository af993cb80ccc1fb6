"""Folds a text to the plain spelling that models write: single spaces, ASCII quotes and NFC."""

import re
import unicodedata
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


def foldable_segments(text: str, characters: Iterable[str]) -> Iterable[tuple[int, int, str]]:
    """The start, end and folded spelling of each segment that folding changes.

    A segment is whitespace, or a character with its accents. `characters` lists those in the text.
    """
    fancy, attached = list[str](), list[str](_INVISIBLE)
    for char in characters:
        if not char.isascii():
            fancy += char * (not char.isspace() and _plain(char) != char)
            attached += char * bool(_COMPOSING.match(char))
    for found in scan(_pattern("".join(fancy), "".join(attached)), text):
        if (plain := _plain(found[0])) != found[0]:
            yield *found.span(), plain


def folded(text: str) -> str:
    if text.isascii() and text.isprintable() and "  " not in text:
        return text
    pieces, done = list[str](), 0
    for start, end, plain in foldable_segments(text, sorted(set(text))):
        pieces += (text[done:start], plain)
        done = end
    return "".join(pieces) + text[done:]


@lru_cache(maxsize=256)
def _pattern(fancy: str, attached: str) -> re.Pattern[str]:
    cluster = rf"[^\s{attached}{SOURCE_BREAK}][{attached}]+"
    return re.compile(rf"\s[\s{_INVISIBLE}]+|[^\S ]|{cluster}" + f"|[{fancy}]" * bool(fancy))


@lru_cache(maxsize=4096)
def _plain(unit: str) -> str:
    if unit[0].isspace():
        return " "
    return unicodedata.normalize("NFC", (unit[0] + unit[1:].translate(_VISIBLE)).translate(_PLAIN))
