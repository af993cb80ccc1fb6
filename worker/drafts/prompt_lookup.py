"""Prompt lookup: find a reply's last tokens in earlier text, and propose what followed them."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from itertools import accumulate, islice
from typing import NamedTuple

LONGEST_MATCH = 4


class Match(NamedTuple):
    token: int
    matched: int
    """How many of the last tokens were found."""


class PromptLookup:
    """Searches bytes, not tokens, since a quoted value lacks the prompt's leading space."""

    def __init__(
        self, prompt: Sequence[int], pieces: Sequence[bytes], ids: Mapping[bytes, int]
    ) -> None:
        self._pieces = pieces
        self._ids = ids
        self._text = bytearray()
        self._ends: list[int] = []  # the offset after each token
        self.catch_up(prompt)
        self._prompt_end = len(self._text)

    def catch_up(self, tokens: Sequence[int]) -> None:
        new = [self._pieces[token] for token in tokens[len(self._ends) :]]
        self._ends += islice(accumulate(map(len, new), initial=len(self._text)), 1, None)
        self._text += b"".join(new)

    def continuation(self, last: Sequence[int]) -> Match | None:
        """Return the token after the longest match. The prompt is searched before the reply."""
        text, needle, end, matched = self._text, b"", 0, 0
        for token in reversed(last[-LONGEST_MATCH:]):
            needle = self._pieces[token] + needle
            if (start := text.rfind(needle, 0, self._prompt_end - 1)) < 0 and (
                start := text.rfind(needle, self._prompt_end, len(text) - 1)
            ) < 0:
                break
            end, matched = start + len(needle), matched + 1
        piece = bytes(text[end : self._ends[bisect_right(self._ends, end)]]) if matched else b""
        while piece and piece not in self._ids:
            piece = piece[:-1]
        return Match(self._ids[piece], matched) if piece else None
