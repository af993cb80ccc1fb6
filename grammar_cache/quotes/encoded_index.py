"""An index's text as the bytes that a reply would write, with a vectorised search for tokens."""

from functools import cached_property, lru_cache

import numpy as np

from endstop.grammar_cache.decode.spelling import Speller
from endstop.grammar_cache.language.escaping import escape
from endstop.grammar_cache.quotes.prefix_trie import END, Indices, trie_of
from endstop.grammar_cache.source.characters import classified
from endstop.grammar_cache.source.index import Index, Offsets

_ESCAPES = {char.encode(): escape(char).encode() for char in ("\\", '"', *map(chr, range(32)))}
"""The backslash comes first, since the other escapes add more of them."""


class EncodedIndex:
    def __init__(self, index: Index, escaped: bool, speller: Speller) -> None:
        self.index = index
        self.speller = speller
        self.trie = trie_of(speller)
        self.spell = escape if escaped else str
        self.data = index.text.encode() + END
        for char, written in _ESCAPES.items() if escaped else ():
            self.data = self.data.replace(char, written)
        self.offsets = np.zeros(len(index.text) + 1, np.int32)
        """Where each of the index's characters starts in `data`."""
        self.offsets[1:] = classified(index.codes, _escaped_width if escaped else _width)
        np.cumsum(self.offsets, out=self.offsets)

    @cached_property
    def openings(self) -> Indices:
        """The prefixes at the index's starts, which all fields share."""
        return self.prefixes(self.index.starts, 0)

    def prefixes(self, cursors: Offsets, skipped: int) -> Indices:
        """The trie's node for the longest prefix of a token, `skipped` bytes after each cursor."""
        return self.trie.longest(self.data, self.offsets.take(cursors).astype(np.intp) + skipped)

    def starting_with(self, cursors: Offsets, data: bytes) -> Offsets:
        codes = np.frombuffer(self.data, np.uint8)
        for at, byte in enumerate(data):
            cursors = cursors[codes.take(self.offsets[cursors] + at, mode="clip") == byte]
        return cursors


def _width(char: str) -> int:
    return len(char.encode())


@lru_cache(maxsize=65_536)
def _escaped_width(char: str) -> int:
    return _width(escape(char))
