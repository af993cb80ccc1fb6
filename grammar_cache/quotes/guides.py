"""Guides one reply under a grammar that is bound to a source."""

import math
from collections.abc import Iterable, Iterator
from time import perf_counter
from typing import NamedTuple, Self

from endstop.grammar_cache.backends.interface import Mask
from endstop.grammar_cache.decode.closing import Closer
from endstop.grammar_cache.decode.distinct.watching import MOST_REPEATS
from endstop.grammar_cache.decode.loops import LoopBreaker
from endstop.grammar_cache.decode.masking import Cursor, too_ambiguous
from endstop.grammar_cache.decode.stepping import Guide
from endstop.grammar_cache.decode.tracking import LOST, UNTRACKED, Position
from endstop.grammar_cache.quotes.lists import InList, is_retractable, with_usage_reset
from endstop.grammar_cache.quotes.masking import SourceMasks


class QuotingGuide(Guide):
    """The cursor follows the compiled grammar, for its masks and hints. `_position` decides."""

    def __init__(self, masks: SourceMasks, closer: Closer | None, loops: LoopBreaker | None):
        super().__init__(masks.base, closer, loops)
        self._source_masks = masks
        self._tracker, self._position = masks.tracker, masks.tracker.start
        self.complete = self._position.complete
        self._mask: Mask | None = None
        self._work: Iterator[Mask | None] | None = None
        self._usage_was_reset = False

    def prepare(self, deadline: float) -> bool:
        if self._fresh or self._mask is not None:
            return True
        if not super().prepare(deadline):
            return False
        if not self._work:
            base = self._cursor.position
            self._work = self._source_masks.fill(self._position, base, super().mask())
        while (mask := next(self._work)) is None:
            if perf_counter() > deadline:
                return False
        self._mask, self._work = mask, None
        if self.complete or self._usage_was_reset or mask.any():
            return True
        # Nested lists can use up the places that their minItems still need. The final check
        # then names the repeat, which says more than an empty mask would.
        self._position = self._with_usage_reset()
        self._mask, self._usage_was_reset = None, True
        return self.prepare(deadline)

    def mask(self) -> Mask:
        self.prepare(math.inf)
        return self._source_masks.first_mask if self._mask is None else self._mask

    def fork(self) -> Self:
        forked = super().fork()
        forked._work = None
        return forked

    def _with_usage_reset(self) -> Position:
        return Position(with_usage_reset(self._position.state), self._position.partial)

    def _move(self, position: Position, text: bytes, tokens: Iterable[int]) -> None:
        if position is UNTRACKED:
            raise too_ambiguous()
        if position is LOST:
            # A mask foresees only the likeliest spellings of a value that has no place left.
            position = self._tracker.after(self._with_usage_reset(), text)
        self._cursor.move(self._grammar.tracker.after(self._cursor.position, text), tokens)
        self._position, self.complete = position, position.complete
        self._mask = self._work = None
        self._usage_was_reset = False


class _Withheld(NamedTuple):
    """An excused item, from the token that holds its comma."""

    cursor: Cursor
    """From before that token."""
    lead: bytes
    """That token's text before the comma."""
    tokens: int


class RetractingGuide(QuotingGuide):
    """Takes back a list's item if it is a quote with no place left, as a set's repeat is.

    Masking it would leave the model in an item that it has to fill with some other quote.
    """

    _withheld: _Withheld | None = None
    _repeats = 0
    """How many items in a row were taken back."""

    @property
    def withheld(self) -> int:
        return self._withheld.tokens if self._withheld else 0

    def write(self, position: Position, text: bytes, token: int | None = None) -> None:
        before, withheld, self.rewritten = self._position, self._withheld, None
        if not (withheld or (b"," in text and self._may_retract)):
            super().write(position, text, token)
            return
        written, tokens = text, 1
        if withheld and is_retractable(position.state):
            self._withheld = withheld._replace(tokens=withheld.tokens + 1)
            super().write(position, text, token)
            return
        if withheld and (rest := self._text_after_repeat(before, text)) is not None:
            self._cursor, self._repeats = withheld.cursor.fork(), self._repeats + 1
            written, token = withheld.lead + rest, None
            self.rewritten = tuple(self._grammar.tokens.speller.tokens(written) or ())
            tokens = len(self.rewritten)
        elif withheld:
            self._repeats = 0
        self._withheld = None
        if (comma := text.rfind(b",")) >= 0 and self._may_retract:
            tracker, is_last = self._source_masks.tracker, self._repeats + 1 >= MOST_REPEATS
            position = tracker.retractable(position, tracker.after(before, text[:comma]), is_last)
            if is_retractable(position.state):
                self._withheld = _Withheld(
                    self._cursor.fork(), written[: comma - len(text)], tokens
                )
        super().write(position, written, token)

    @property
    def _may_retract(self) -> bool:
        """A closing and a loop's end are known by their offsets, which taking back would move."""
        return self.retracts and not (self._fresh or self._closer or self._loops)

    def _text_after_repeat(self, position: Position, text: bytes) -> bytes | None:
        """If the excused item ends within the text as a repeat, the rest of the text."""
        tracker = self._source_masks.tracker
        for at in range(len(text)):
            state, position = position.state, tracker.after(position, text[at : at + 1])
            if not is_retractable(position.state):
                assert isinstance(state, InList)
                is_repeat = tracker.quoting.is_repeat(state)
                return text[at + state.scan.in_string :] if is_repeat else None
        return None
