"""A buffer of streamed text, for incremental parsers that are written as generators."""

from collections.abc import Callable, Generator
from typing import TypeVar

import regex

T = TypeVar("T")
Reading = Generator[None, None, T]
"""A parser that yields whenever it needs more text, and returns what it has read."""
Sink = Callable[[str], object]


class Scanner:
    def __init__(self) -> None:
        self._text = ""
        self._position = 0

    @property
    def held(self) -> str:
        """The text that has arrived and hasn't been read."""
        return self._text[self._position :]

    def feed(self, text: str) -> None:
        self._text, self._position = self.held + text, 0

    def peek(self, count: int) -> Reading[str]:
        while len(self._text) < self._position + count:
            yield
        return self._text[self._position : self._position + count]

    def match(self, pattern: regex.Pattern[str]) -> Reading[regex.Match[str] | None]:
        """Read the pattern if it comes next."""
        while (found := pattern.match(self._text, self._position, partial=True)) and found.partial:
            yield
        self._position = found.end() if found else self._position
        return found

    def until(self, pattern: regex.Pattern[str], sink: Sink) -> Reading[regex.Match[str]]:
        """Read through the next match. The text before it goes to `sink` as soon as it is known."""
        while True:
            found = pattern.search(self._text, self._position, partial=True)
            start = found.start() if found else len(self._text)
            if start > self._position:
                sink(self._text[self._position : start])
            if found and not found.partial:
                self._position = found.end()
                return found
            self._position = start
            yield

    def before(self, pattern: regex.Pattern[str]) -> Reading[str]:
        """Read through the next match, and return the text before it."""
        pieces: list[str] = []
        yield from self.until(pattern, pieces.append)
        return "".join(pieces)
