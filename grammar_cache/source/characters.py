"""A text as an array of code points, so that NumPy can classify all its characters at once."""

from collections.abc import Callable
from functools import cache

import numpy as np
from numpy.typing import NDArray

Kinds = NDArray[np.uint8]
Flags = NDArray[np.bool_]

_ASCII = 128
_FEW = 256


def code_points(text: str) -> NDArray[np.uint32]:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.uint32)


def classified(codes: NDArray[np.uint32], kind: Callable[[str], int]) -> Kinds:
    """Each character's `kind`, which is below 256. It is called once for each distinct one."""
    kinds = np.frombuffer(bytearray(codes.astype(np.uint8)).translate(_of_ascii(kind)), np.uint8)
    if len(others := np.flatnonzero(codes >= _ASCII)) <= _FEW:
        kinds[others] = [kind(chr(code)) for code in codes[others].tolist()]
        return kinds
    codes = codes[others]
    table = np.zeros(int(codes.max()) + 1, np.uint8)
    table[codes] = 1
    distinct = np.flatnonzero(table.view(bool))
    table[distinct] = [kind(chr(code)) for code in distinct.tolist()]
    kinds[others] = table[codes]
    return kinds


def kinds_before(kinds: Kinds, skipped: Flags, first: int) -> Kinds:
    """For each offset up to the end, the kind of the last character before it that isn't skipped.

    Where there is none, the kind is `first`.
    """
    before: Kinds = np.concatenate([np.array([first], np.uint8), kinds])
    if skipped.any():
        places = np.where(skipped, 0, np.arange(1, len(before), dtype=np.int32))
        before[1:] = before[np.maximum.accumulate(places)]
    return before


@cache
def _of_ascii(kind: Callable[[str], int]) -> bytes:
    return bytes(kind(chr(code)) for code in range(_ASCII)).ljust(256)
