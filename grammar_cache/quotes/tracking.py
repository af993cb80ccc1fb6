"""Follows a reply through a grammar whose quotes come from one source."""

from collections.abc import Mapping

from endstop.grammar_cache.decode.tracking import SEARCH_STEPS, Position, Tracker
from endstop.grammar_cache.language import expressions as ex
from endstop.grammar_cache.language.automaton import Automaton
from endstop.grammar_cache.language.expressions import EMPTY, NOTHING, Expr, QuoteRule, SourceRun
from endstop.grammar_cache.language.ranges import Ranges
from endstop.grammar_cache.language.stored import Language
from endstop.grammar_cache.quotes.runs import Runs

RunsByQuote = Mapping[tuple[Expr, QuoteRule], Runs]


class SourceAutomaton(Automaton):
    def __init__(self, language: Language, runs: RunsByQuote) -> None:
        self._runs = runs
        searched = {e: text for e, text in language.solved.items() if not isinstance(e, ex.Ref)}
        super().__init__(language.rules, searched, SEARCH_STEPS)
        self._solve_rules()

    def runs_of(self, run: SourceRun) -> Runs:
        return self._runs[run.item, run.rule]

    def _step_run(self, run: SourceRun, char: str) -> Expr:
        runs, length = self.runs_of(run), run.length + 1
        if not (starts := runs.extended(run.starts, run.length, char)):
            return NOTHING
        self._count(8 * len(starts))
        return ex.source_run(run.item, run.rule, starts, length, runs.may_end(starts, length))

    def _text_of_run(self, run: SourceRun) -> str | None:
        return self.runs_of(run).ending(run.starts, run.length)


class SourceTracker(Tracker):
    def __init__(self, language: Language, runs: RunsByQuote, sourceless: Tracker) -> None:
        self._quoting = SourceAutomaton(language, runs)
        self._sourceless = sourceless
        super().__init__(language, self._quoting)

    def runs_at(self, state: Expr) -> list[tuple[SourceRun, Runs]]:
        """The quotes that can read the next character."""
        found = (part for part in self._quoting.first_parts(state) if isinstance(part, SourceRun))
        return [(run, self._quoting.runs_of(run)) for run in found]

    def finishing(self, position: Position) -> dict[Expr, Ranges]:
        state, partial = position
        self._sourceless.allow()
        found = self._sourceless.finishing(Position(without_begun_runs(state), partial))
        for run, runs in self.runs_at(state):
            ahead = (s + run.length for s in run.starts if s + run.length < runs.reach[s])
            for char in (
                {runs.source.text[at] for at in ahead} if run.length else runs.by_first_char
            ):
                if char.encode().startswith(partial):
                    found[self._quoting.step(state, char)] = ((ord(char), ord(char)),)
        return found


def without_begun_runs(state: Expr) -> Expr:
    """The state if no quote that has begun goes on. It is the same for every source."""
    match state:
        case _ if state.regular:
            return state
        case SourceRun() if state.length:
            return EMPTY if state.nullable else NOTHING
        case ex.Cat() if (head := without_begun_runs(state.head)) is not state.head:
            return ex.cat(head, state.tail)
        case ex.Alt():
            return ex.alt(*map(without_begun_runs, state.options))
        case ex.Filled():
            return ex.filled(without_begun_runs(state.item), state.filler)
    return state
