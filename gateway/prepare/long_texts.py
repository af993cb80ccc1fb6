"""Tokenises a long text in pieces, and no more of it than is wanted.

A tokenizer that is given a whole text uses hundreds of bytes of memory for each character.
"""

import re
from collections.abc import Callable
from itertools import chain, islice
from typing import NamedTuple

from endstop.contract.errors import BadRequest

Encode = Callable[[str], list[int]]

TOO_LONG = "context_length_exceeded"
"""The code of an error that a shorter prompt would avoid. Clients look for it."""
MAX_TOKENS = 2**21
"""The limit on all of a request's prompts together, and on a text that needn't fit a context."""
PIECE_CHARACTERS = 65_536
_CONTEXT = 256
_TRIED_CUTS = 32
_WORD_END = re.compile(r"(?<=\w)\W")


class Wanted(NamedTuple):
    """How many of a text's tokens are needed, and from which end. More may be returned."""

    tokens: int = MAX_TOKENS
    from_end: bool = False


ALL_TOKENS = Wanted()


def encode_wanted(encode: Encode, text: str, wanted: Wanted) -> list[int]:
    """`encode` must add no special tokens."""
    size = max(PIECE_CHARACTERS, 8 * wanted.tokens)
    while wanted.from_end and size < len(text):
        start, _ = _cut(encode, text, len(text) - size)
        ids = _in_pieces(encode, text[start:], len(text))
        # The first few tokens may differ from those of the whole text.
        if len(ids) > wanted.tokens + _CONTEXT:
            return ids
        size *= 4
    return _in_pieces(encode, text, len(text) if wanted.from_end else wanted.tokens)


def refuse_excess(tokens: int, param: str) -> None:
    if tokens > MAX_TOKENS:
        raise BadRequest(f"The request has over {MAX_TOKENS} tokens.", param, TOO_LONG)


def _in_pieces(encode: Encode, text: str, enough: int) -> list[int]:
    ids, start, before, dropped = list[int](), 0, "", 0
    while start < len(text) and len(ids) <= enough:
        end, shared = _cut(encode, text, start + PIECE_CHARACTERS)
        ids += encode(before + text[start:end])[dropped:]
        start, before, dropped = end, text[end - _CONTEXT : end] if shared else "", shared
    return ids


def _cut(encode: Encode, text: str, near: int) -> tuple[int, int]:
    """An offset that no token spans, and the tokens in the `_CONTEXT` characters before it.

    The next piece is tokenised after those characters, so that it isn't taken for a text's start.
    """
    if near + _CONTEXT >= len(text):
        return len(text), 0
    ends = (found.start() for found in _WORD_END.finditer(text, near, near + PIECE_CHARACTERS))
    for place in chain(islice(ends, _TRIED_CUTS), range(near, near + _CONTEXT)):
        start = max(place - _CONTEXT, 0)
        before = encode(text[start:place])
        if encode(text[start : place + _CONTEXT])[: len(before)] == before:
            return place, len(before)
    return near, 0
