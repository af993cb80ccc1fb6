"""A loaded grammar and the guides and matchers that it gives its replies."""

from dataclasses import dataclass

from endstop.grammar_cache.backends.interface import Matcher
from endstop.grammar_cache.decode.closing import Closer
from endstop.grammar_cache.decode.distinct.guides import DistinctGuide
from endstop.grammar_cache.decode.distinct.masking import DistinctMasks
from endstop.grammar_cache.decode.distinct.searching import DistinctTracker
from endstop.grammar_cache.decode.loops import LoopBreaker
from endstop.grammar_cache.decode.masking import Cursor, Masks, TokenTables
from endstop.grammar_cache.decode.spelling import Spelling
from endstop.grammar_cache.decode.stepping import GrammarCore, Guide
from endstop.grammar_cache.decode.tracking import LOST, UNTRACKED, Tracker


class Grammar(GrammarCore):
    """The contract's `Grammar`. With no matcher, all its masks come from our own automaton."""

    def __init__(self, masks: Masks, matcher: Matcher | None, loaded_bytes: int) -> None:
        super().__init__(masks, matcher)
        self._loaded_bytes = loaded_bytes
        self.replies = Replies(self.tokens, self.tracker)
        self.shortest_tokens = self.replies.shortest_tokens

    @property
    def size_bytes(self) -> int:
        """An estimate, which grows as replies fill the grammar's caches."""
        gathered = self.masks.size_bytes + self.tracker.size_bytes + self.hints.size_bytes
        return self._loaded_bytes + gathered

    def guide(self, budget: int | None, stop_repetition: bool = False) -> Guide:
        return self.replies.guide(Guide(self), budget, stop_repetition)

    def completeness(self) -> "TextMatcher":
        if self.tracker.start is UNTRACKED:
            return TextMatcher(self.masks, self.start.fork())
        return TextMatcher(self.masks, Cursor(self.tokens, self.tracker.start, None))


def without_repeats(tracker: Tracker) -> Tracker:
    return DistinctTracker(tracker) if tracker.openings else tracker


class Replies:
    """Equips each reply's guide with early closing, loop breaking and the ban on repeats."""

    def __init__(self, tokens: TokenTables, tracker: Tracker, like: Spelling | None = None) -> None:
        """`like` is the spelling of a text that may be the shortest here too."""
        self._tokens = tokens
        self.tracker = exact = without_repeats(tracker)
        self._masks = DistinctMasks(tokens, exact) if isinstance(exact, DistinctTracker) else None
        self.shortest = (
            None if exact.shortest is None else tokens.speller.spell(exact.shortest, like)
        )
        self.shortest_tokens = 0 if self.shortest is None else len(self.shortest)

    def guide(self, plain: Guide, budget: int | None, stop_repetition: bool) -> Guide:
        guide = DistinctGuide(plain, self._masks) if self._masks else plain
        guide.closer, guide.loops = self._closer(budget), LoopBreaker() if stop_repetition else None
        return guide

    def _closer(self, budget: int | None) -> Closer | None:
        shortest = self.shortest
        if budget is None or shortest is None or len(shortest) > budget:
            return None
        # If decoding drops a leading space, a closing that starts with one would lose it.
        if self._tokens.vocabulary.drops_leading_space and shortest.text[:1] == b" ":
            return None
        return Closer(self.tracker, self._tokens.speller, shortest, budget)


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
