"""A loaded grammar and the guides and matchers that it gives its replies."""

from dataclasses import dataclass
from functools import partial

from endstop.contract.errors import BadRequest
from endstop.grammar_cache.backends.interface import Matcher
from endstop.grammar_cache.decode.draft_hints import DraftHints
from endstop.grammar_cache.decode.masking import Cursor, Masks
from endstop.grammar_cache.decode.replies import Replies
from endstop.grammar_cache.decode.stepping import Guide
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
        self.replies = Replies(tokens, tracker)
        self.shortest_tokens = self.replies.shortest_tokens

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
        """An estimate, which grows as replies fill the grammar's caches."""
        gathered = self.masks.size_bytes + self.tracker.size_bytes + self.hints.size_bytes
        return self._loaded_bytes + gathered

    def guide(self, budget: int | None, stop_repetition: bool = False) -> Guide:
        return self.replies.guide(partial(Guide, self), budget, stop_repetition)

    def completeness(self) -> "TextMatcher":
        if self.tracker.start is UNTRACKED:
            return TextMatcher(self.masks, self.start.fork())
        return TextMatcher(self.masks, Cursor(self.tokens, self.tracker.start, None))


@dataclass
class TextMatcher:
    """Reads a text piece by piece. Each call returns whether the text so far is a whole match."""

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
