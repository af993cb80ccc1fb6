"""Guides one reply under a grammar that is bound to a source."""

import math
from collections.abc import Generator, Iterable
from typing import NamedTuple

from endstop.grammar_cache.backends.interface import Mask
from endstop.grammar_cache.decode.distinct.watching import MAX_REPEATS
from endstop.grammar_cache.decode.masking import Cursor, too_ambiguous
from endstop.grammar_cache.decode.stepping import NarrowingGuide
from endstop.grammar_cache.decode.tracking import LOST, UNTRACKED, Position
from endstop.grammar_cache.quotes.lists import InList, is_retractable, with_usage_reset
from endstop.grammar_cache.quotes.masking import SourceMasks


class QuotingGuide(NarrowingGuide):
    """`_position` tracks the bound grammar, and `_cursor` the base one, for its masks and hints."""

    def __init__(self, masks: SourceMasks) -> None:
        super().__init__(masks.base, masks.tracker)
        self._source_masks = masks
        self.complete = self._position.complete

    def prepare(self, deadline: float) -> bool:
        if self._fresh or self._mask is not None:
            return True
        if not super().prepare(deadline):
            return False
        self._mask = self._source_masks.unquoted(self._position, self._cursor.position)
        return self._mask is not None or self._narrow_until(deadline)

    def _narrowed(self) -> Generator[None, None, Mask]:
        base, base_mask = self._cursor.position, super().mask()
        mask = yield from self._source_masks.fill(self._position, base, base_mask)
        if self.complete or mask.any():
            return mask
        # Nested lists can use up the values that their minItems still need. Allow a repeat, since
        # the final check's report of it is more useful than an empty mask.
        self._position = self._with_usage_reset()
        return (yield from self._source_masks.fill(self._position, base, base_mask))

    def mask(self) -> Mask:
        self.prepare(math.inf)
        return self._source_masks.first_mask if self._mask is None else self._mask

    def _with_usage_reset(self) -> Position:
        return Position(with_usage_reset(self._position.state), self._position.partial)

    def _move(self, position: Position, text: bytes, tokens: Iterable[int]) -> None:
        if position is UNTRACKED:
            raise too_ambiguous()
        if position is LOST:
            # The mask forbids only the likeliest spellings of a used-up value, and this is another.
            position = self._tracker.after(self._with_usage_reset(), text)
        self._cursor.move(self._grammar.tracker.after(self._cursor.position, text), tokens)
        self._position, self.complete = position, position.complete
        self._mask = self._work = None


class _Withheld(NamedTuple):
    """A retractable item's withheld tokens, starting with the token of the comma before it."""

    cursor: Cursor
    """The base grammar's cursor before the comma's token."""
    lead: bytes
    """The text of the comma's token, up to the comma."""
    tokens: int


class RetractingGuide(QuotingGuide):
    """Retracts a list's item if it quotes a used-up value, as is done with a repeat in a set.

    Masking the value would leave the model inside an item, which it would fill with a wrong quote.
    """

    _held: _Withheld | None = None
    _repeats = 0
    """The number of consecutive items that were retracted."""

    @property
    def withheld(self) -> int:
        return self._held.tokens if self._held else 0

    def write(self, position: Position, text: bytes, token: int | None = None) -> None:
        before, held, self.rewritten = self._position, self._held, None
        if held and is_retractable(position.state):
            self._held = held._replace(tokens=held.tokens + 1)
            super().write(position, text, token)
            return
        written, tokens = text, 1
        if held and (rest := self._text_after_repeat(before, text)) is not None:
            self._cursor, self._repeats = held.cursor.fork(), self._repeats + 1
            written, token = held.lead + rest, None
            self.rewritten = tuple(self._grammar.tokens.speller.tokens(written) or ())
            tokens = len(self.rewritten)
        elif held:
            self._repeats = 0
        self._held = None
        if (comma := text.rfind(b",")) >= 0 and self._may_retract:
            tracker, is_last = self._source_masks.tracker, self._repeats + 1 >= MAX_REPEATS
            position = tracker.retractable(position, tracker.after(before, text[:comma]), is_last)
            if is_retractable(position.state):
                self._held = _Withheld(self._cursor.fork(), written[: comma - len(text)], tokens)
        super().write(position, written, token)

    @property
    def _may_retract(self) -> bool:
        """Closings and loop breaks are recorded as offsets, which a retraction would shift."""
        return self.retracts and not (self._fresh or self.closer or self.loops)

    def _text_after_repeat(self, position: Position, text: bytes) -> bytes | None:
        """If the retractable item ends within `text` as a repeat, the rest of `text`."""
        tracker = self._source_masks.tracker
        for at in range(len(text)):
            state, position = position.state, tracker.after(position, text[at : at + 1])
            if not is_retractable(position.state):
                assert isinstance(state, InList)
                is_repeat = tracker.quoting.is_repeat(state)
                return text[at + state.scan.in_string :] if is_repeat else None
        return None
