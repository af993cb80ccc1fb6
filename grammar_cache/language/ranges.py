"""Sets of characters, as spans of code points."""

from bisect import bisect
from collections.abc import Iterable

Ranges = tuple[tuple[int, int], ...]
"""Sorted, disjoint, inclusive spans."""

UNICODE: Ranges = ((0, 0xD7FF), (0xE000, 0x10FFFF))

_FILLERS = ((0x61, 0x7A), (0x30, 0x39), (0x41, 0x5A), (0x21, 0x7E), (0x20, 0x10FFFF), (0, 31))


def merged(spans: Iterable[tuple[int, int]]) -> Ranges:
    result: list[tuple[int, int]] = []
    for low, high in sorted(spans):
        if result and low <= result[-1][1] + 1:
            result[-1] = (result[-1][0], max(high, result[-1][1]))
        else:
            result.append((low, high))
    return tuple(result)


def overlap(left: Ranges, right: Ranges) -> Ranges:
    few, many = (left, right) if len(left) < len(right) else (right, left)
    return tuple(
        (max(low, first), min(high, last))
        for low, high in few
        for first, last in many[max(bisect(many, (low,)) - 1, 0) : bisect(many, (high + 1,))]
        if last >= low
    )


def inverted(ranges: Ranges) -> Ranges:
    starts = [0, *(high + 1 for _, high in ranges)]
    ends = [*(low - 1 for low, _ in ranges), 0x10FFFF]
    gaps = tuple((low, high) for low, high in zip(starts, ends, strict=True) if low <= high)
    return overlap(gaps, UNICODE)


def holds(ranges: Ranges, code: int) -> bool:
    index = bisect(ranges, (code + 1,))
    return index > 0 and code <= ranges[index - 1][1]


def filler_char(ranges: Ranges) -> str:
    """The character to use as filler: a lower-case letter if possible, then a digit, and so on."""
    return next(chr(hit[0][0]) for span in _FILLERS if (hit := overlap(ranges, (span,))))


def starting_with(partial: bytes) -> Ranges:
    """The characters whose UTF-8 starts with these bytes of an unfinished character."""
    size = 2 if partial[0] < 0xE0 else 3 if partial[0] < 0xF0 else 4
    code = partial[0] & (0x7F >> size)
    for byte in partial[1:]:
        code = code << 6 | byte & 0x3F
    free = 6 * (size - len(partial))
    least = (0x80, 0x800, 0x10000)[size - 2]
    return overlap(((max(code << free, least), (code + 1 << free) - 1),), UNICODE)
