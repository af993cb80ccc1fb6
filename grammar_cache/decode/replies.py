"""Equips each reply's guide with early closing, loop breaking and the ban on repeated items."""

from collections.abc import Callable

from endstop.grammar_cache.decode.closing import Closer
from endstop.grammar_cache.decode.distinct.guides import DistinctGuide
from endstop.grammar_cache.decode.distinct.masking import DistinctMasks
from endstop.grammar_cache.decode.distinct.searching import DistinctTracker
from endstop.grammar_cache.decode.loops import LoopBreaker
from endstop.grammar_cache.decode.masking import TokenTables
from endstop.grammar_cache.decode.stepping import Guide
from endstop.grammar_cache.decode.tracking import Tracker


def without_repeats(tracker: Tracker) -> Tracker:
    return DistinctTracker(tracker) if tracker.openings else tracker


class Replies:
    def __init__(self, tokens: TokenTables, tracker: Tracker) -> None:
        self._tokens = tokens
        self.tracker = exact = without_repeats(tracker)
        self._masks = DistinctMasks(tokens, exact) if isinstance(exact, DistinctTracker) else None
        self._shortest = None if exact.shortest is None else tokens.speller.spell(exact.shortest)
        self.shortest_tokens = 0 if self._shortest is None else len(self._shortest)

    def guide(
        self,
        make: Callable[[Closer | None, LoopBreaker | None], Guide],
        budget: int | None,
        stop_repetition: bool,
    ) -> Guide:
        closer, loops = self._closer(budget), LoopBreaker() if stop_repetition else None
        if self._masks:
            return DistinctGuide(make(None, None), self._masks, closer, loops)
        return make(closer, loops)

    def _closer(self, budget: int | None) -> Closer | None:
        shortest = self._shortest
        if budget is None or shortest is None or len(shortest) > budget:
            return None
        # If decoding drops a leading space, a closing that starts with one would lose it.
        if self._tokens.vocabulary.drops_leading_space and shortest.text[:1] == b" ":
            return None
        return Closer(self.tracker, self._tokens.speller, shortest, budget)
