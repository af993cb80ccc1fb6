"""A loaded grammar and its replies, with closing and the leading space that decoding may drop."""

from collections.abc import Iterable
from contextlib import suppress
from copy import copy
from dataclasses import dataclass
from os.path import commonprefix
from typing import Self

from endstop.contract.errors import BadRequest, EndstopError
from endstop.grammar_cache.backends.interface import Mask, Matcher
from endstop.grammar_cache.decode.closing import Closer
from endstop.grammar_cache.decode.draft_hints import DraftHints, PositionHint
from endstop.grammar_cache.decode.loops import LoopBreaker
from endstop.grammar_cache.decode.masking import Cursor, Masks
from endstop.grammar_cache.decode.spelling import Spelling
from endstop.grammar_cache.decode.tracking import LOST, TOO_HARD, UNTRACKED, Position, Tracker
from endstop.grammar_cache.language import expressions as ex


class Grammar:
    """The contract's `Grammar`. With no matcher, all its masks come from our own automaton."""

    def __init__(self, masks: Masks, matcher: Matcher | None, loaded_bytes: int) -> None:
        self.masks = masks
        self.tokens = tokens = masks.tokens
        self.tracker = tracker = masks.tracker
        self.hints = DraftHints(tracker, tokens.speller)
        self._loaded_bytes = loaded_bytes
        self._shortest = (
            None if tracker.shortest is None else tokens.speller.spell(tracker.shortest)
        )
        self.shortest_tokens = 0 if self._shortest is None else len(self._shortest)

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

    @property
    def size_bytes(self) -> int:
        """An estimate, which grows with what replies leave in its caches."""
        gathered = self.masks.size_bytes + self.tracker.size_bytes + self.hints.size_bytes
        return self._loaded_bytes + gathered

    def guide(self, budget: int | None, stop_repetition: bool = False) -> "Guide":
        closer = self.closer(self.tracker, self._shortest, budget)
        return Guide(self, closer, LoopBreaker() if stop_repetition else None)

    def closer(
        self, tracker: Tracker, shortest: Spelling | None, budget: int | None
    ) -> Closer | None:
        if budget is None or shortest is None or len(shortest) > budget:
            return None
        # If decoding drops a leading space, a closing that starts with one would lose it.
        if self.tokens.vocabulary.drops_leading_space and shortest.text[:1] == b" ":
            return None
        return Closer(tracker, self.tokens.speller, shortest, budget)

    def completeness(self) -> "TextMatcher":
        if self.tracker.start is UNTRACKED:
            return TextMatcher(self.masks, self.start.fork())
        return TextMatcher(self.masks, Cursor(self.tokens, self.tracker.start, None))


@dataclass
class TextMatcher:
    """Call it with each piece of a text. It returns whether the text so far is a whole match."""

    masks: Masks
    cursor: Cursor

    def __call__(self, piece: str) -> bool:
        data, tracker = piece.encode(), self.masks.tracker
        if tracker.start is not UNTRACKED:
            self.cursor.move(tracker.after(self.cursor.position, data), ())
        elif not self.lost:
            spelled = self.masks.tokens.speller.tokens(data)
            self.cursor.move(LOST if spelled is None else UNTRACKED, spelled or ())
        return self.cursor.complete

    def __copy__(self) -> "TextMatcher":
        return TextMatcher(self.masks, self.cursor.fork())

    @property
    def lost(self) -> bool:
        return self.cursor.position is LOST

    @property
    def exhausted(self) -> bool:
        """Whether the text is a whole match that no token can extend."""
        return self.cursor.complete and not self.masks.at(self.cursor).any()


class Guide:
    """The contract's `Guide`."""

    def __init__(self, grammar: Grammar, closer: Closer | None, loops: LoopBreaker | None) -> None:
        self.closed_at: int | None = None
        self._grammar = grammar
        self._cursor = grammar.start.fork()
        self._tracker, self._position = grammar.tracker, self._cursor.position
        self.complete = self._cursor.complete
        self._closer = closer
        self._loops = loops
        self._fresh = True
        self._written = 0

    @property
    def closed_early(self) -> bool:
        return self.closed_at is not None

    @property
    def loop_ends(self) -> tuple[int, ...]:
        return self._loops.ends if self._loops else ()

    @property
    def hint(self) -> PositionHint | None:
        return self._grammar.hints.at(self._cursor.position)

    @property
    def exhausted(self) -> bool:
        """The automaton can mostly tell that it isn't, which spares a mask that may be slow."""
        if not self.complete:
            return False
        if self._cursor.mask is None and self._position is not UNTRACKED:
            self._tracker.allow()
            with suppress(*TOO_HARD):
                for ranges in self._tracker.moves(self._position.state).values():
                    if (
                        ranges[0][0] < 128
                        and bytes(ranges[0][:1]) in self._grammar.tokens.speller.ids
                    ):
                        return False
        return not self.mask().any()

    def prepare(self, deadline: float) -> bool:
        return self._fresh or self._grammar.masks.until(self._cursor, deadline) is not None

    def mask(self) -> Mask:
        return self._grammar.first_mask if self._fresh else self._grammar.masks.at(self._cursor)

    def advance(self, token: int) -> int | None:
        tracker, tokens, before = self._tracker, self._grammar.tokens, self._position
        whole = text = tokens.vocabulary.tokens[token]
        if self._fresh and tokens.vocabulary.drops_leading_space:
            text = text.removeprefix(b" ")
        if self._loops and (instead := self._loops.instead(text, tracker, before)):
            whole = text = tokens.speller.spell(instead).head
            token = tokens.speller.ids[text]
        position = tracker.after(before, text)
        if self._closer and (closing := self._closer.spend(text, position)) is not None:
            if self.closed_at is None:
                self.closed_at = self._written + len(commonprefix([text, closing]))  # noqa: RUF071
            if not closing:
                return None
            whole = text = closing
            token, position = tokens.speller.ids[text], tracker.after(before, text)
        as_it_is = len(text) == len(whole) and token not in tokens.vocabulary.special
        self._move(position, text, (token,) if as_it_is else tokens.speller.tokens(text) or ())
        if self._position is LOST:
            raise EndstopError(f"The grammar refused the token {whole!r}.")
        if self._loops:
            self._loops.note(text)
        self._fresh, self._written = False, self._written + len(text)
        return token

    def fork(self) -> Self:
        forked = copy(self)
        forked._cursor = self._cursor.fork()
        forked._closer, forked._loops = copy(self._closer), copy(self._loops)
        return forked

    def _move(self, position: Position, text: bytes, tokens: Iterable[int]) -> None:
        self._cursor.move(position, tokens)
        self._position, self.complete = self._cursor.position, self._cursor.complete
