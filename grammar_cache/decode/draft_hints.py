"""Hints for speculative decoding: what the grammar says about the text that comes next."""

import re
from functools import cached_property, lru_cache

from endstop.contract.guide import JSON_LAYOUT
from endstop.grammar_cache.decode.spelling import Speller
from endstop.grammar_cache.decode.tracking import Position, Tracker

_CACHED_HINTS = 512
_HINT_BYTES = 1024
_FORCED_CHARACTERS = 24  # This is about the length of the longest token.
_ESCAPE = re.compile(rb"\\.")
_WORDS = re.compile(rb'[^{}\[\]:,"]+')
_REST_OF_KEY = re.compile(rb'[^"]*"\s*:')


class DraftHints:
    def __init__(self, tracker: Tracker, speller: Speller) -> None:
        self.tracker = tracker
        self.speller = speller
        self.at = lru_cache(_CACHED_HINTS)(self._make)

    @property
    def size_bytes(self) -> int:
        return self.at.cache_info().currsize * _HINT_BYTES

    def _make(self, position: Position) -> "PositionHint | None":
        ending = self.tracker.ending(position)
        return None if ending is None else PositionHint(self, position, ending)


class PositionHint:
    """A `DraftHint`. The shortest ending shows if a position is in a key, string or document."""

    def __init__(self, hints: DraftHints, position: Position, ending: bytes) -> None:
        self._hints = hints
        self._position = position
        ending = _ESCAPE.sub(b"", ending)
        self.name = hash(position)
        self.outline = _WORDS.sub(b"a", ending[:256])[:3]
        self.in_string = ending.count(b'"') % 2 == 1
        self._in_key = self.in_string and bool(_REST_OF_KEY.match(ending))
        self._in_document = b"}" in ending or b"]" in ending
        self._may_end_value = self.in_string and not self._in_key and ending[:1] == b'"'

    def after(self, text: bytes) -> "PositionHint | None":
        return self._hints.at(self._hints.tracker.after(self._position, text))

    @cached_property
    def forced_token(self) -> int | None:
        speller = self._hints.speller
        return speller.ids.get(speller.spell(self._forced).head)

    def is_layout(self, text: bytes) -> bool:
        hint: PositionHint | None = self
        for byte in text:
            char = bytes([byte])
            if hint is None or (after := hint.after(char)) is None:
                return False
            if not (
                hint._forced.startswith(char)
                or (char == b'"' and hint.in_string != after.in_string)
                or (hint._in_document and not hint.in_string and byte in JSON_LAYOUT)
                # A key that the schema lists is layout. One that the model invents is not.
                or (hint._in_key and self._hints.tracker.is_spelled_out(hint._position))
            ):
                return False
            hint = after
        return True

    @cached_property
    def _forced(self) -> bytes:
        # Most positions are in a string value that may end here, so those skip the slow search.
        if self._may_end_value:
            return b""
        return self._hints.tracker.forced(self._position, _FORCED_CHARACTERS)
