"""Advances one reply through its grammar, and closes it early if its budget runs out."""

from collections.abc import Generator, Iterable
from contextlib import suppress
from copy import copy
from os.path import commonprefix
from time import perf_counter
from typing import Self

from endstop.contract.errors import BadRequest, EndstopError
from endstop.grammar_cache.backends.interface import Mask, Matcher
from endstop.grammar_cache.decode.closing import Closer
from endstop.grammar_cache.decode.draft_hints import DraftHints, PositionHint
from endstop.grammar_cache.decode.long_numbers import numeral_after
from endstop.grammar_cache.decode.loops import LoopBreaker
from endstop.grammar_cache.decode.masking import Cursor, Masks
from endstop.grammar_cache.decode.tracking import LOST, TOO_HARD, UNTRACKED, Position, Tracker
from endstop.grammar_cache.language import expressions as ex


class GrammarCore:
    """The parts of a loaded grammar that its guides use, and all share."""

    def __init__(self, masks: Masks, matcher: Matcher | None) -> None:
        self.masks = masks
        self.tokens = tokens = masks.tokens
        self.tracker = tracker = masks.tracker
        self.hints = DraftHints(tracker, tokens.speller)
        self.start = Cursor(tokens, tracker.start, matcher)
        if tokens.vocabulary.drops_leading_space:
            spaced = self.start.fork()
            if tracker.start is not UNTRACKED:
                spaced.position = Position(ex.cat(ex.text(" "), tracker.start.state))
            self.start.move(tracker.start, [tokens.speller.ids[b" "]])
            self.first_mask = masks.at(self.start) & tokens.unspaced | masks.at(spaced)
        else:
            self.first_mask = masks.at(self.start)
        if not (self.start.complete or self.first_mask.any()):
            raise BadRequest("The constraint is unsatisfiable: no token can start a match.")


class Guide:
    """The contract's `Guide`."""

    def __init__(self, grammar: GrammarCore) -> None:
        self.closed_at: int | None = None
        self.retracts = False
        self.rewritten: tuple[int, ...] | None = None
        self._grammar = grammar
        self._cursor = grammar.start.fork()
        self._tracker, self._position = grammar.tracker, self._cursor.position
        self.complete = self._cursor.complete
        self.closer: Closer | None = None
        self.loops: LoopBreaker | None = None
        self._fresh = True
        """Whether the reply has no token yet."""
        self._written = 0
        self._numeral = b""

    @property
    def closed_early(self) -> bool:
        return self.closed_at is not None

    @property
    def loop_ends(self) -> tuple[int, ...]:
        return self.loops.ends if self.loops else ()

    @property
    def withheld(self) -> int:
        return 0

    @property
    def hint(self) -> PositionHint | None:
        return self._grammar.hints.at(self._cursor.position)

    @property
    def exhausted(self) -> bool:
        """The automaton can usually find a token that fits, which avoids a possibly slow mask."""
        if not self.complete:
            return False
        if self._cursor.mask is None and self._position is not UNTRACKED:
            self._tracker.start_task()
            with suppress(*TOO_HARD):
                for ranges in self._tracker.moves(self._position.state).values():
                    lowest = ranges[0][0]
                    if lowest < 128 and bytes([lowest]) in self._grammar.tokens.speller.ids:
                        return False
        return not self.mask().any()

    def prepare(self, deadline: float) -> bool:
        return self._fresh or self._grammar.masks.until(self._cursor, deadline) is not None

    def mask(self) -> Mask:
        return self._grammar.first_mask if self._fresh else self._grammar.masks.at(self._cursor)

    def advance(self, token: int) -> int | None:
        tracker, tokens, before = self._tracker, self._grammar.tokens, self._position
        text = tokens.vocabulary.tokens[token]
        if self._fresh and tokens.vocabulary.drops_leading_space:
            text = text.removeprefix(b" ")
        if self.loops and (instead := self.loops.instead(text, tracker, before)):
            text = tokens.speller.spell(instead).head
            token = tokens.speller.ids[text]
        numeral = numeral_after(self._numeral, text, tracker, before)
        if numeral is None and not (self.closer and self.closer.close_now()):
            return None
        self._numeral = numeral or b""
        position = tracker.after(before, text)
        if self.closer and (closing := self.closer.spend(text, position)) is not None:
            if self.closed_at is None:
                self.closed_at = self._written + len(commonprefix([text, closing]))  # noqa: RUF071
            if not closing:
                return None
            text = closing
            token, position = tokens.speller.ids[text], tracker.after(before, text)
        self.write(position, text, token)
        return token

    def write(self, position: Position, text: bytes, token: int | None = None) -> None:
        """Append text that the reply keeps. `position` is the position after that text."""
        vocabulary, speller = self._grammar.tokens.vocabulary, self._grammar.tokens.speller
        if token is None or token in vocabulary.special or vocabulary.tokens[token] != text:
            self._move(position, text, speller.tokens(text) or ())
        else:
            self._move(position, text, (token,))
        if self._position is LOST:
            raise EndstopError(f"The grammar refused the token {text!r}.")
        self._note(text)

    def leave_backend(self) -> None:
        """Take all later masks from our automaton, since it now allows less than the backend."""
        self._cursor.matcher = None

    def fork(self) -> Self:
        forked = copy(self)
        forked._cursor = self._cursor.fork()
        forked.closer, forked.loops = copy(self.closer), copy(self.loops)
        return forked

    def _note(self, text: bytes) -> None:
        if self.loops:
            self.loops.note(text)
        self._fresh, self._written = False, self._written + len(text)

    def _move(self, position: Position, text: bytes, tokens: Iterable[int]) -> None:
        self._cursor.move(position, tokens)
        self._position, self.complete = self._cursor.position, self._cursor.complete


class NarrowingGuide(Guide):
    """A guide whose tracker allows less than its grammar, and which narrows each mask to match."""

    def __init__(self, grammar: GrammarCore, tracker: Tracker) -> None:
        super().__init__(grammar)
        self._tracker, self._position = tracker, tracker.start
        self._mask: Mask | None = None
        self._work: Generator[None, None, Mask] | None = None

    def fork(self) -> Self:
        forked = super().fork()
        forked._work = None
        return forked

    def _narrowed(self) -> Generator[None, None, Mask]:
        """Compute the mask from the wider one, which is ready. Yields wherever it can be paused."""
        raise NotImplementedError

    def _narrow_until(self, deadline: float) -> bool:
        work, self._work = self._work or self._narrowed(), None
        try:
            next(work)
            while perf_counter() <= deadline:
                next(work)
        except StopIteration as done:
            self._mask = done.value
            return True
        self._work = work
        return False
