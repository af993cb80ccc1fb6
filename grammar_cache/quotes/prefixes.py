"""Which starts of many places in a text are starts of tokens too, found for all places at once."""

from collections.abc import Iterator
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from endstop.grammar_cache.decode.spelling import Speller

_Offsets = NDArray[np.intp]
_FACTOR = np.uint64(0x9E3779B97F4A7C15)
_TABLE_BITS = 22
_SHIFT = np.uint64(64 - _TABLE_BITS)


def token_prefixes(speller: Speller, data: bytes, starts: _Offsets, ends: _Offsets) -> set[bytes]:
    """Each start of a span that a token starts with, and a few others."""
    pieces: set[bytes] = set()
    for length, hashes, places in _hashed(data, starts, ends, _table(speller)):
        distinct = places[np.unique(hashes, return_index=True)[1]]
        pieces.update([data[at : at + length] for at in distinct.tolist()])
    return pieces


@lru_cache(maxsize=2)
def _table(speller: Speller) -> NDArray[np.bool_]:
    table, tokens = np.zeros(2**_TABLE_BITS, bool), list(speller.ids)
    ends = np.cumsum(lengths := np.array(list(map(len, tokens))))
    for _, hashes, _ in _hashed(b"".join(tokens), ends - lengths, ends, np.ones_like(table)):
        table[hashes >> _SHIFT] = True
    return table


def _hashed(
    data: bytes, starts: _Offsets, ends: _Offsets, table: NDArray[np.bool_]
) -> Iterator[tuple[int, NDArray[np.uint64], _Offsets]]:
    """For each length, the hashes and starts of the spans that go on, and that `table` has."""
    codes, hashes, length = np.frombuffer(data, np.uint8), np.ones(len(starts), np.uint64), 0
    while (going := starts + length < ends).any():
        starts, ends = starts[going], ends[going]
        hashes = (hashes[going] + codes[starts + length]) * _FACTOR
        known, length = table[hashes >> _SHIFT], length + 1
        starts, ends, hashes = starts[known], ends[known], hashes[known]
        yield length, hashes, starts
