"""An index's text as the bytes that a reply would write, with a vectorised search for tokens."""

from collections.abc import Iterator
from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from endstop.grammar_cache.decode.spelling import Speller
from endstop.grammar_cache.language.escaping import escape
from endstop.grammar_cache.source.index import Index, Offsets, unique_codes

_HASH_FACTOR = np.uint64(0x9E3779B97F4A7C15)
_TABLE_BITS = 22
_SHIFT = np.uint64(64 - _TABLE_BITS)


class Prefixes(NamedTuple):
    """For each of some offsets, the longest text there that is a prefix of a token.

    Texts are found by hashing, so one may be a few bytes too long.
    """

    texts: list[bytes]
    which: Offsets
    """For each offset, the position of its text in `texts`, which has no duplicates."""
    lengths: Offsets


class EncodedIndex:
    def __init__(self, index: Index, escaped: bool, speller: Speller) -> None:
        self.index = index
        self.speller = speller
        self.spell = escape if escaped else str
        self.data = self.spell(index.text).encode()
        self.offsets = np.zeros(len(index.text) + 1, np.int32)
        """Where each of the index's characters starts in `data`."""
        characters = unique_codes(index.codes)
        widths = np.zeros(characters[-1] + 1, np.uint8)
        widths[characters] = [_width(code, escaped) for code in characters]
        np.cumsum(widths[index.codes], dtype=np.int32, out=self.offsets[1:])

    @cached_property
    def openings(self) -> Prefixes:
        """The prefixes at the index's starts, which all fields share."""
        return self.prefixes(self.offsets[self.index.starts])

    def prefixes(self, starts: Offsets) -> Prefixes:
        """`starts` are offsets in `data`."""
        hashes, lengths = np.zeros(len(starts), np.uint64), np.zeros(len(starts), np.int32)
        ends = np.full(len(starts), len(self.data))
        for length, going, found in _hashed(self.data, starts, ends, _table(self.speller)):
            hashes[going], lengths[going] = found, length
        _, firsts, which = np.unique(hashes, return_index=True, return_inverse=True)
        spans = zip(starts[firsts].tolist(), lengths[firsts].tolist(), strict=True)
        texts = [self.data[start : start + length] for start, length in spans]
        return Prefixes(texts, which.astype(np.int32), lengths)

    def starting_with(self, cursors: Offsets, data: bytes) -> Offsets:
        codes = np.frombuffer(self.data, np.uint8)
        for at, byte in enumerate(data):
            cursors = cursors[codes.take(self.offsets[cursors] + at, mode="clip") == byte]
        return cursors


@lru_cache(maxsize=65_536)
def _width(code: int, escaped: bool) -> int:
    return len((escape(chr(code)) if escaped else chr(code)).encode())


@lru_cache(maxsize=2)
def _table(speller: Speller) -> NDArray[np.bool_]:
    """A one-hash Bloom filter of every prefix of every token."""
    table, tokens = np.zeros(2**_TABLE_BITS, bool), list(speller.ids)
    ends = np.cumsum(lengths := np.array(list(map(len, tokens))))
    starts = (ends - lengths).astype(np.int32)
    for _, _, hashes in _hashed(b"".join(tokens), starts, ends, np.ones_like(table)):
        table[hashes >> _SHIFT] = True
    return table


def _hashed(
    data: bytes, starts: Offsets, ends: NDArray[np.intp], table: NDArray[np.bool_]
) -> Iterator[tuple[int, NDArray[np.intp], NDArray[np.uint64]]]:
    """Yields each length, the spans whose prefix of that length is in `table`, and their hashes."""
    codes, length = np.frombuffer(data, np.uint8), 0
    going, hashes = np.arange(len(starts)), np.ones(len(starts), np.uint64)
    while len(going):
        at = starts[going] + length
        hashes = (hashes + codes.take(at, mode="clip")) * _HASH_FACTOR
        kept, length = table[hashes >> _SHIFT] & (at < ends[going]), length + 1
        going, hashes = going[kept], hashes[kept]
        yield length, going, hashes
