"""A loaded grammar and its replies, with closing and the leading space that decoding may drop."""

from copy import copy
from dataclasses import dataclass
from typing import Self

from endstop.contract.errors import BadRequest, EndstopError
from endstop.grammar_cache.backends.interface import Mask, Matcher
from endstop.grammar_cache.decode.closing import Closer
from endstop.grammar_cache.decode.draft_hints import DraftHints, PositionHint
from endstop.grammar_cache.decode.masking import Cursor, Masks
from endstop.grammar_cache.decode.tracking import LOST, UNTRACKED, Position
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

        self._start = Cursor(tokens, tracker.start, matcher)
        if tokens.vocabulary.drops_leading_space:
            spaced = self._start.fork()
            if tracker.start is not UNTRACKED:
                spaced.position = Position(ex.cat(ex.text(" "), tracker.start.state))
            self._start.move(tracker.start, [tokens.speller.ids[b" "]])
            self.first_mask = masks.at(self._start) & tokens.unspaced | masks.at(spaced)
        else:
            self.first_mask = masks.at(self._start)
        if not (self._start.complete or self.first_mask.any()):
            raise BadRequest("The constraint is unsatisfiable: no token can start a match.")

    @property
    def size_bytes(self) -> int:
        """An estimate, which grows with what replies leave in its caches."""
        gathered = self.masks.size_bytes + self.tracker.size_bytes + self.hints.size_bytes
        return self._loaded_bytes + gathered

    def guide(self, budget: int | None) -> "Guide":
        closer = None
        if budget is not None and self._shortest is not None:
            # If decoding drops a leading space, a closing that starts with one would lose it.
            extra = self.tokens.vocabulary.drops_leading_space and self._shortest.text[:1] == b" "
            if len(self._shortest) <= budget and not extra:
                closer = Closer(self.tracker, self.tokens.speller, self._shortest, budget)
        return Guide(self, self._start.fork(), closer)

    def completeness(self) -> "TextMatcher":
        if self.tracker.start is UNTRACKED:
            return TextMatcher(self.masks, self._start.fork())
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

    def __init__(self, grammar: Grammar, cursor: Cursor, closer: Closer | None) -> None:
        self.closed_early = False
        self.complete = cursor.complete
        self._grammar = grammar
        self._cursor = cursor
        self._closer = closer
        self._fresh = True

    @property
    def hint(self) -> PositionHint | None:
        return self._grammar.hints.at(self._cursor.position)

    def mask(self) -> Mask:
        return self._grammar.first_mask if self._fresh else self._grammar.masks.at(self._cursor)

    def advance(self, token: int) -> int | None:
        tracker, tokens, cursor = self._grammar.tracker, self._grammar.tokens, self._cursor
        whole = text = tokens.vocabulary.tokens[token]
        if self._fresh and tokens.vocabulary.drops_leading_space:
            text = text.removeprefix(b" ")
        position = tracker.after(cursor.position, text)
        if self._closer and (closing := self._closer.spend(position)) is not None:
            self.closed_early = True
            if not closing:
                return None
            whole = text = closing
            token, position = tokens.speller.ids[text], tracker.after(cursor.position, text)
        as_it_is = len(text) == len(whole) and token not in tokens.vocabulary.special
        cursor.move(position, (token,) if as_it_is else tokens.speller.tokens(text) or ())
        if cursor.position is LOST:
            raise EndstopError(f"The grammar refused the token {whole!r}.")
        self._fresh, self.complete = False, cursor.complete
        return token

    def fork(self) -> Self:
        forked = copy(self)
        forked._cursor, forked._closer = self._cursor.fork(), copy(self._closer)
        return forked
