"""Searches a long text a window at a time, since one search holds the GIL until it returns."""

import re
from collections.abc import Iterator

_WINDOW = 32_768
_OVERLAP = 512


def scan(pattern: re.Pattern[str], text: str) -> Iterator[re.Match[str]]:
    """Like `finditer`, for a pattern that needs at most `_OVERLAP` characters to tell a match."""
    start = 0
    while start < len(text):
        limit = start + _WINDOW
        for found in pattern.finditer(text, start, limit + _OVERLAP):
            if found.end() < limit:
                yield found
                continue
            if found.start() < limit and (whole := pattern.match(text, found.start())):
                yield whole
                limit = max(whole.end(), limit)
            break
        start = limit
