"""Follows a reply through a grammar whose quotes come from one source."""

from collections.abc import Iterable
from contextlib import suppress

from endstop.grammar_cache.decode.tracking import TOO_HARD, Position, Tracker
from endstop.grammar_cache.language.expressions import NOTHING, Expr
from endstop.grammar_cache.language.ranges import Ranges
from endstop.grammar_cache.quotes.automaton import RunsByQuote
from endstop.grammar_cache.quotes.lists import ListAutomaton
from endstop.grammar_cache.quotes.sharing import SharedMasks


class SourceTracker(Tracker):
    def __init__(self, shared: SharedMasks, runs: RunsByQuote, lists: frozenset[int]) -> None:
        """`lists` are the rules that `quoting_lists` gives."""
        self.quoting = ListAutomaton(shared.language, runs, lists, shared.steps)
        self._shared = shared.tracker
        super().__init__(shared.language, self.quoting)

    def outside_quotes(self, position: Position) -> Position:
        """The position if every begun quote ends here. It is the same for every source."""
        return Position(self.quoting.outside_quotes(position.state), position.partial)

    def retractable(self, position: Position, before_comma: Position, is_last: bool) -> Position:
        """`ListAutomaton.retractable`, as a task. If that is too hard, repeats stay masked."""
        self.start_task()
        with suppress(*TOO_HARD):
            state = self.quoting.retractable(position.state, before_comma.state, is_last)
            return position._replace(state=state)
        return position

    def next_bytes(self, position: Position) -> Iterable[int]:
        if not (quotes := self.quoting.runs_at(position.state)):
            return super().next_bytes(position)
        runs_of = self.quoting.runs_of
        found = {byte for run in quotes for byte in runs_of(run).next_bytes(run, position.partial)}
        outside = self.outside_quotes(position)
        spans = [span for ranges in self.quoting.moves(outside.state).values() for span in ranges]
        if not position.partial:
            found.update(code for low, high in spans for code in range(low, min(high + 1, 0x80)))
        return found.union(range(0x80, 0xF5)) if any(high >= 0x80 for _, high in spans) else found

    def finishing(self, position: Position) -> dict[Expr, Ranges]:
        """The moves that finish a partial UTF-8 character. For each quote, only one is returned."""
        state, partial = position
        self._shared.start_task()
        outside = self._shared.finishing(self.outside_quotes(position))
        moves = {self.quoting.read(state, chr(ranges[0][0])): ranges for ranges in outside.values()}
        for run in self.quoting.runs_at(state):
            for char in self.quoting.runs_of(run).next_chars(run, partial):
                if (after := self.quoting.read(state, char)) is not NOTHING:
                    moves[after] = ((ord(char), ord(char)),)
                    break
        moves.pop(NOTHING, None)
        return moves
