"""The automaton of a grammar whose quotes come from one source."""

from collections.abc import Callable, Mapping

from endstop.grammar_cache.decode.tracking import SEARCH_STEPS
from endstop.grammar_cache.language import expressions as ex
from endstop.grammar_cache.language.automaton import Automaton, Texts
from endstop.grammar_cache.language.escaping import escape
from endstop.grammar_cache.language.expressions import EMPTY, NOTHING, Expr, QuoteRule, SourceRun
from endstop.grammar_cache.language.stored import Language
from endstop.grammar_cache.options import MIB
from endstop.grammar_cache.quotes.runs import BegunRun, Runs

RunsByQuote = Mapping[tuple[Expr, QuoteRule], Runs]

_ESCAPED = {escape(char): char for char in (*map(chr, range(32)), '"', "\\")}
_MAX_COUNTED_BYTES = 2**18
"""A state counts at most this much, so that a token can pass states with a million cursors."""
_MAX_SHARED_BYTES = 8 * MIB


class SharedSteps:
    """The steps that read no quote, which are the same for every source."""

    def __init__(self) -> None:
        self.after: dict[tuple[Expr, str], Expr] = {}
        self.size_bytes = 0
        self.solved: tuple[object, Texts] = None, {}
        """The latest source's shortest runs, and the rules' shortest texts given those runs."""

    def add(self, state: Expr, char: str, after: Expr, size_bytes: int) -> None:
        if self.size_bytes > _MAX_SHARED_BYTES:
            self.after, self.size_bytes = {}, 0
        self.after[state, char] = after
        self.size_bytes += size_bytes


class SourceAutomaton(Automaton):
    def __init__(
        self, language: Language, runs: RunsByQuote, shared: SharedSteps | None = None
    ) -> None:
        self.runs = runs
        self._shared = shared = shared or SharedSteps()
        # A shortest run is often one mark of punctuation, so sources often have the same ones.
        shortest, (known, solved) = [each.shortest for each in runs.values()], shared.solved
        if shortest != known:
            solved = {e: text for e, text in language.solved.items() if not isinstance(e, ex.Ref)}
        super().__init__(language.rules, solved, SEARCH_STEPS)
        if shortest != known:
            self._solve_rules()
            shared.solved = shortest, self._solved

    def runs_of(self, run: SourceRun) -> Runs:
        return self.runs[run.item, run.rule]

    def remaining_text(self, run: SourceRun, ending: str) -> str:
        """The text that the reply must still write for one of `Runs.endings`, with escapes."""
        return self.runs_of(run).encoded.spell(ending)[len(run.escape) :]

    def _step_quote(self, run: SourceRun, tail: Expr, char: str) -> Expr:
        """A quicker `step` for the usual state in a quote. A new run's state needs no interning."""
        inside = self._step_run(run, char)
        if inside is not NOTHING:
            nullable = inside.nullable and tail.nullable
            inside = ex.Cat(inside, tail, nullable=nullable, regular=False, plain=tail.plain)
        ended = self.step(tail, char) if run.nullable else NOTHING
        return inside if ended is NOTHING else ex.alt(inside, ended)

    def _step_run(self, run: SourceRun, char: str) -> Expr:
        runs, written = self.runs_of(run), run.escape + char
        if run.rule.spelling != "json" or not (written[0] in '"\\' or written < " "):
            after = runs.after(run, char)
        elif written in _ESCAPED:
            after = runs.after(run, _ESCAPED[written])
        else:
            after = runs.escaping(run, written) if written[0] == "\\" else None
        if after is None:
            return NOTHING
        self._count(min(8 * len(after.cursors) + len(after.text), _MAX_COUNTED_BYTES))
        return after

    def _text_of_run(self, run: SourceRun) -> str | None:
        runs = self.runs_of(run)
        is_begun = isinstance(run, BegunRun)
        ending = next(runs.endings(run, short_first=True), None) if is_begun else runs.shortest
        return ending and self.remaining_text(run, ending)


def with_begun_runs(state: Expr, change: Callable[[BegunRun], Expr], others: bool = True) -> Expr:
    """Apply `change` to each begun quote. If `others` is false, drop all other alternatives."""
    match state:
        case BegunRun():
            return change(state)
        case _ if state.regular:
            pass
        case ex.Cat():
            head = with_begun_runs(state.head, change, others)
            return state if head is state.head else ex.cat(head, state.tail)
        case ex.Alt():
            return ex.alt(*(with_begun_runs(each, change, others) for each in state.options))
        case ex.Filled():
            item = with_begun_runs(state.item, change, others)
            return state if item is state.item else item
    return state if others else NOTHING


def without_begun_runs(state: Expr) -> Expr:
    """The state if every begun quote ends here. The result is the same for every source."""
    return with_begun_runs(state, lambda run: EMPTY if run.nullable else NOTHING)
