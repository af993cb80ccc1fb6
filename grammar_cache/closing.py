"""Keeps a reply able to finish within its budget, whichever backend writes its masks."""

import codecs
from typing import NamedTuple

from grammar_cache.language import expressions as ex
from grammar_cache.language.automaton import LONGEST, Automaton, filler_char
from grammar_cache.language.expressions import NOTHING, Expr
from grammar_cache.spelling import Speller, Spelling

_SEARCH_STEPS = 300
_MARGIN = 32
"""With this many tokens to spare, a token is taken even if no closing is found after it."""


class Position(NamedTuple):
    state: Expr
    partial: bytes = b""
    """The first bytes of a character."""


class Closings:
    """The shortest ending of a grammar from any position. It works on bytes, not tokens."""

    def __init__(self, root: Expr, rules: ex.Rules) -> None:
        self._automaton = Automaton(rules)
        self.start = Position(root)
        self.shortest = self.ending(self.start)
        """A shortest known text of the whole grammar."""
        self._automaton.patience = _SEARCH_STEPS

    def after(self, position: Position, data: bytes) -> Position:
        data = position.partial + data
        try:
            text, used = codecs.utf_8_decode(data)
            return Position(self._automaton.read(position.state, text), data[used:])
        except (UnicodeDecodeError, RecursionError):
            return Position(NOTHING)

    def ending(self, position: Position) -> bytes | None:
        state, partial = position
        if partial:
            moves = self._automaton.moves(state, _characters_starting(partial))
            endings = [
                filler_char(ranges).encode()[len(partial) :] + rest
                for after, ranges in moves.items()
                if (rest := self.ending(Position(after))) is not None
            ]
            return min(endings, key=len, default=None)
        try:
            text = self._automaton.shortest(state)
        except RecursionError:
            return None
        return None if text is None or len(text) >= LONGEST else text.encode()


def _characters_starting(partial: bytes) -> ex.Ranges:
    size = 2 if partial[0] < 0xE0 else 3 if partial[0] < 0xF0 else 4
    code = partial[0] & (0x7F >> size)
    for byte in partial[1:]:
        code = code << 6 | byte & 0x3F
    free = 6 * (size - len(partial))
    least = (0x80, 0x800, 0x10000)[size - 2]
    return ex.overlap(((max(code << free, least), (code + 1 << free) - 1),), ex.UNICODE)


class Closer:
    """One reply's budget. While a closing is known, one always fits in the tokens that are left."""

    def __init__(
        self, closings: Closings, speller: Speller, shortest: Spelling, budget: int
    ) -> None:
        self._closings = closings
        self._speller = speller
        self._left = budget
        self._position = closings.start
        self._ending: bytes | None = shortest.text
        self._spelling = shortest

    def admit(self, text: bytes) -> bool:
        """Take a token's text, unless the reply could then not be finished."""
        position = self._closings.after(self._position, text)
        ending = self._closings.ending(position)
        if self._ending is not None and not self._fits(ending):
            return False
        self._position, self._left = position, self._left - 1
        self._ending = (
            ending
            if self._ending is not None or (ending is not None and self._fits(ending))
            else None
        )
        return True

    def overrule(self) -> bytes:
        """Take the next token of the known closing, and give its text: empty if it is all said."""
        spelling = self._spell(self._ending or b"")
        self._position = self._closings.after(self._position, spelling.head)
        self._ending, self._left = spelling.tail.text, self._left - 1
        return spelling.head

    def _fits(self, ending: bytes | None) -> bool:
        if ending is None:
            return self._left > 2 * len(self._ending or b"") + _MARGIN
        # No token is shorter than a byte, so far from the end there is nothing to count.
        return len(ending) < self._left or len(self._spell(ending)) < self._left

    def _spell(self, ending: bytes) -> Spelling:
        self._spelling = self._speller.spell(ending, self._spelling)
        return self._spelling
