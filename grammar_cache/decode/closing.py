"""Keeps a reply able to finish within its budget, whichever backend computes its masks."""

from endstop.grammar_cache.decode.spelling import Speller, Spelling
from endstop.grammar_cache.decode.tracking import Position, Tracker

_MARGIN = 32
"""With this many tokens to spare, a sampled token is kept even if no closing is found after it."""
_ROOM_FOR_A_VALUE = 8


class Closer:
    """Tracks one reply's token budget, so that a known closing always fits in the tokens left.

    A closing is a shortest text that completes the reply from its current position.
    """

    def __init__(self, tracker: Tracker, speller: Speller, shortest: Spelling, budget: int) -> None:
        self._tracker = tracker
        self._speller = speller
        self._left = budget
        self._ending: bytes | None = shortest.text
        self._spelling = shortest
        self._has_overruled = False

    def spend(self, text: bytes, position: Position) -> bytes | None:
        """Count one token. Returns None if the sampled token, which leads to `position`, is kept.

        If no closing fits after it, returns the text of the known closing's next token instead.
        That text is empty if the reply is already complete.
        """
        self._left -= 1
        ending = self._tracker.ending(position)
        if ending is not None and self._fits(ending, self._spare(text, ending)):
            self._ending = ending
        elif self._ending is None or (
            ending is None and self._left > 2 * len(self._ending) + _MARGIN
        ):
            self._ending = None
        else:
            spelling = self._spell(self._ending)
            self._ending, self._has_overruled = spelling.tail.text, True
            return spelling.head
        return None

    def close_now(self) -> bool:
        """Give up the rest of the budget. Returns whether a closing is known."""
        self._left = 0
        return self._ending is not None

    def _spare(self, text: bytes, ending: bytes) -> int:
        """The spare tokens needed to start a value instead of null, which is better than a stub."""
        if (text + ending).count(b"null") >= (self._ending or b"").count(b"null"):
            return 0
        return _ROOM_FOR_A_VALUE if self._has_overruled else text.endswith((b'"', b"[", b"{"))

    def _fits(self, ending: bytes, spare: int) -> bool:
        # Each token has at least one byte, so a short enough ending needn't be tokenized.
        return len(ending) + spare <= self._left or len(self._spell(ending)) + spare <= self._left

    def _spell(self, ending: bytes) -> Spelling:
        self._spelling = self._speller.spell(ending, self._spelling)
        return self._spelling
